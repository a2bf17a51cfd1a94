"""Tests that run Triton kernels, on a GPU or in the interpreter.

TRITON_INTERPRET is read once, when Triton is imported. So these files are not collected with the
rest: test_on_device.py gives them a process of their own.
"""

import os

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
