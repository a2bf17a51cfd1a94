"""One grammar's process: its budget of time and memory, and the thread that talks to it."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coordinator.text.constraints.launcher import GrammarError, Launcher, hang_up
from coordinator.text.constraints.scout import Scout
from coordinator.text.constraints.worker import Channel
from stages.errors import describe_bytes, first_line

Sources = tuple[tuple[str, str], ...]  # each a syntax that the worker knows, and a text


class Budget(NamedTuple):
    cpu_s: float  # for each call; unlike the clock's time, it does not depend on the machine's load
    num_bytes: int  # for the process, on top of the vocabulary


# Any number of grammars may compile within the first. Those that need the second take turns.
SMALL, LARGE = Budget(0.15, 64 << 20), Budget(1.2, 400 << 20)
_FORK_S = 120  # a call that is submitted just as the process is closed never runs


class GrammarProcess:
    """Calls run in order, and each gives a future that may hold a GrammarError.

    A process that dies is replaced, and every reply is read again from its start. So a call fails
    only if it ends a process that has the large budget and has done nothing else.
    """

    def __init__(self, launcher: Launcher, sources: Sources, turn: threading.Lock) -> None:
        self.is_large = False
        self.latest_s = 0.0  # that its last call took
        self.refused_s: float | None = None  # when it failed to compile
        self._launcher, self._sources, self._turn = launcher, sources, turn
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._channel: Channel | None = None
        self._num_read: dict[int, int] = {}  # tokens of each reply, by the present process
        self._mask, self._is_closed = b"", False
        self.scout = Scout(launcher, self._fork_scout)
        self.first_mask: Future[bytes] = self._submit(lambda: self._mask)
        threading.Thread(target=self._run, name="stageline-grammar", daemon=True).start()

    def advance(self, number: int, token_ids: Sequence[int]) -> Future[bytes]:
        """The mask after all of a reply's tokens, which must not change until it is there."""

        def call() -> bytes:
            start, self._num_read[number] = self._num_read.get(number, 0), len(token_ids)
            return self._call("advance", number, token_ids[start:])

        return self._submit(call)

    def forget(self, number: int) -> None:
        def call() -> None:
            if self._num_read.pop(number, None) is not None:
                self._call("forget", number)

        self._calls.put((Future(), call))
        self.scout.forget(number)

    def fits(self, index: int, data: bytes) -> Future[bool]:
        """Whether the whole text fits one of the sources."""
        return self._submit(lambda: self._call("fits", index, data))

    def close(self) -> None:
        """Even in the middle of a call."""
        self._is_closed = True
        self._calls.put(None)
        self.scout.close()
        if channel := self._channel:
            hang_up(channel)

    def _fork_scout(self) -> Channel:
        """On the scout's thread. The copy has the compiled grammar, and this process's budget."""

        def call() -> Channel:
            assert self._channel is not None
            return self._launcher.copy(self._channel)

        channel: Channel = self._submit(call).result(_FORK_S)
        with contextlib.suppress(OSError):  # the scout's first call will tell
            channel.receive()
            channel.send(*(LARGE if self.is_large else SMALL))
        return channel

    def _submit(self, call: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._calls.put((future, lambda: self._persist(call)))
        if self._is_closed:
            future.cancel()
        return future

    def _run(self) -> None:
        for future, call in iter(self._calls.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            began_s = time.monotonic()
            try:
                result = call()
            except BaseException as error:
                if future is self.first_mask:
                    self.refused_s = time.monotonic()
                    self._drop_process()
                future.set_exception(GrammarError(first_line(error)))
            else:
                self.latest_s = time.monotonic() - began_s
                future.set_result(result)
        self._drop_process()

    def _persist(self, call: Callable[[], Any]) -> Any:
        while True:
            is_last = self.is_large and self._channel is None
            with self._turn if is_last else contextlib.nullcontext():
                if self._is_closed:
                    raise GrammarError("it was cancelled")
                try:
                    if self._channel is None:
                        self._start()
                    return call()
                except (ConnectionError, TimeoutError):
                    self._drop_process()
            if is_last:
                raise GrammarError(
                    f"it needs over {LARGE.cpu_s} s or {describe_bytes(LARGE.num_bytes)}, or its "
                    "parts refer to one another too deeply"
                )
            self.is_large = True

    def _start(self) -> None:
        self._channel = self._launcher.fork()
        if self._is_closed:
            hang_up(self._channel)
        self._channel.send(*(LARGE if self.is_large else SMALL))
        self._mask = self._call("compile", self._sources)

    def _call(self, name: str, *arguments: Any) -> Any:
        assert self._channel is not None
        return self._launcher.call(self._channel, name, *arguments)

    def _drop_process(self) -> None:
        channel, self._channel, self._num_read = self._channel, None, {}
        if channel is not None:
            hang_up(channel)
            channel.socket.close()
