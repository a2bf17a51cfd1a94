"""Iterators over a reply as it is generated, for threads and for asyncio."""

import asyncio
import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence

from coordinator.frontend.output_processor import OutputProcessor
from coordinator.results import Completion, Delta
from stages.step import Sample

Submit = Callable[[Sequence[OutputProcessor]], None]  # to an engine, or to a fleet of them


class _BaseStream:
    def __init__(
        self,
        owner: object,
        submit: Submit,
        output: OutputProcessor,
        put: Callable[[Delta | None], None],
    ) -> None:
        self._owner = owner  # a Coordinator closes when nothing refers to it
        self._output, self._is_over = output, False
        self._submitted_s = time.monotonic()
        output.on_delta = put
        output.future.add_done_callback(lambda _: put(None))
        submit([output])

    @property
    def completion(self) -> Completion | None:
        """The whole reply, once the stream has run to its end."""
        outcome = None if self._output.future.cancelled() else self._output.outcome
        return outcome if isinstance(outcome, Completion) else None

    @property
    def has_ended(self) -> bool:
        """Whether nothing more will be generated, though some of it may be unread."""
        return self._output.outcome is not None or self._output.future.done()

    @property
    def queue_s(self) -> float | None:
        """How long it waited before it first ran, once it has."""
        started_s = self._output.request.started_s
        return None if started_s is None else started_s - self._submitted_s

    @property
    def prompt_ids(self) -> list[int]:
        return self._output.request.token_ids[: self._output.request.num_prompt]

    @property
    def prompt_scores(self) -> Sequence[Sample]:
        """If the prompt is scored: each prompt token after the first, from the first Delta on."""
        return self._output.scores

    def close(self) -> None:
        """Cancel the request and free its KV. Dropping the stream does the same."""
        self._is_over = True
        if self._output.outcome is None:
            self._output.future.cancel()

    def _end(self) -> None:
        was_over, self._is_over = self._is_over, True
        if not was_over:
            self._output.future.result()  # raises what went wrong, if anything did

    def __del__(self) -> None:
        self.close()


class Stream(_BaseStream):
    def __init__(self, owner: object, submit: Submit, output: OutputProcessor) -> None:
        self._queue: queue.SimpleQueue[Delta | None] = queue.SimpleQueue()
        super().__init__(owner, submit, output, self._queue.put)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Delta:
        try:
            delta = None if self._is_over else self._queue.get()
        except BaseException:  # an interrupt, whose traceback may keep this stream alive
            self.close()
            raise
        if delta is None:
            self._end()
            raise StopIteration
        return delta

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncStream(_BaseStream):
    def __init__(self, owner: object, submit: Submit, output: OutputProcessor) -> None:
        # The loop is known only at the first read: a stream can be made outside of one.
        self._waiters: list[asyncio.Future[None]] = []
        self._deltas: deque[Delta | None] = deque()
        waiters, deltas = self._waiters, self._deltas

        def put(delta: Delta | None) -> None:
            deltas.append(delta)
            for waiter in waiters[:]:
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    waiter.get_loop().call_soon_threadsafe(_release, waiter)

        super().__init__(owner, submit, output, put)

    def __aiter__(self) -> "AsyncStream":
        return self

    async def __anext__(self) -> Delta:
        try:
            delta = None if self._is_over else await self._take()
        except BaseException:
            self.close()
            raise
        if delta is None:
            self._end()
            raise StopAsyncIteration
        return delta

    async def _take(self) -> Delta | None:
        while not self._deltas:
            self._waiters[:] = [asyncio.get_running_loop().create_future()]
            if not self._deltas:  # one may have come before the waiter was there
                await self._waiters[0]
        return self._deltas.popleft()

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> "AsyncStream":
        return self

    async def __aexit__(self, *error: object) -> None:
        self.close()


def _release(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
