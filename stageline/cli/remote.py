"""Calls a running server, and puts what goes wrong into words."""

import http.client
import json
import ssl
import urllib.error
import urllib.request
from typing import Any

from stages.errors import StagelineError, first_line

DEFAULT_URL = "http://127.0.0.1:8000"
_TIMEOUT_S = 10
_MAX_BYTES = 1 << 22


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._api_key = api_key

    def get(self, path: str) -> bytes:
        try:
            return self._call(path, None, _TIMEOUT_S)
        except urllib.error.HTTPError as error:
            raise self._refusal(error.code) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, ssl.SSLCertVerificationError):
                raise StagelineError(
                    f"The certificate of {self._base} is not trusted: "
                    f"{reason.verify_message.rstrip('.')}. Use the name that it is for, and set "
                    "SSL_CERT_FILE to it if it is your own."
                ) from None
            raise StagelineError(
                f"Cannot reach {self._base}: "
                f"{getattr(reason, 'strerror', None) or first_line(error)}. "
                "Start `stageline serve`, or give its URL."
            ) from None

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        """To a server that has answered a `get`. It may take as long as it needs."""
        try:
            return self._call(path, json.dumps(body).encode(), None)
        except urllib.error.HTTPError as error:
            raise StagelineError(self._reason(path, error)) from None
        except (OSError, http.client.HTTPException) as error:
            raise StagelineError(
                f"{self._base} did not answer: {first_line(error)}. See with `stageline status` "
                "whether it was done."
            ) from None

    def not_ours(self) -> StagelineError:
        return StagelineError(
            f"{self._base} is not a Stageline server. Give the URL that `serve` printed."
        )

    def _call(self, path: str, data: bytes | None, timeout_s: float | None) -> bytes:
        if not self._base.startswith(("http://", "https://")):
            raise self.not_ours()
        request = urllib.request.Request(self._base + path, data)
        if data is not None:
            request.add_header("Content-Type", "application/json")
        if self._api_key is not None:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=timeout_s) as response:
            return response.read(_MAX_BYTES)

    def _refusal(self, status: int) -> StagelineError:
        if status == 401:
            return StagelineError(
                f"{self._base} needs its API key. Give it with --api-key; if you set none, "
                "`stageline serve` printed one."
            )
        if status == 403:
            return StagelineError(
                f"{self._base} refuses to be called by that name. Give its address instead, or "
                "serve with --allow-host."
            )
        return self.not_ours()

    def _reason(self, path: str, error: urllib.error.HTTPError) -> str:
        if error.code == 404:
            return f"{self._base} has no {path}. Upgrade that server, or give another URL."
        try:
            return str(json.loads(error.read(_MAX_BYTES))["error"]["message"])
        except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
            return (
                f"{self._base} answered {error.code}, perhaps from a proxy. See with `stageline "
                "status` whether it was done."
            )
