"""A stage's share of one job: it finds its own states' pages, in its pool or in the stores."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stages.step import Addressing
from stages.store.holders import Holder
from stages.store.messages import Job, Tier
from stages.store.query import Query, Store

_BATCH_BYTES = 32 << 20
_FIRST_SEARCH, _MOST_SEARCHED = 4, 1024  # keys at a time; most searches end at the first


class Stores(NamedTuple):
    """Those that a stage can reach, with its own node's first."""

    each: Sequence[Store] = ()
    model: str = ""  # as in a `Query`
    takes_notes: bool = False  # there is a disk or another node to write to


class Piece(NamedTuple):
    """For `Holder.write`."""

    state: int
    pages: Sequence[int]
    rows: np.ndarray


class Fetch:
    """`advance` waits for the stores, so it runs beside the Steps. It writes to no page."""

    def __init__(self, job: Job, holder: Holder, stores: Stores) -> None:
        self._job, self._holder, self._stores = job, holder, stores
        columns = holder.shelf.columns
        self.found = [np.full(len(keys), not own) for keys, own in zip(job.keys, columns)]
        self.tier: int = Tier.MEMORY
        self.is_load, self._made_s = job.targets is not None, time.monotonic()
        self._batches, self._spent_s = deque(self._split() if self.is_load else ()), 0.0
        row_bytes = holder.shelf.row_bytes
        largest = max((len(own) * row_bytes[pool] for pool, own in self._batches), default=0)
        self.batch_share = min(1.0, largest / _BATCH_BYTES)  # the most that it holds at a time

    @property
    def is_over(self) -> bool:
        """After an `advance`: whether that was the last."""
        return not self._batches or self._spent_s > self._job.limit_s

    def advance(self) -> list[Piece]:
        """The next pages to write."""
        began_s, pieces = time.monotonic(), list[Piece]()
        if not self.is_load:
            self._search()
        while self._batches and not pieces:
            pieces = self._find(*self._batches.popleft())
        self._spent_s += time.monotonic() - began_s
        return pieces

    def _search(self) -> None:
        """Nothing past the first block that is missing is of any use.

        Searches take turns, so a slow store would make the last of many wait for all the others.
        """
        num_useless, limit_s = 0, self._job.limit_s
        deadline_s = min(time.monotonic(), self._made_s + limit_s) + limit_s
        for pool, found in enumerate(self.found):
            start, size, stop = 0, _FIRST_SEARCH, len(found) - num_useless
            while start < stop and not found.all() and time.monotonic() <= deadline_s:
                self._find(pool, range(start, end := min(start + size, stop)))
                if pool == Addressing.BLOCKS and not found[start:end].all():
                    num_useless = len(found) - int(found.argmin())
                    break
                start, size = end, min(4 * size, _MOST_SEARCHED)

    def _split(self) -> Iterator[tuple[int, range]]:
        for pool, found in enumerate(self.found):
            if self._holder.shelf.columns[pool]:
                size = max(1, _BATCH_BYTES // max(1, self._holder.shelf.row_bytes[pool]))
                for start in range(0, len(found), size):
                    yield pool, range(start, min(start + size, len(found)))

    def _find(self, pool: int, indices: range) -> list[Piece]:
        keys, hints, found = self._job.keys[pool], self._job.hints[pool], self.found[pool]
        for index in indices:
            if (page := hints[index]) is not None:
                found[index] = self._holder.has_kept(pool, page, keys[index], self.is_load)
        wanted = np.array([index for index in indices if not found[index]], int)
        columns, pieces = self._holder.shelf.columns[pool], []
        is_missing = np.ones((len(columns), len(wanted)), bool)
        for rank, store in enumerate(self._stores.each):
            own, asked = (np.flatnonzero(is_missing.any(axis)) for axis in (1, 0))
            if not asked.size:
                break
            states, _, _, sizes = zip(*(columns[i] for i in own))
            names = (self._holder.shelf.layout.kind, self._stores.model, pool, states, sizes)
            lacking = [keys[i] for i in wanted[asked]]
            answer = store.ask(Query(*names, lacking, self.is_load, self._job.transfer))
            is_new = answer.found & is_missing[np.ix_(own, asked)]
            is_missing[np.ix_(own, asked)] &= ~is_new
            if is_new.any():
                self.tier = max(self.tier, Tier.NETWORK if rank else answer.tier)
            for state, rows, is_own in zip(states, answer.pages, is_new):
                assert self._job.targets is not None
                if targets := [self._job.targets[pool][i] for i in wanted[asked][is_own]]:
                    pieces.append(Piece(state, targets, rows if is_own.all() else rows[is_own]))
        found[wanted] = ~is_missing.any(0)
        return pieces
