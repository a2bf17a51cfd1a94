"""Counts the work that a function does, which unlike its time is the same on a busy machine."""

import sys
import tracemalloc
from typing import NamedTuple


class Work(NamedTuple):
    num_calls: int  # of functions, Python's and C's
    num_bytes: int  # that were allocated, so that each copy of a text counts by its length


def count_work(function) -> Work:
    num_calls = num_bytes = held = 0

    def note(frame, event, argument):
        nonlocal num_calls, num_bytes, held
        now, peak = tracemalloc.get_traced_memory()
        num_calls += event in ("call", "c_call")
        num_bytes += peak - held
        held = now
        tracemalloc.reset_peak()

    tracemalloc.start()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return Work(num_calls, num_bytes)
