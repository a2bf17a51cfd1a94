"""What a stage asks of a node's store, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from stages.store.messages import Entries, Tier
from stages.store.shelf import Layout


class Query(NamedTuple):
    """These states' pages for each of these keys."""

    kind: str  # as in a `Layout`
    model: str  # all else that decides a page's bytes
    pool: int
    states: Sequence[int]
    sizes: Sequence[int]  # of each state's page
    keys: Sequence[bytes]
    wants_pages: bool  # or only to know which there are
    transfer: int | None = None  # as in a `Layout`


@dataclass
class Answer:
    found: np.ndarray  # bool [states, keys]
    pages: Sequence[np.ndarray]  # for each state, uint8 [keys, size], if they were wanted
    tier: int = Tier.MEMORY

    @classmethod
    def empty(cls, query: Query) -> "Answer":
        count, sizes = len(query.keys), query.sizes if query.wants_pages else ()
        pages = [np.zeros((count, size), np.uint8) for size in sizes]
        return cls(np.zeros((len(query.states), count), bool), pages)


class Store(Protocol):
    """A node's, or the link to it. No call raises or waits long, since any fault is a miss."""

    def ask(self, query: Query) -> Answer: ...

    def note(self, layout: Layout, model: str, entries: Entries, is_kept: bool) -> None:
        """These pages of its shelf are sealed, and worth a copy or, if kept, a place on disk."""

    def put(self, layout: Layout, entries: Entries, pages: Sequence[np.ndarray]) -> None:
        """A copy of pages from another node's shelf: for each state, uint8 [keys, size]."""
