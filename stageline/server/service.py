"""Admits a request, starts its replies, and lets it go."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi import Request, Response

from coordinator.coordinator import Coordinator
from stageline.server.answer import Answer
from stageline.server.body import Json, parse_body, receive_body
from stageline.server.errors import ApiError, json_response, to_json
from stageline.server.exchange import Exchange
from stageline.server.generation import Generation
from stageline.server.metrics import Metrics
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_SMALL_BYTES = 1 << 16  # parsed at once, where a thread would cost more

T = TypeVar("T")


@dataclass(frozen=True)
class Options:
    name: str  # of the model, as clients see it
    api_key: str | None = None
    max_queue: int = 256
    logs_requests: bool = False


class Service:
    """Only the event loop calls it. Tokenizing and compiling grammars go to worker threads."""

    def __init__(self, llm: Coordinator, options: Options) -> None:
        self.llm, self.options = llm, options
        self._capacity = llm.settings.max_running + options.max_queue
        self._num_admitted = 0
        self.metrics = Metrics(llm, options.name, self._capacity)

    async def generate(self, kind: type[Exchange], request: Request) -> Response:
        """Whatever is wrong with the request is raised here, before any header is sent."""
        arrived_s = time.monotonic()
        exchange = await self._read(request, kind.read)
        generation = Generation(self.llm, self.options.name, self.metrics, arrived_s)
        count = exchange.num_replies
        self._admit(count)

        def release() -> None:
            generation.close()
            self._num_admitted -= count

        try:
            await asyncio.to_thread(self._start, exchange, generation)
        except BaseException:
            release()
            raise
        return Answer(exchange, generation, release)

    async def compute(
        self, function: Callable[[Coordinator, Json], Any], request: Request
    ) -> Response:
        values = await self._read(request, dict)
        return json_response(await asyncio.to_thread(function, self.llm, values))

    async def _read(self, request: Request, make: Callable[[Json], T]) -> T:
        data = await receive_body(request)

        def read() -> T:
            values = parse_body(data)
            if self.options.logs_requests:
                logger.warning("%s %s", request.scope["route"].path, to_json(values))
            return make(values)

        return read() if len(data) <= _SMALL_BYTES else await asyncio.to_thread(read)

    def _admit(self, count: int) -> None:
        """A request for more replies than there is room for is taken by an idle server."""
        if self._num_admitted and self._num_admitted + count > self._capacity:
            raise ApiError(
                429,
                f"The server has {self._num_admitted} replies running or waiting, and room for "
                f"{self._capacity}. Try again shortly, or raise --max-queue.",
            )
        self._num_admitted += count

    def _start(self, exchange: Exchange, generation: Generation) -> None:
        try:
            generation.start(*exchange.plan(self.llm))
        except StagelineError:
            if reason := self.llm.status().error:
                raise ApiError(503, reason) from None
            raise
