"""An event loop on a thread of its own, which goes on whatever the rest of the process does."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

logger = logging.getLogger("stageline")
_MOST_THREADS = 1 << 12  # so that no request waits behind another's slow grammar

T = TypeVar("T")


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop, self._is_over = asyncio.new_event_loop(), asyncio.Event()
        self._loop.set_default_executor(ThreadPoolExecutor(_MOST_THREADS))
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """It cancels what is left."""
        self.call(self._is_over.set)
        self._thread.join()

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """From any thread. Calls run in order, and not at all once it has stopped."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """On the loop, which by itself would not keep a task alive."""
        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(self._reap)

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.error("A task of %s failed", self._thread.name, exc_info=error)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._is_over.wait())
