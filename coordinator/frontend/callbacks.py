"""The thread on which users' callbacks run, so that none can hold up a Step or stop an engine."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from stages.errors import StagelineError

logger = logging.getLogger("stageline")


class Callbacks:
    """Calls run in order. Before `start` and after `stop`, they run in the caller's thread."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[partial[Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stageline-callbacks", daemon=True)
        self._logged: set[tuple[type, str]] = set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Once the engines have stopped. It waits for the calls that are left."""
        self._calls.put(None)
        self._thread.join()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        if self._thread.is_alive():
            self._calls.put(partial(function, *arguments))
        else:
            self._guard(partial(function, *arguments))

    def check_may_wait(self) -> None:
        """Replies end on this thread, so there it would wait for ever."""
        if threading.current_thread() is self._thread:
            raise StagelineError(
                "A callback cannot wait for a reply. Use submit, or wait on another thread."
            )

    def _run(self) -> None:
        while call := self._calls.get():
            self._guard(call)
            del call  # it may be all that keeps a Coordinator open

    def _guard(self, call: "partial[Any]") -> None:
        try:
            call()
        except BaseException as error:
            kind = (type(error), getattr(call.func, "__qualname__", repr(type(call.func))))
            if kind not in self._logged:  # a watcher may fail at every Step
                self._logged.add(kind)
                logger.exception("The callback %s failed", kind[1])
