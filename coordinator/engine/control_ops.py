"""Steps that carry KV operations and no tokens, which other threads ask an engine to send."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import numpy as np

from coordinator.engine.in_flight import Circuit
from stages.step import KVOps, Step


class Errands:
    """Use it under the engine's lock."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._unsent: deque[tuple[KVOps, Mapping[int, np.ndarray]]] = deque()
        self._futures: deque[Future[Step | None]] = deque()

    def add(
        self, kv_ops: KVOps, pages: Mapping[int, np.ndarray] | None = None
    ) -> Future[Step | None]:
        """The Step as it comes back, or None if the epoch ends first."""
        self._unsent.append((kv_ops, pages or {}))
        self._futures.append(Future())
        self._wake()
        return self._futures[-1]

    def send(self, circuit: Circuit) -> None:
        while self._unsent:
            kv_ops, pages = self._unsent.popleft()
            circuit.send(self._answer, kv_ops=kv_ops, pages=pages)

    def abandon(self) -> None:
        self._unsent.clear()
        while self._futures:
            self._futures.popleft().set_result(None)

    def _answer(self, step: Step, sent_s: float) -> None:
        if self._futures:  # else the engine has halted
            self._futures.popleft().set_result(step)
