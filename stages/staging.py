"""Where KV from the prefill side waits to be imported: the one thing that outlives a Step."""

import threading
from collections.abc import Collection

import numpy as np

Parts = dict[int, np.ndarray]  # pages, by the index of their first block in the sequence


class Staging:
    """Any thread may `put`. The coordinator keeps within the limit, and says what is wanted."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks  # for each state
        self._lock = threading.Lock()
        self._transfers: dict[int, dict[int, Parts]] = {}  # by number, then by state
        self._newest = -1
        self._live: Collection[int] = ()

    def put(self, number: int, state: int, first: int, pages: np.ndarray) -> None:
        """A part that comes late, or finds no room, is dropped."""
        with self._lock:
            held = sum(_count(states.get(state, {})) for states in self._transfers.values())
            if self._is_wanted(number) and held + len(pages) <= self._max_blocks:
                self._transfers.setdefault(number, {}).setdefault(state, {})[first] = pages

    def keep(self, live: Collection[int], newest: int) -> None:
        """Of the transfers up to the newest, only the live ones are still wanted."""
        with self._lock:
            self._live, self._newest = live, newest
            self._transfers = {n: t for n, t in self._transfers.items() if self._is_wanted(n)}

    def count(self, number: int, state: int) -> int:
        with self._lock:
            return _count(self._transfers.get(number, {}).get(state, {}))

    def take(self, number: int) -> dict[int, Parts]:
        with self._lock:
            return self._transfers.pop(number, {})

    def _is_wanted(self, number: int) -> bool:
        return number > self._newest or number in self._live


def _count(parts: Parts) -> int:
    return sum(map(len, parts.values()))
