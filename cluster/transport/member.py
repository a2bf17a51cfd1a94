"""One member of a ring: the coordinator, a stage, or a scout that times a link."""

import statistics
import threading
import time

from cluster.pipeline import LinkSpeed
from cluster.transport.links import Links, LinkSetup
from stages.errors import StagelineError

HELLO_S = 5
_END = b"end"


class Member:
    def __init__(self) -> None:
        self.links: Links | None = None
        self._lock = threading.RLock()  # a call that was given up on may still be running
        self._served: Links | None = None  # links whose sockets a serving thread will close

    def listen(self, setup: LinkSetup) -> str:
        """Leave the last ring, and return the address of this member's inbox in the next."""
        with self._lock:
            self.leave()
            self.links = Links(setup)
            return self.links.listen()

    def connect(self, next_address: str) -> bool:
        with self._lock:
            return self.links is not None and self.links.connect(next_address, HELLO_S)

    def leave(self) -> None:
        """It waits for the Step that is being computed."""
        with self._lock:
            links, self.links = self.links, None
            if links is not None:
                if links is not self._served:
                    links.close_sockets()
                links.terminate()

    def clock(self) -> float:
        return time.monotonic()

    def echo(self) -> None:
        """In a ring of two, acknowledge each message of the other's `time_link`."""
        assert self.links is not None
        while self._hear() != _END:
            self.links.outbox.send(b"")

    def time_link(self) -> LinkSpeed:
        assert self.links is not None
        outbox = self.links.outbox

        def round_trip_s(size: int) -> float:
            began_s = time.perf_counter()
            outbox.send(bytes(size))
            self._hear()
            return time.perf_counter() - began_s

        short_s = statistics.median(round_trip_s(0) for _ in range(7))
        size = 1 << 16
        while (long_s := round_trip_s(size)) < short_s + 0.02 and size < 1 << 22:
            size *= 4
        outbox.send(_END)
        return LinkSpeed(short_s / 2, size / max(long_s - short_s, long_s / 10))

    def _hear(self) -> bytes:
        assert self.links is not None
        if not self.links.inbox.poll(HELLO_S * 1000):
            raise StagelineError(
                "A link stalled while it was timed. Check the network and its MTU."
            )
        return self.links.inbox.recv()
