"""Hands freed memory back to the system. Otherwise each thread would keep its largest request's."""

import asyncio
import ctypes
from concurrent.futures import Executor

import psutil

_DELAY_S = 0.5  # by then the request's objects have been let go
_GROWTH_BYTES = 64 << 20


class Heap:
    """Only the event loop calls `tidy_soon`."""

    def __init__(self, threads: Executor) -> None:
        self._threads, self._process, self._is_due = threads, psutil.Process(), False
        self._least_bytes = self._process.memory_info().rss  # since it was last trimmed

    def tidy_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            asyncio.get_running_loop().call_later(_DELAY_S, self._threads.submit, self._tidy)

    def _tidy(self) -> None:
        self._is_due = False
        num_bytes = self._process.memory_info().rss
        if num_bytes > self._least_bytes + _GROWTH_BYTES:
            ctypes.CDLL(None).malloc_trim(0)
            self._least_bytes = self._process.memory_info().rss
        else:
            self._least_bytes = min(self._least_bytes, num_bytes)
