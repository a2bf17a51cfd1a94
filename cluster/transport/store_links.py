"""The links to a node's KV store, from any node, and to a decode stage's staging area."""

import contextlib
import logging
import math
import os
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np
import zmq

from cluster.transport.links import Links, LinkSetup
from stages.store.messages import Entries, Route
from stages.store.node_store import DISK_TIMEOUT_S
from stages.store.query import Answer, Query, Store
from stages.store.shelf import Layout

logger = logging.getLogger("stageline")

_TIMEOUT_S, _SLOWEST_BYTES_PER_S = DISK_TIMEOUT_S + 1, 5e6
_REST_S, _MOST_REST_S = 10, 320  # after a timeout it is not asked, for twice as long each time
_NAP_MS = 50


class Endpoint(NamedTuple):
    address: str
    name: bytes  # its address may pass to a store of another model, which has the same keys
    key: bytes | None = None


class StoreServer:
    """Answers on a thread of its own."""

    def __init__(self, setup: LinkSetup, store: Store) -> None:
        self._setup, self._store, self._name = setup, store, os.urandom(16)

    def start(self) -> Endpoint:
        setup = self._setup
        self._links = links = Links(setup, has_replies=True)
        try:
            address = links.listen() if setup.host else links.listen_unnamed()
        except BaseException:
            links.close_sockets()
            links.terminate()
            raise
        threading.Thread(target=self._serve, name="stageline-store", daemon=True).start()
        return Endpoint(address, self._name, setup.keys and setup.keys[0])

    def close(self) -> None:
        self._links.terminate()

    def _serve(self) -> None:
        inbox = self._links.inbox
        with contextlib.suppress(zmq.ContextTerminated):
            while True:
                inbox.send_multipart(self._reply(*inbox.recv_multipart(copy=False)), copy=False)
        self._links.close_sockets()

    def _reply(self, sender: Any, header: Any, *frames: Any) -> list[Any]:
        try:
            name, *call = msgpack.unpackb(header.bytes, use_list=False)
            if name == self._name:
                return [sender, b"", *_answer(self._store, frames, *call)]
        except Exception:
            logger.debug("The KV store failed", exc_info=True)
        return [sender, b""]


def _answer(store: Store, frames: Sequence[Any], method: str, *args: Any) -> list[Any]:
    if method == "ask":
        answer = store.ask(Query._make(args))
        pages = answer.pages if answer.found.any() else ()
        return [bytes([answer.tier]), answer.found, *pages]
    layout, entries = Layout.parse(*args[0]), Entries._make(args[1])
    if method == "note":
        store.note(layout, args[2], entries, args[3])
    else:
        store.put(layout, entries, [_rows(frame, len(entries.keys)) for frame in frames])
    return []


def _rows(frame: Any, count: int) -> np.ndarray:
    return np.frombuffer(frame, np.uint8).reshape(count, -1)


class StoreLink:
    """A `Store`, for any thread. It dials when it is first used."""

    def __init__(
        self, endpoint: Endpoint, keys: tuple[bytes, bytes], is_patient: bool = False
    ) -> None:
        """One that is patient waits for each answer until it is closed."""
        self.endpoint, self._keys, self._is_patient = endpoint, keys, is_patient
        self._links: Links | None = None
        self._lock = threading.Lock()
        self._resting_until_s, self._rest_s, self._is_closed = 0.0, _REST_S, False

    def ask(self, query: Query) -> Answer:
        shape = (len(query.states), len(query.keys))
        size = sum(query.sizes) * len(query.keys) * query.wants_pages
        if not (reply := self._call(("ask", *query), (), size)):
            return Answer(np.zeros(shape, bool), ())
        tier, found, *pages = reply
        rows = [_rows(frame, len(query.keys)) for frame in pages]
        return Answer(np.frombuffer(found, bool).reshape(shape), rows, tier.bytes[0])

    def note(self, layout: Layout, model: str, entries: Entries, is_kept: bool) -> None:
        self._call(("note", layout, entries, model, is_kept), (), 0)

    def put(self, layout: Layout, entries: Entries, pages: Sequence[np.ndarray]) -> None:
        self._call(("put", layout, entries), pages, sum(own.nbytes for own in pages))

    def wake(self) -> None:
        """Whatever kept the store from answering may have been repaired."""
        self._resting_until_s, self._rest_s = 0.0, _REST_S

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self._hang_up()

    def _call(self, header: tuple, frames: Sequence[Any], num_bytes: int) -> list[Any] | None:
        with self._lock:
            if self._is_closed or time.monotonic() < self._resting_until_s:
                return None
            with contextlib.suppress(zmq.ZMQError):
                if (reply := self._exchange(header, frames, num_bytes)) is not None:
                    self.wake()
                    return reply
            self._hang_up()  # so that a late reply is never taken for another's
            self._resting_until_s = time.monotonic() + self._rest_s
            self._rest_s = min(2 * self._rest_s, _MOST_REST_S)
            return None

    def _exchange(self, header: tuple, frames: Sequence[Any], num_bytes: int) -> list[Any] | None:
        if self._links is None:
            setup = LinkSetup(None, keys=self._keys, receiver_key=self.endpoint.key)
            self._links = Links(setup, has_replies=True)
            self._links.dial(self.endpoint.address)
        socket, packed = self._links.outbox, msgpack.packb((self.endpoint.name, *header))
        # ZeroMQ does not dial again after a refusal, and a send would then wait for ever.
        socket.send_multipart([packed, *frames], zmq.DONTWAIT, copy=False)
        limit_s = math.inf if self._is_patient else _TIMEOUT_S + num_bytes / _SLOWEST_BYTES_PER_S
        deadline_s = time.monotonic() + limit_s
        while time.monotonic() < deadline_s and not self._is_closed:
            if socket.poll(_NAP_MS):
                return socket.recv_multipart(copy=False)[1:]
        return None

    def _hang_up(self) -> None:
        if links := self._links:
            self._links = None
            links.close_sockets()
            links.terminate()


class StagingLinks:
    """A prefill stage's links to the staging areas. The router decides when KV is too late."""

    def __init__(self, keys: tuple[bytes, bytes]) -> None:
        self._keys = keys
        self._routes: Sequence[Route] = ()
        self._links: list[StoreLink] = []

    def dial(self, routes: Sequence[Route]) -> Sequence[Store]:
        if routes != self._routes:  # another epoch or attempt
            self.close()
            endpoints = (Endpoint._make(route.address) for route in routes)
            self._links = [StoreLink(own, self._keys, is_patient=True) for own in endpoints]
            self._routes = routes
        return self._links

    def close(self) -> None:
        for link in self._links:
            link.close()
