"""Admits a request, starts its replies, and lets it go."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from coordinator.coordinator import Coordinator, awaits_node
from coordinator.frontend.input_processor import Prompt
from coordinator.sampling import Sampling
from coordinator.text.constraints.pool import Grammars
from stageline.server.access import Access
from stageline.server.answer import Answer, unless_gone
from stageline.server.apis.exchange import Exchange
from stageline.server.apis.store import Shelf, Store
from stageline.server.body import MAX_BODY_BYTES, Body, Json, parse_body
from stageline.server.encoding import to_json
from stageline.server.errors import ApiError
from stageline.server.generation import Generation
from stageline.server.heap import Heap
from stageline.server.maintenance import Maintenance
from stageline.server.middleware import client_of, record_of
from stageline.server.telemetry.ignored import IgnoredLog
from stageline.server.telemetry.metrics import Metrics
from stageline.server.transport import json_response, receive_body
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_SMALL_BYTES = 1 << 12  # parsed at once, where a thread would cost more
# Work up to each size has so many threads, which bounds its memory and its hold on Python.
_THREADS_UP_TO = {1 << 16: 1 << 12, 1 << 19: 4, 1 << 21: 2, MAX_BODY_BYTES: 1}

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    name: str  # of the model, as clients see it
    access: Access = field(default_factory=Access)
    max_queue: int = 256
    logs_requests: bool = False


class Service:
    """Only the event loop calls it. A request waits for a thread only behind others of its size."""

    def __init__(self, llm: Coordinator, options: Options) -> None:
        self.llm, self.options = llm, options
        self._capacity = llm.settings.max_running + options.max_queue
        self._admitted: dict[Generation, int] = {}  # each with its number of replies
        self.metrics = Metrics(llm, options.name, self._capacity)
        self._grammars = Grammars()  # those of custom tools
        self._store, self._ignored = Store(), IgnoredLog()
        self._maintenance = Maintenance(llm)
        self._threads = {size: ThreadPoolExecutor(count) for size, count in _THREADS_UP_TO.items()}
        self.heap = Heap(self._threads[min(self._threads)])

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        client, record = client_of(request), record_of(request)
        generation = Generation(self.llm, self.options.name, self.metrics, client, record)
        exchange, size = await self._read(request, kind.read)
        size += exchange.recall(Shelf(self._store, generation.salt))
        if size > MAX_BODY_BYTES:
            raise ApiError(
                413,
                f"With what it refers to, the body is over the limit of {MAX_BODY_BYTES:,} bytes. "
                "Send less.",
            )
        self._admit(generation, exchange.num_replies)

        def release() -> None:
            generation.close()
            del self._admitted[generation]

        try:
            prompts, choices = await self._run(request, size, partial(exchange.plan, self.llm))
            if choices[0].priority < 0 and not generation.client.is_first:
                choices = [own.model_copy(update={"priority": 0}) for own in choices]
                exchange.ignored.add("a priority below 0 from any key but the first")
            self._ignored.note(request.scope["route"].path, exchange)
            # Now only the prompts count, so a long schema holds no scarce thread as it compiles.
            size = min(size, sum(len(own) for own in prompts if isinstance(own, str | list)))
            await self._run(
                request, size, partial(self._start, exchange, generation, prompts, choices)
            )
        except BaseException:
            release()
            raise
        return Answer(exchange, generation, release)

    async def compute(
        self, function: Callable[[Coordinator, Json], tuple[Body, Json]], request: Request
    ) -> Response:
        values, size = await self._read(request, dict)

        def work() -> tuple[Body, Response]:
            body, value = function(self.llm, values)
            return body, json_response(value)

        body, response = await self._run(request, size, work)
        self._ignored.note(request.scope["route"].path, body)
        return response

    async def move(self, request: Request, is_drained: bool) -> Response:
        """A move that has begun goes on, even if its client leaves."""
        peer = request.client.host if request.client else ""
        self.options.access.check_operator(client_of(request), request.headers, peer)
        body, _ = await self._read(request, dict)
        work = partial(self._maintenance.move, body, is_drained)
        return json_response(await self._run(request, 0, work))

    def close(self) -> None:
        for threads in self._threads.values():
            threads.shutdown(wait=False, cancel_futures=True)
        self._grammars.close()

    async def _read(self, request: Request, make: Callable[[Json], T]) -> tuple[T, int]:
        """Also returns the body's size."""
        size = len(data := await receive_body(request))

        def read() -> T:
            values = parse_body(data)
            if self.options.logs_requests:
                route, own_id = request.scope["route"].path, record_of(request).id
                logger.warning("request_id=%s %s %s", own_id, route, to_json(values))
            return make(values)

        return read() if size <= _SMALL_BYTES else await self._run(request, size, read), size

    async def _run(self, request: Request, size: int, work: Callable[[], T]) -> T:
        """Unless its client leaves first."""
        threads = next(threads for most, threads in self._threads.items() if size <= most)
        return await unless_gone(asyncio.wrap_future(threads.submit(work)), request.receive)

    def _admit(self, generation: Generation, count: int) -> None:
        """A request for more replies than there is room for is taken by an idle server.

        A reply that has ended holds no place, whether or not its client has read it.
        """
        if awaits_node(self.llm):
            raise ApiError(
                503, "The pipeline has lost a node, and waits for one to join. Try again later."
            )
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

    def _start(
        self,
        exchange: Exchange,
        generation: Generation,
        prompts: list[Prompt],
        choices: list[Sampling],
    ) -> None:
        try:
            exchange.compile_checks(generation, self._grammars)
            generation.start(prompts, choices)
        except StagelineError:
            if reason := self.llm.status().error:
                raise ApiError(503, reason) from None
            raise
