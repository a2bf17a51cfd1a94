"""ZeroMQ links between the members of a ring."""

import contextlib
import os
import random
import shutil
import threading
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from cluster.folders import private_folder
from cluster.transport.wire import pack, unpack
from stages.errors import StagelineError
from stages.step import Step

_HELLO = b"hello"


@dataclass(frozen=True)
class LinkSetup:
    """What one member of a ring is told. Keys are made for each epoch, and sent through Ray."""

    host: str | None  # listen on TCP here; None where the sender is on the same node
    ports: range | None = None  # None is any
    keys: tuple[bytes, bytes] | None = field(default=None, repr=False)  # public and secret
    sender_key: bytes | None = None  # the only one that is let in; None is no CURVE
    receiver_key: bytes | None = None


class Links:
    """One member's two links in one epoch of a ring. The receiver binds.

    ZeroMQ's own thread moves the bytes, so receiving and sending overlap with computing.
    """

    def __init__(self, setup: LinkSetup, has_replies: bool = False) -> None:
        self._setup = setup
        self._folder: str | None = None
        self._descriptor: int | None = None  # of a socket that has no name
        self.address = ""
        self._sending = threading.Lock()  # on a GPU stage, Steps and recalls leave on two threads
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        # The scheduler bounds what is in flight. With no limit here, a send never blocks.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self.inbox = self._context.socket(zmq.ROUTER if has_replies else zmq.PULL)
        self.outbox = self._context.socket(zmq.DEALER if has_replies else zmq.PUSH)

    def listen(self) -> str:
        self.address = self._bind()
        return self.address

    def listen_unnamed(self) -> str:
        """For this node's processes, at an address that ends with this one and leaves no file."""
        named = self._bind().removeprefix("ipc://")
        self._descriptor = os.open(named, os.O_PATH)
        self.address = f"ipc:///proc/{os.getpid()}/fd/{self._descriptor}"
        self._remove_folder()
        return self.address

    def _bind(self) -> str:
        setup = self._setup
        if setup.host is None:
            self._folder = private_folder(len("/inbox"))
            self.inbox.bind(f"ipc://{self._folder}/inbox")
            return f"ipc://{self._folder}/inbox"
        if setup.keys and setup.sender_key:
            self._admit_only(setup.sender_key)
            self.inbox.curve_server, self.inbox.curve_secretkey = True, setup.keys[1]
        self.inbox.ipv6 = ":" in setup.host
        host = f"[{setup.host}]" if ":" in setup.host else setup.host
        for port in random.sample(setup.ports, len(setup.ports)) if setup.ports else ["*"]:
            try:
                self.inbox.bind(f"tcp://{host}:{port}")
                return self.inbox.getsockopt_string(zmq.LAST_ENDPOINT)
            except zmq.ZMQError as error:
                reason = zmq.strerror(error.errno or 0)
        raise StagelineError(
            f"Cannot listen on {setup.host}: {reason}. Widen link_ports, or start Ray there with "
            "--node-ip-address set to an address that the node has."
        )

    def dial(self, address: str) -> None:
        if self._setup.keys and self._setup.receiver_key:
            self.outbox.curve_publickey, self.outbox.curve_secretkey = self._setup.keys
            self.outbox.curve_serverkey = self._setup.receiver_key
        self.outbox.ipv6 = "[" in address
        self.outbox.connect(address)

    def connect(self, address: str, timeout_s: float) -> bool:
        """Greet the next member. Returns whether the previous one's greeting arrived."""
        self.dial(address)
        self.outbox.send(_HELLO)
        is_heard = bool(self.inbox.poll(int(timeout_s * 1000))) and self.inbox.recv() == _HELLO
        self._remove_folder()  # the connection outlives its name, and a kill leaves nothing
        return is_heard

    def send(self, step: Step) -> None:
        """The hidden state is copied, so the caller may reuse it. Pages are not."""
        *first, last = pack(step)
        with self._sending:
            for frame in first:
                self.outbox.send(frame, zmq.SNDMORE, copy=not step.pages)
            self.outbox.send(last, copy=not step.pages)

    def has_arrived(self) -> bool:
        return bool(self.inbox.poll(0))

    def receive(self) -> Step:
        return unpack(self.inbox.recv(), lambda: self.inbox.recv(copy=False))

    def close_sockets(self) -> None:
        """For the thread that uses them."""
        self.inbox.close()
        self.outbox.close()
        self._remove_folder()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def terminate(self) -> None:
        """Make `send` and `receive` raise ContextTerminated, and wait for `close_sockets`."""
        self._context.term()

    def _remove_folder(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _admit_only(self, key: bytes) -> None:
        """Without a ZAP handler, a CURVE server lets in any client that knows its public key."""
        judge = self._context.socket(zmq.REP)
        judge.bind("inproc://zeromq.zap.01")
        self.inbox.zap_domain = b"stageline"
        with contextlib.suppress(zmq.ZMQError):  # not every build has it; the handler is bound
            self.inbox.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)

        def answer() -> None:
            with judge, contextlib.suppress(zmq.ContextTerminated):
                while True:
                    version, request, *_, offered = judge.recv_multipart()
                    status = b"200" if offered == z85.decode(key) else b"400"
                    judge.send_multipart([version, request, status, b"", b"", b""])

        threading.Thread(target=answer, name="stageline-zap", daemon=True).start()
