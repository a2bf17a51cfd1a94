"""Where KV from the prefill side waits: a store of one stage's own, with shelves for each transfer.

A shelf has the states that one prefill stage sends, in one pool, and a row for each of their pages.
"""

import threading
from collections.abc import Collection, Sequence

import numpy as np

from stages.store.holders import Holder
from stages.store.messages import Entries
from stages.store.node_store import NodeStore
from stages.store.shelf import Layout, Shelf


class Staging(NodeStore):
    """The coordinator keeps within the limit, and says what is wanted."""

    def __init__(self, holder: Holder, max_blocks: int) -> None:
        """The limit is for each state."""
        super().__init__(None)
        self._holder: Holder | None = holder
        self._max_blocks, self._changing = max_blocks, threading.Lock()
        self._staged: dict[Layout, Shelf] = {}  # by their senders' layouts
        self._newest = -1
        self._live: Collection[int] = ()

    def put(self, layout: Layout, entries: Entries, pages: Sequence[np.ndarray]) -> None:
        """They are as `Pages.read` gives them. What comes late, or finds no room, is dropped."""
        if holder := self._holder:
            rows = {c.state: holder.shelved(c.state, own) for c, own in zip(layout.columns, pages)}
            columns = (c._replace(page_bytes=rows[c.state].shape[1]) for c in layout.columns)
            own = Layout(holder.shelf.layout.kind, tuple(columns), layout.transfer)
            if shelf := self._shelf_for(layout, own):
                shelf.fill(entries, [*rows.values()])

    def keep(self, newest: int, live: Collection[int]) -> None:
        """Of the transfers up to the newest, only the live ones are still wanted."""
        with self._changing:
            self._newest, self._live = newest, {*live}
            self._staged = {key: own for key, own in self._staged.items() if self._is_wanted(key)}
            self._shelves = [*self._staged.values()]

    def close(self) -> None:
        """Its link may outlast the stage's pool, and must not keep that in memory."""
        with self._changing:
            self._holder, self._staged = None, {}
            super().close()

    def _shelf_for(self, sent: Layout, own: Layout) -> Shelf | None:
        with self._changing:
            if sent not in self._staged and self._is_wanted(sent) and self._has_room(sent):
                # Not a mapping for each, since a process may have only so many.
                arrays = {s: np.zeros((rows, size), np.uint8) for s, _, rows, size in own.columns}
                self._staged[sent] = Shelf(own, arrays)
                self.hold(self._staged[sent])
            return self._staged.get(sent)

    def _has_room(self, new: Layout) -> bool:
        state, layouts = new.columns[0].state, (new, *self._staged)
        counts = (c.num_rows for layout in layouts for c in layout.columns if c.state == state)
        return self._holder is not None and sum(counts) <= self._max_blocks

    def _is_wanted(self, layout: Layout) -> bool:
        assert layout.transfer is not None
        return layout.transfer > self._newest or layout.transfer in self._live
