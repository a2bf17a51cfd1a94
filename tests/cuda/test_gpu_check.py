"""scripts/gpu-check on a bare machine. Its dry run is how the suite runs on_device/."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from benchmarks.gpu.parts import ABOUT, TESTS, TIMED
from benchmarks.gpu.wheels import WHEELS
from stages.checkpoints.config.mixers import MIXERS
from stages.tensors.weight_types import NATIVE_TYPES
from tests.cuda.support import needs_triton
from tests.support.checks import CHECKOUT

pytestmark = needs_triton

ABSENT = {"ray", "zmq", "fastapi", "starlette", "uvicorn", "llguidance", "typer"}
ABSENT |= {"prometheus_client", "pyarrow", "pythonjsonlogger"}
HIDING = """
import sys
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in {absent!r} else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding
"""


def gpu_check(folder, *arguments, absent=ABSENT):
    """Run in the folder, with these packages hidden from every process."""
    (folder / "site").mkdir(exist_ok=True)
    (folder / "site/sitecustomize.py").write_text(HIDING.format(absent=absent))
    environment = os.environ | {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = os.pathsep.join([str(folder / "site"), *filter(None, sys.path)])
    command = [CHECKOUT / "scripts/gpu-check", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.timeout(1200)
def test_a_dry_run_passes_every_part_without_ray_and_is_not_repeated(tmp_path):
    done, out = gpu_check(tmp_path, "--dry-run", "--out", "out"), tmp_path / "out"
    assert done.returncode == 0, done.stdout + done.stderr + (out / "log.txt").read_text()
    assert {path.name for path in out.iterdir()} == {"results.json", "results.md", "log.txt"}
    assert (out / "results.md").read_text() in done.stdout
    assert re.search(r"^compiling \S+: done", done.stdout, re.M)
    stored = json.loads((out / "results.json").read_text())
    states = {name: part["state"] for name, part in stored["parts"].items()}
    assert states == dict.fromkeys(ABOUT, "passed")

    def tests(part, outcome):
        found = stored["parts"][part]["tests"].items()
        return " ".join(test for test, each in found if each["outcome"] == outcome)

    for path in (CHECKOUT / "tests/cuda/on_device").glob("[a-z]*.py"):
        assert any(f"on_device/{path.name}::" in tests(part, "passed") for part in TESTS)
    for name in (*MIXERS, *(weight_type.name for weight_type in NATIVE_TYPES.values())):
        assert f"[{name}]" in tests("kernels", "passed")
    for name in MIXERS:
        assert f"[{name}]" in tests("bits", "passed") and f"[{name}]" in tests("graphs", "skipped")
    assert "test_gpu.py::" in tests("graphs", "skipped")

    figures = {(each["part"], each["work"]): each for each in stored["figures"]}
    assert [*figures] == [(name, work) for name, timed in TIMED.items() for work in timed.works]
    for each in figures.values():
        assert each["tokens_per_s"] > 0
        assert (each["is_met"] is None) == (each["target"] is None)
        assert (each["times_baseline"] is None) == (TIMED[each["part"]].baseline is None)
    assert figures["moe-bf16", "prefill"]["times_transformers"] > 0

    again = gpu_check(tmp_path, "--dry-run", "--out", "out")
    assert again.returncode == 0 and json.loads((out / "results.json").read_text()) == stored


def test_each_dependency_is_among_the_wheels_or_hidden_from_the_dry_run():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    names = {re.split("[<>=~]", each)[0] for each in project["dependencies"]}
    renamed = {"zmq": "pyzmq", "pythonjsonlogger": "python-json-logger"}
    hidden = {renamed.get(name, name.replace("_", "-")) for name in ABSENT}
    with_transformers = {"huggingface_hub", "pyyaml", "rich"}
    assert names - {*WHEELS.values()} - hidden == with_transformers


def test_it_names_the_wheels_that_are_missing(tmp_path):
    done = gpu_check(tmp_path, absent=ABSENT | {"gguf", "pydantic", "xdist"})
    assert done.returncode == 2
    assert "--find-links wheels gguf pydantic pytest-xdist\n" in done.stderr


@pytest.mark.parametrize(("arguments", "words"), [([], "--dry-run"), (["bf17"], "'bf17'.*bf16")])
def test_it_refuses_a_machine_without_a_gpu_and_a_part_that_it_lacks(tmp_path, arguments, words):
    done = gpu_check(tmp_path, *arguments, "--out", "out")
    assert done.returncode == 2 and re.search(words, done.stderr)
    assert "Traceback" not in done.stderr and not (tmp_path / "out").exists()
