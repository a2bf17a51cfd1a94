"""The inline runtime on several NUMA nodes: each stage has a thread, and they work side by side.

The kernels release the GIL, and Linux binds threads one by one. So this takes no other process,
and leaves the program's own threads as they were.
"""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import TypeVar

from cluster.hang_guard import HangGuard
from cluster.inline import InlinePipeline, InlineSite
from cluster.node import captured_warnings, open_placement
from cluster.pipeline import CLOSED, Host, LoadProgress, Placement, StageFactory, Timeouts
from stages.binding import bind_thread
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Step

_T = TypeVar("_T")
_REPORT_EVERY_S = 0.1


class ThreadedSite(InlineSite):
    sees_numa_nodes = True

    def open(
        self,
        placements: Sequence[Placement],
        timeouts: Timeouts,
        title: str,
        must_have_cores: bool = False,
    ) -> InlinePipeline:
        if not any(placement.binding for placement in placements):
            return super().open(placements, timeouts, title)
        pipeline = ThreadedPipeline(HangGuard(timeouts, title))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(pipeline.close)
            pipeline.start(placements)
            cleanup.pop_all()
        return pipeline


class ThreadedPipeline(InlinePipeline):
    """Each stage's kernels are opened, and its weights and KV first touched, on its own thread."""

    def __init__(self, guard: HangGuard) -> None:
        super().__init__([], guard)
        self._threads: list[_StageThread] = []
        self._returned = queue.SimpleQueue[Step | BaseException | None]()  # None is a `wake`
        self._epoch: int | None = None  # Steps of any other are dropped
        self._recalled: set[int] = set()
        self._is_closed = False

    def start(self, placements: Sequence[Placement]) -> None:
        self.num_parallel = len(placements)
        for index, placement in enumerate(placements):
            self._threads.append(thread := _StageThread(index))
            thread.start()
            binding = thread.call(partial(bind_thread, placement.binding)).result()
            with captured_warnings() if index else contextlib.nullcontext():  # they are the same
                kernels = thread.call(partial(open_placement, placement)).result()
            self._kernels.append(kernels)
            host = Host(os.getpid(), "cpu", kernels.name, kernels.is_exact, binding=binding)
            self.hosts = [*self.hosts, host]

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        if self._stages:
            return
        loaded_bytes = [0] * len(configs)

        def note(index: int, count: int) -> None:
            if self._is_closed:
                raise StagelineError(CLOSED)
            loaded_bytes[index] = count

        calls = [
            thread.call(partial(make_stage, config, kernels, partial(note, config.index)))
            for thread, config, kernels in zip(self._threads, configs, self._kernels)
        ]
        is_loading = True
        while is_loading:
            done, pending = wait(calls, _REPORT_EVERY_S, FIRST_EXCEPTION)
            for call in done:
                call.result()
            for index, count in enumerate(loaded_bytes):
                progress.loading(index, count)
            is_loading = bool(pending)
        self._stages = [call.result() for call in calls]

    def begin_epoch(self, epoch: int) -> None:
        self._epoch, self._recalled = epoch, set()
        for thread, stage in zip(self._threads, self._stages):
            stage.is_recalled = lambda step: step.sequence in self._recalled
            thread.call(partial(stage.begin_epoch, epoch)).result()

    def send(self, step: Step) -> None:
        if step.recalls:
            self._recalled.update(step.recalls)
        else:
            self._threads[0].tell(partial(self._process, 0, step))

    def receive(self, timeout_s: float | None) -> Step | None:
        try:
            returned = self._returned.get(timeout=timeout_s)
        except queue.Empty:
            return None
        if isinstance(returned, BaseException):
            raise returned
        if returned:
            self._recalled.discard(returned.sequence)
        return returned

    def wake(self) -> None:
        if self._returned.empty():
            self._returned.put(None)

    def close(self) -> None:
        self._is_closed, self._epoch = True, None
        for thread in self._threads:
            thread.tell(None)
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
        super().close()

    def _process(self, index: int, step: Step) -> None:
        if step.epoch != self._epoch:
            return
        try:
            step = self._stages[index].process(step)
        except BaseException as error:  # one that a Step cannot carry, as when memory runs out
            self._returned.put(error)
            return
        if index + 1 < len(self._threads):
            self._threads[index + 1].tell(partial(self._process, index + 1, step))
        else:
            self._returned.put(step)


class _StageThread(threading.Thread):
    """Not an executor, which would take no more work once the main thread has ended."""

    def __init__(self, index: int) -> None:
        super().__init__(name=f"stageline-stage-{index}", daemon=True)
        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def run(self) -> None:
        for work in iter(self._work.get, None):
            work()

    def tell(self, work: Callable[[], None] | None) -> None:
        """It must not raise. None ends the thread."""
        self._work.put(work)

    def call(self, work: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()

        def answer() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self.tell(answer)
        return future
