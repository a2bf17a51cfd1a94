"""A copy of a grammar's process, which tries the ways that replies may go.

A guess can lead to a mask that is slow, or that ends its process. Only drafts wait for this one.
"""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from coordinator.text.constraints.launcher import Launcher, hang_up
from coordinator.text.constraints.worker import Channel


class Way(NamedTuple):
    """What is to be tried, after a reply's known tokens."""

    lead: Sequence[int]  # tokens whose masks are not wanted
    guesses: Sequence[int]
    most: int  # tokens, with those that the grammar adds
    limit_s: float  # after so long, no further mask is begun


class Move(NamedTuple):
    token_id: int
    is_forced: bool
    mask: bytes  # for the token after it


class Scout:
    """Its thread and process start at the first call. Any thread may use it."""

    def __init__(self, launcher: Launcher, fork: Callable[[], Channel]) -> None:
        self.latest_s = 0.0  # that its last call took
        self._launcher, self._fork = launcher, fork
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stageline-scout", daemon=True)
        self._lock, self._is_closed = threading.Lock(), False
        self._channel: Channel | None = None
        self._num_read: dict[int, int] = {}  # tokens of each reply, by the present process

    def explore(self, number: int, token_ids: Sequence[int], way: Way) -> Future[list[Move] | None]:
        """As far as the grammar allows. The result is None if the process failed.

        The reply's tokens may grow meanwhile.
        """
        future: Future[list[Move] | None] = Future()
        stop = len(token_ids)
        with self._lock:
            if self._is_closed:
                future.set_result(None)
                return future
            if self._thread.ident is None:
                self._thread.start()
            self._calls.put(lambda: future.set_result(self._explore(number, token_ids, stop, way)))
        return future

    def forget(self, number: int) -> None:
        if self._thread.ident is not None:
            self._calls.put(lambda: self._forget(number))

    def close(self) -> None:
        """Even in the middle of a call."""
        with self._lock:
            self._is_closed = True
            self._calls.put(None)
        if channel := self._channel:
            hang_up(channel)

    def _run(self) -> None:
        for call in iter(self._calls.get, None):
            call()
        self._drop_process()

    def _explore(
        self, number: int, token_ids: Sequence[int], stop: int, way: Way
    ) -> list[Move] | None:
        try:
            if self._channel is None and not self._is_closed:
                self._channel = self._fork()
            if self._channel is None or self._is_closed:
                return None
            new, self._num_read[number] = token_ids[self._num_read.get(number, 0) : stop], stop
            began_s = time.monotonic()
            moves = self._launcher.call(self._channel, "explore", number, new, *way)
        except Exception:
            self._drop_process()
            return None
        self.latest_s = time.monotonic() - began_s
        return [*map(Move._make, moves)]

    def _forget(self, number: int) -> None:
        if self._num_read.pop(number, None) is not None and self._channel is not None:
            try:
                self._launcher.call(self._channel, "forget", number)
            except Exception:
                self._drop_process()

    def _drop_process(self) -> None:
        channel, self._channel, self._num_read = self._channel, None, {}
        if channel is not None:
            hang_up(channel)
            channel.socket.close()
