"""Tests that run Triton kernels, on a GPU or in the interpreter.

TRITON_INTERPRET is read once, when Triton is imported. So these files are not collected with the
rest: scripts/gpu-check gives them processes of their own, and test_gpu_check.py runs it.
"""

import os

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"

if DEVICE == "cpu":
    from benchmarks.gpu.interpreter import hasten

    hasten()
