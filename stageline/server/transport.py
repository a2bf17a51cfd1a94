"""Bodies in and out of the web framework."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from stageline.server.body import MAX_BODY_BYTES
from stageline.server.encoding import to_json
from stageline.server.errors import ApiError, describe_error
from stages.errors import StagelineError

_SILENCE_S = 60
_HEADERS_OF = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


async def receive_body(request: Request) -> bytes:
    if (encoding := request.headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise ApiError(415, f"The body's encoding is {encoding!r:.40}. Send it uncompressed.")
    declared, data = int(request.headers.get("content-length", 0)), bytearray()
    chunks = request.stream()
    try:
        while max(declared, len(data)) <= MAX_BODY_BYTES:
            data += await asyncio.wait_for(anext(chunks), _SILENCE_S)
    except StopAsyncIteration:
        return bytes(data)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(
            408, f"The body broke off after {len(data):,} bytes. Send it again."
        ) from None
    raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send less.")


def error_response(error: StagelineError) -> Response:
    status = getattr(error, "status", 400)
    return json_response(describe_error(error), status, _HEADERS_OF.get(status))


def json_response(
    value: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(value), status, headers, "application/json")
