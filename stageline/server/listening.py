"""The socket, and uvicorn on it."""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from typing import NamedTuple

import uvicorn

from stageline.server.app import make_app
from stageline.server.backend import Backend
from stageline.server.service import Options, Service
from stages.errors import StagelineError

_BACKLOG = 4096
_UNREAD_S = 60  # after so long without taking a byte of what waits for it, a client is dropped
_LAST_ANSWERS_S = 10  # for clients to take their errors, once the pipeline has given up


def bind(host: str, port: int) -> socket.socket:
    """A port in use shows before the model loads. It does not listen yet, so no client waits."""
    with contextlib.ExitStack() as cleanup:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
            bound = cleanup.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(1000 * _UNREAD_S))
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            raise _cannot_listen(host, port, error) from None
        cleanup.pop_all()
        return bound


def _cannot_listen(host: str, port: int, error: Exception) -> StagelineError:
    reason = getattr(error, "strerror", None) or "it is not an address"
    return StagelineError(
        f"Cannot listen on {host!r:.80}, port {port}: {reason}. Choose another --host or --port."
    )


class Tls(NamedTuple):
    """Two PEM files."""

    cert: str
    key: str

    def check(self) -> None:
        """So that a bad file shows before the model loads."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert, self.key, "")
        except OSError as error:
            reason = (
                "they cannot be read as a pair"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise StagelineError(
                f"Cannot use --tls-cert {self.cert} with --tls-key {self.key}: {reason}. Give a "
                "certificate and its private key, as PEM files with no password."
            ) from None


class Server(uvicorn.Server):
    """Setting `should_exit`, as a signal does, closes the port and lets running requests finish."""

    def __init__(
        self,
        backend: Backend,
        options: Options,
        bound: socket.socket,
        drain_s: int | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._service = Service(backend, options)
        config = uvicorn.Config(
            make_app(self._service),
            log_config=None,
            access_log=False,
            lifespan="off",
            loop="asyncio",  # not whichever happens to be installed, whose limits would differ
            http="h11",
            ws="none",
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they close it
            timeout_graceful_shutdown=drain_s,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        self._backend, self._socket = backend, bound
        self._failure: str | None = None
        host, port = bound.getsockname()[:2]
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.url = f"{'https' if tls else 'http'}://{place}"

    def serve_until_stopped(self, on_ready: Callable[[], None]) -> None:
        """It is ready once a token has crossed every stage. Raises if the pipeline gives up."""
        self._backend.warm_up()
        _allow_many_connections()
        try:
            self._socket.listen(_BACKLOG)
        except OSError as error:
            host, port = self._socket.getsockname()[:2]
            raise _cannot_listen(host, port, error) from None
        logging.getLogger("uvicorn.error").addFilter(_is_worth_logging)
        on_ready()
        with contextlib.closing(self._service):
            self.run([self._socket])
        if self._failure is not None:
            raise StagelineError(f"The pipeline has stopped. {self._failure}")

    async def on_tick(self, counter: int) -> bool:
        """uvicorn asks ten times a second whether to stop."""
        self._failure = self._backend.failure
        if self._failure is not None:
            self.config.timeout_graceful_shutdown = _LAST_ANSWERS_S
            self.should_exit = True
        return await super().on_tick(counter)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A request that is cut short as the server stops is no fault, and needs no traceback."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _allow_many_connections() -> None:
    """The usual limit of 1,024 open files would be reached before the queue is full."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 1 << 16 if most == resource.RLIM_INFINITY else min(most, 1 << 16)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, wanted), most))
