"""Admits a request, starts its replies, and lets it go."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response

from coordinator.coordinator import Coordinator
from coordinator.text.constraints.pool import Grammars
from stageline.server.access import Access
from stageline.server.answer import Answer, unless_gone
from stageline.server.apis.exchange import Exchange
from stageline.server.body import Json, parse_body, receive_body
from stageline.server.encoding import to_json
from stageline.server.errors import ApiError, json_response
from stageline.server.generation import Generation
from stageline.server.heap import Heap
from stageline.server.middleware import client_of
from stageline.server.telemetry.metrics import Metrics
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_SMALL_BYTES = 1 << 12  # parsed at once, where a thread would cost more
_LARGE_BYTES = 1 << 21  # larger ones take turns, which bounds their memory and their hold on Python
_MAX_THREADS = 1 << 12

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    name: str  # of the model, as clients see it
    access: Access = field(default_factory=Access)
    max_queue: int = 256
    logs_requests: bool = False


class Service:
    """Only the event loop calls it. Each request is prepared on a thread of its own."""

    def __init__(self, llm: Coordinator, options: Options) -> None:
        self.llm, self.options = llm, options
        self._capacity = llm.settings.max_running + options.max_queue
        self._admitted: dict[Generation, int] = {}  # each with its number of replies
        self.metrics = Metrics(llm, options.name, self._capacity)
        self._grammars = Grammars()  # those of custom tools
        self._threads, self._thread_for_large = map(ThreadPoolExecutor, (_MAX_THREADS, 1))
        self.heap = Heap(self._threads)

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        generation = Generation(
            self.llm, self.options.name, self.metrics, self._grammars, client_of(request)
        )
        exchange, run = await self._read(request, kind.read)
        self._admit(generation, exchange.num_replies)

        def release() -> None:
            generation.close()
            del self._admitted[generation]

        try:
            await run(partial(self._start, exchange, generation))
        except BaseException:
            release()
            raise
        return Answer(exchange, generation, release)

    async def compute(
        self, function: Callable[[Coordinator, Json], Any], request: Request
    ) -> Response:
        values, run = await self._read(request, dict)
        return await run(lambda: json_response(function(self.llm, values)))

    def close(self) -> None:
        for threads in (self._threads, self._thread_for_large):
            threads.shutdown(wait=False, cancel_futures=True)
        self._grammars.close()

    async def _read(
        self, request: Request, make: Callable[[Json], T]
    ) -> tuple[T, Callable[[Callable[[], Any]], Awaitable[Any]]]:
        """Also returns how to run more work for this request, unless its client leaves."""
        data = await receive_body(request)
        threads = self._threads if len(data) <= _LARGE_BYTES else self._thread_for_large

        def run(work: Callable[[], Any]) -> Awaitable[Any]:
            return unless_gone(asyncio.wrap_future(threads.submit(work)), request.receive)

        def read() -> T:
            values = parse_body(data)
            if self.options.logs_requests:
                logger.warning("%s %s", request.scope["route"].path, to_json(values))
            return make(values)

        return read() if len(data) <= _SMALL_BYTES else await run(read), run

    def _admit(self, generation: Generation, count: int) -> None:
        """A request for more replies than there is room for is taken by an idle server.

        A reply that has ended holds no place, whether or not its client has read it.
        """
        num_held = sum(self._admitted.values())
        if num_held + count > self._capacity:
            num_held -= sum(own.has_ended for other in self._admitted for own in other.streams)
        if num_held and num_held + count > self._capacity:
            raise ApiError(
                429,
                f"The server has {num_held} replies running or waiting, and room for "
                f"{self._capacity}. Try again shortly, or raise --max-queue.",
            )
        self._admitted[generation] = count

    def _start(self, exchange: Exchange, generation: Generation) -> None:
        try:
            plan = exchange.plan(self.llm)
            exchange.compile_checks(generation)
            generation.start(*plan)
        except StagelineError:
            if reason := self.llm.status().error:
                raise ApiError(503, reason) from None
            raise
