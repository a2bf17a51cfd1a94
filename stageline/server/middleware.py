"""What every request passes: access is checked, a failure gets a body, the end is logged.

It is plain ASGI, because the framework's own kind of middleware hides a closed connection.
"""

import asyncio
import logging
import traceback

from fastapi import Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stageline.server.access import Access, Client
from stageline.server.errors import ApiError
from stageline.server.heap import Heap
from stageline.server.telemetry.metrics import Metrics
from stageline.server.telemetry.request_log import RequestRecord
from stageline.server.transport import error_response

logger = logging.getLogger("stageline")

ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's clients read one, and Anthropic's the other


def client_of(request: Request) -> Client:
    return request.scope["stageline.client"]


def record_of(request: Request) -> RequestRecord:
    return request.scope["stageline.record"]


def peer_of(scope: Scope) -> str:
    return (scope.get("client") or ("",))[0]


def _route_of(scope: Scope) -> str:
    """Never the client's own text."""
    return getattr(scope.get("route"), "path", "other")


class Middleware:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, heap: Heap) -> None:
        self._app, self._access, self._metrics, self._heap = app, access, metrics, heap

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        headers = Headers(scope=scope)
        record = RequestRecord.begin(scope["method"], headers.get("x-request-id", ""))
        scope["stageline.record"] = record

        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                self._metrics.saw_response(_route_of(scope), message["status"])
                ids = [(name.encode(), record.id.encode()) for name in ID_HEADERS]
                message = {**message, "headers": [*message["headers"], *ids]}
            await send(message)

        try:
            scope["stageline.client"] = self._access.admit(scope["path"], headers, peer_of(scope))
        except ApiError as refusal:
            await error_response(refusal)(scope, receive, counted)
            record.log(_route_of(scope))
            return
        try:
            await self._app(scope, receive, counted)
        except asyncio.CancelledError:
            if record.status is None:
                failure = ApiError(503, "The server stopped before the reply was whole. Try again.")
                await error_response(failure)(scope, receive, counted)
            raise
        except Exception as error:
            name = type(error).__name__  # without its message, which may quote a prompt
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error("Request %s failed with %s:\n%s", record.id, name, frames)
            if record.status is None:
                failure = ApiError(500, f"The server failed with {name}. Its log says where.")
                await error_response(failure)(scope, receive, counted)
        finally:
            record.log(_route_of(scope))
            self._heap.tidy_soon()
