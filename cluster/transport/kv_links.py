"""The links that carry KV from prefill stages straight to decode stages."""

import threading
from collections.abc import Sequence

import msgpack
import numpy as np
import zmq

from cluster.transport.links import Links, LinkSetup
from stages.staging import Staging
from stages.step import Route


class KVReceiver:
    """Receives into a staging area on a thread of its own, so the ring never waits for it."""

    def __init__(self, setup: LinkSetup, staging: Staging) -> None:
        self._links = Links(setup)
        self.address = self._links.listen()
        threading.Thread(target=self._receive, args=(staging,), daemon=True).start()

    def close(self) -> None:
        self._links.terminate()

    def _receive(self, staging: Staging) -> None:
        try:
            while True:
                header, data = self._links.inbox.recv_multipart(copy=False)
                number, state, first, dtype, shape = msgpack.unpackb(header.bytes)
                staging.put(number, state, first, np.frombuffer(data.buffer, dtype).reshape(shape))
        except zmq.ContextTerminated:
            pass
        finally:
            self._links.close_sockets()


class KVSender:
    """A prefill stage's links to the KV receivers, for one thread. A send never blocks."""

    def __init__(self, keys: tuple[bytes, bytes] | None) -> None:
        self._keys = keys
        self._routes: Sequence[Route] = ()
        self._links: dict[Route, Links] = {}

    def __call__(
        self,
        routes: Sequence[Route],
        route: Route,
        number: int,
        state: int,
        first: int,
        pages: np.ndarray,
    ) -> None:
        if routes != self._routes:  # another epoch or attempt
            self.close()
            self._routes = routes
        if route not in self._links:
            self._links[route] = Links(LinkSetup(None, keys=self._keys, receiver_key=route.key))
            self._links[route].dial(route.address)
        header = msgpack.packb((number, state, first, pages.dtype.str, pages.shape))
        self._links[route].outbox.send_multipart(
            [header, np.ascontiguousarray(pages).data], copy=False
        )

    def close(self) -> None:
        while self._links:
            links = self._links.popitem()[1]
            links.close_sockets()
            links.terminate()
