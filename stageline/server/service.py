"""Admits a request, starts its replies, and lets it go."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.text.constraints.pool import Grammars
from stageline.server.access import Access
from stageline.server.answer import Answer, unless_gone
from stageline.server.apis.exchange import Exchange
from stageline.server.apis.model import Model
from stageline.server.apis.store import Shelf
from stageline.server.backend import Backend
from stageline.server.body import MAX_BODY_BYTES, Body, Json, parse_body
from stageline.server.encoding import to_json
from stageline.server.errors import ApiError
from stageline.server.generation import Generation
from stageline.server.heap import Heap
from stageline.server.middleware import client_of, peer_of, record_of
from stageline.server.telemetry.ignored import IgnoredLog
from stageline.server.telemetry.metrics import Fronts, Metrics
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


@dataclass(eq=False)
class _Place:
    """A request's place in the queue."""

    generation: Generation | None = None  # once there is a model for it

    @property
    def num_ended(self) -> int:
        return sum(own.has_ended for own in self.generation.streams) if self.generation else 0


class Service:
    """Only the event loop calls it. A request waits for a thread only behind others of its size."""

    def __init__(self, backend: Backend, options: Options, fronts: Fronts | None = None) -> None:
        self.backend, self.options = backend, options
        self._admitted: dict[_Place, int] = {}  # each with its number of replies
        self.metrics = Metrics(backend, options.name, options.max_queue, fronts)
        self._grammars = Grammars()  # those of custom tools
        self._ignored = IgnoredLog()
        self._threads = {size: ThreadPoolExecutor(count) for size, count in _THREADS_UP_TO.items()}
        self.heap = Heap(self._threads[min(self._threads)])

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        client, record = client_of(request), record_of(request)
        exchange, size = await self._read(request, kind.read)
        size += await exchange.recall(Shelf(self.backend.store, client.salt))
        if size > MAX_BODY_BYTES:
            raise ApiError(
                413,
                f"With what it refers to, the body is over the limit of {MAX_BODY_BYTES:,} bytes. "
                "Send less.",
            )
        place = self._admit(exchange.num_replies)

        def release() -> None:
            if place.generation:
                place.generation.close()
            del self._admitted[place]

        try:
            async with self._model(request) as llm:
                place.generation = Generation(llm, self.backend, self.metrics, client, record)
                await self._prepare(request, size, exchange, llm, place.generation)
        except BaseException:
            release()
            raise
        return Answer(exchange, place.generation, release)

    async def compute(
        self, function: Callable[[Model, Json], tuple[Body, Json]], request: Request
    ) -> Response:
        values, size = await self._read(request, dict)

        def work(llm: Model) -> tuple[Body, Response]:
            body, value = function(llm, values)
            return body, json_response(value)

        async with self._model(request) as llm:
            body, response = await self._run(request, size, partial(work, llm))
        self._ignored.note(request.scope["route"].path, body)
        return response

    async def move(self, request: Request, is_drained: bool) -> Response:
        """A move that has begun goes on, even if its client leaves."""
        peer = peer_of(request.scope)
        self.options.access.check_operator(client_of(request), request.headers, peer)
        body, _ = await self._read(request, dict)
        work = partial(self.backend.move, body, is_drained)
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

    def _model(self, request: Request) -> AbstractAsyncContextManager[Model]:
        return self.backend.model(lambda work: unless_gone(work, request.receive))

    async def _prepare(
        self, request: Request, size: int, exchange: Exchange, llm: Model, generation: Generation
    ) -> None:
        prompts, choices = await self._run(request, size, partial(exchange.plan, llm))
        if choices[0].priority < 0 and not generation.client.is_first:
            choices = [own.model_copy(update={"priority": 0}) for own in choices]
            exchange.ignored.add("a priority below 0 from any key but the first")
        self._ignored.note(request.scope["route"].path, exchange)
        # Now only the prompts count, so a long schema holds no scarce thread as it compiles.
        size = min(size, sum(len(own) for own in prompts if isinstance(own, str | list)))
        await self._run(request, size, partial(self._start, exchange, generation, prompts, choices))

    async def _run(self, request: Request, size: int, work: Callable[[], T]) -> T:
        """Unless its client leaves first."""
        threads = next(threads for most, threads in self._threads.items() if size <= most)
        return await unless_gone(asyncio.wrap_future(threads.submit(work)), request.receive)

    def _admit(self, count: int) -> _Place:
        """A request for more replies than there is room for is taken by an idle server.

        A reply that has ended holds no place, whether or not its client has read it.
        """
        self.backend.check_takes_requests()
        capacity = self.backend.max_running + self.options.max_queue
        num_held = sum(self._admitted.values()) + self.backend.num_elsewhere
        if num_held + count > capacity:
            num_held -= sum(place.num_ended for place in self._admitted)
        if num_held and num_held + count > capacity:
            raise ApiError(
                429,
                f"The server has {num_held} replies running or waiting, and room for "
                f"{capacity}. Try again shortly, or raise --max-queue.",
            )
        self._admitted[place := _Place()] = count
        return place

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
            if reason := self.backend.error():
                raise ApiError(503, reason) from None
            raise
