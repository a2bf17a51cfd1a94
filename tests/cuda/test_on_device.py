"""Runs the tests in on_device/: in Triton's interpreter, and on a GPU where there is one."""

import sys

import pytest

from tests.cuda.support import ROOT, needs_gpu, needs_triton, run

FILES = sorted((ROOT / "tests/cuda/on_device").glob("[a-z]*.py"))


@needs_triton
@pytest.mark.timeout(900)
@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=needs_gpu)])
def test_the_kernels_and_whole_models_run_correctly(where):
    assert FILES  # or pytest would run every test
    done = run([sys.executable, "-m", "pytest", "-q", *FILES], interprets=where == "interpreter")
    assert done.returncode == 0, done.stdout + done.stderr
