"""What start-up says when a GPU or the cuda kernels cannot be used. The GPU is a stand-in."""

import sys
from types import SimpleNamespace

import pytest
import torch

from stages.kernels.choice import check_device, choose_kernels, open_kernels
from tests.cuda.support import needs_triton
from tests.support.checks import refused

pytestmark = [needs_triton, pytest.mark.quick]


@pytest.fixture
def card(monkeypatch):
    card = SimpleNamespace(name="Some Card", major=9, minor=0)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    return card


def test_a_gpu_gets_the_cuda_kernels(card):
    assert choose_kernels("auto", "cuda:0", must_be_exact=True) == "cuda"
    assert choose_kernels("reference", "cuda", must_be_exact=False) == "reference"


def test_a_device_that_torch_cannot_use_is_refused(card, monkeypatch):
    with refused("'cuda:1'", "'cuda:0'"):
        check_device("cuda:1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with refused("no GPU", "driver"):
        choose_kernels("auto", "cuda", must_be_exact=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    with refused(torch.__version__, "CUDA build"):
        open_kernels("reference", "cuda", 1)


@pytest.mark.parametrize("words", ["pip install triton", "7.0", "Python.h", "C compiler", "Unset"])
def test_an_obstacle_is_an_error_if_the_kernels_were_needed_and_else_a_warning(
    card, monkeypatch, tmp_path, caplog, words
):
    monkeypatch.delenv("CC", raising=False)
    {
        "pip install triton": lambda: monkeypatch.setitem(sys.modules, "triton", None),
        "7.0": lambda: setattr(card, "major", 7),
        "Python.h": lambda: monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path)),
        "C compiler": lambda: monkeypatch.setenv("PATH", str(tmp_path)),
        "Unset": lambda: monkeypatch.setenv("TRITON_INTERPRET", "1"),
    }[words]()
    for asked, must_be_exact in (("cuda", False), ("auto", True)):
        with refused(words):
            choose_kernels(asked, "cuda", must_be_exact)
    assert choose_kernels("auto", "cuda", must_be_exact=False) == "reference"
    assert [words in message for message in caplog.messages] == [True]


def test_the_cuda_kernels_need_the_interpreter_on_a_cpu(card):
    with refused("TRITON_INTERPRET=1"):
        choose_kernels("cuda", "cpu", must_be_exact=False)


def test_kernels_that_fail_their_check_give_way_to_the_reference_unless_exact(
    card, monkeypatch, caplog
):
    from stages.kernels.cuda import opening

    def fail(kernels):
        raise RuntimeError("ptxas died\nand said much more")

    monkeypatch.setattr(opening, "Gpu", lambda name: None)
    monkeypatch.setattr(opening, "check", fail)
    assert open_kernels("cuda", "cuda", 1).name == "reference"
    (warning,) = caplog.messages
    assert "ptxas died" in warning and "\n" not in warning
    with refused("ptxas died", "exact=True"):
        open_kernels("cuda", "cuda", 1, exact=True)
