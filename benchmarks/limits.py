"""What this machine's memory and multipliers can do on some threads, measured by limits.c."""

import ctypes
import functools
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stages.kernels.cpu.memory import zeros

_BUFFER_BYTES = 1 << 30  # far more than a cache holds
_STREAMS = (1, 4, 8)  # most processors read several streams faster than one
_REPEATS = 20_000_000
_TRIES = 2


class Limits(NamedTuple):
    """For each second."""

    memory_bytes: float
    float_products: float
    byte_products: float


def measure_limits(threads: int) -> Limits:
    """Each is the best of a few tries, with the memory on huge pages as the weights are."""
    library, share = _library(), _BUFFER_BYTES // threads // 4096 * 4096
    start = _buffer().ctypes.data

    def read(streams: int, thread: int) -> int:
        return library.read_memory(start + thread * share, share, streams)

    with ThreadPoolExecutor(threads) as pool:

        def rate(work: Callable[[int], int]) -> float:
            began_s = time.perf_counter()
            return sum(pool.map(work, range(threads))) / (time.perf_counter() - began_s)

        return Limits(
            max(rate(functools.partial(read, streams)) for streams in _STREAMS * _TRIES),
            max(rate(lambda _: library.multiply_floats(_REPEATS)) for _ in range(_TRIES)),
            max(rate(lambda _: library.multiply_bytes(_REPEATS)) for _ in range(_TRIES)),
        )


@functools.cache
def _buffer() -> np.ndarray:
    buffer = zeros((_BUFFER_BYTES,), np.uint8, huge_pages=True)
    buffer[:] = 1  # untouched pages would all be one page of zeros
    return buffer


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    for name, count in (("read_memory", 3), ("multiply_floats", 1), ("multiply_bytes", 1)):
        function = getattr(library, name)
        function.restype, function.argtypes = ctypes.c_int64, [ctypes.c_int64] * count
    return library
