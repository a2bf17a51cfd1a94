"""A response that is generated while it is sent, and stops as soon as its client leaves.

The framework notices a closed connection only in streamed responses, and only when it writes.
"""

import asyncio
from collections.abc import Callable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from stageline.server.errors import error_response, json_response
from stageline.server.exchange import Exchange
from stageline.server.generation import Generation
from stages.errors import StagelineError

_KEEP_ALIVE_S = 15  # a queue, a long prompt or a recovery must not look like a dead connection
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class Answer(Response):
    def __init__(
        self, exchange: Exchange, generation: Generation, on_end: Callable[[], None]
    ) -> None:
        super().__init__()
        self._exchange, self._generation, self._on_end = exchange, generation, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._exchange.stream else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(work), asyncio.create_task(_until_gone(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            self._on_end()
        for task in done:
            task.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._exchange.whole(self._generation))
        except StagelineError as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(text: str, has_more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": has_more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(_KEEP_ALIVE_S)
                await write(": waiting\n\n")

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        keeper = asyncio.create_task(keep_alive())
        try:
            async for event in self._exchange.events(self._generation):
                await write(event)
        finally:
            keeper.cancel()
        await write("", has_more=False)


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
