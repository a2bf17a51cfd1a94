"""The routes."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from stageline.server.apis.chat import Chat
from stageline.server.apis.completions import Completions
from stageline.server.apis.messages import Messages
from stageline.server.apis.responses.route import Responses
from stageline.server.apis.tokens import count_tokens, detokenize, tokenize
from stageline.server.errors import ApiError
from stageline.server.middleware import ID_HEADERS, Middleware, client_of
from stageline.server.page import page_response
from stageline.server.service import Service
from stageline.server.transport import error_response, json_response
from stages.errors import StagelineError

_STEPS_SHOWN = 512


def make_app(service: Service) -> FastAPI:
    """Routes that are not async run on the framework's own threads, which no prompt can occupy."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # its documentation loads from a CDN
    backend, options, started = service.backend, service.options, int(time.time())
    app.add_middleware(
        Middleware, access=options.access, metrics=service.metrics, heap=service.heap
    )
    if options.access.cors_origins:  # outside our own, since a browser asks first without the key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.access.cors_origins,
            allow_methods=["GET", "HEAD", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After", *ID_HEADERS],
        )
    app.add_exception_handler(StagelineError, _refuse)
    app.add_exception_handler(HTTPException, _refuse)
    for path, handler in {
        "/v1/completions": partial(service.generate, Completions),
        "/v1/chat/completions": partial(service.generate, Chat),
        "/v1/responses": partial(service.generate, Responses),
        "/v1/messages": partial(service.generate, Messages),
        "/v1/messages/count_tokens": partial(service.compute, count_tokens),
        "/tokenize": partial(service.compute, tokenize),
        "/detokenize": partial(service.compute, detokenize),
        "/drain": partial(service.move, is_drained=True),
        "/restore": partial(service.move, is_drained=False),
    }.items():
        app.post(path)(_endpoint(handler))

    def describe_model() -> dict[str, Any]:
        """With both OpenAI's fields and Anthropic's."""
        return {
            "id": options.name,
            "object": "model",
            "created": started,
            "owned_by": "stageline",
            "max_model_len": backend.context,
            "type": "model",
            "display_name": options.name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
        }

    @app.get("/v1/models")
    def models() -> Response:
        return json_response({"object": "list", "data": [describe_model()], "has_more": False})

    @app.get("/v1/models/{name:path}")
    def model(name: str) -> Response:
        if name != options.name:
            raise ApiError(404, f"There is no model {name!r:.80}; this is {options.name!r}.")
        return json_response(describe_model())

    @app.api_route("/health", methods=["GET", "HEAD"])
    def health() -> Response:
        state = backend.health()  # it needs no key, so it gives no details
        return json_response({"status": state}, 200 if state == "ok" else 503)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        return Response(
            service.metrics.exposition(client_of(request)), media_type=CONTENT_TYPE_LATEST
        )

    @app.get("/status")
    def status(request: Request, steps: str | None = None) -> Response:
        num_steps = 0 if steps is None else _STEPS_SHOWN
        return json_response(service.metrics.overview(client_of(request), num_steps))

    app.api_route("/", methods=["GET", "HEAD"])(page_response)
    return app


def _endpoint(
    handler: Callable[[Request], Awaitable[Response]],
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return await handler(request)

    return endpoint


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no {request.method:.20} {request.scope['path']!r:.80}. OpenAI clients need "
            "a base URL that ends in /v1, and Anthropic clients one that does not."
        )
        response = error_response(ApiError(error.status_code, message))
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, StagelineError)
    return error_response(error)
