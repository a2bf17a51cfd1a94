"""Two-way links for an event loop: one listener, and any number of callers that know its keys.

They carry msgpack, always encrypted, and each end learns when the other has died or gone silent.
An end belongs to the loop on which it is made. No send waits.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgpack
import zmq

from cluster.transport.links import Links, LinkSetup

# ZeroMQ's own thread answers a heartbeat, so a process that is merely busy is never silent.
_HEARTBEAT_MS, _SILENCE_MS = 1000, 10_000


@dataclass(frozen=True)
class Invitation:
    """Whoever has it may call, so it goes only through Ray."""

    address: str
    listener_key: bytes
    caller_keys: tuple[bytes, bytes] = field(repr=False)


class Listener:
    def __init__(
        self, host: str, ports: range | None, on_message: Callable[[bytes, Any], None]
    ) -> None:
        """`on_message` gets a name for the caller, and the message."""
        own, callers = zmq.curve_keypair(), zmq.curve_keypair()
        self._links = Links(LinkSetup(host, ports, own, callers[0]), has_replies=True)
        self._links.inbox.router_mandatory = True  # or a send to a dead caller would not tell
        self._end = _End(self._links.inbox, lambda who, data: on_message(who, _unpack(data)))
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.close)
            self.invitation = Invitation(self._links.listen(), own[0], callers)
            cleanup.pop_all()

    def send(self, caller: bytes, message: Any) -> bool:
        """Returns whether the caller is still there."""
        return self._end.send(caller, _pack(message))

    def close(self) -> None:
        self._end.close()
        self._links.close_sockets()
        self._links.terminate()


class Caller:
    """It never dials a second time."""

    def __init__(
        self, invitation: Invitation, on_message: Callable[[Any], None], on_loss: Callable[[], None]
    ) -> None:
        setup = LinkSetup(None, None, invitation.caller_keys, None, invitation.listener_key)
        self._links = Links(setup, has_replies=True)
        socket = self._links.outbox
        socket.reconnect_ivl = -1
        self._end = _End(socket, lambda data: on_message(_unpack(data)))
        monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._monitor = _End(monitor, lambda *event: on_loss())
        self._links.dial(invitation.address)

    def send(self, message: Any) -> None:
        self._end.send(_pack(message))

    def close(self) -> None:
        self._links.outbox.disable_monitor()
        self._monitor.close()
        self._end.close()
        self._links.close_sockets()
        self._links.terminate()


class _End:
    """A socket on the loop. Its descriptor signals only a change, which any call may use up."""

    def __init__(self, socket: zmq.Socket, on_frames: Callable[..., None]) -> None:
        socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, _SILENCE_MS
        self._socket, self._on_frames = socket, on_frames
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(socket.fileno(), self._receive)
        self._loop.call_soon(self._receive)

    def send(self, *frames: bytes) -> bool:
        self._loop.call_soon(self._receive)
        try:
            self._socket.send_multipart(frames, zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._socket.close()

    def _receive(self) -> None:
        try:
            frames = self._socket.recv_multipart(zmq.DONTWAIT)
        except zmq.ZMQError:  # nothing has come, or it is closed
            return
        self._loop.call_soon(self._receive)
        self._on_frames(*frames)


def _pack(message: Any) -> bytes:
    return msgpack.packb(message, unicode_errors="surrogatepass")


def _unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, unicode_errors="surrogatepass")
