"""One node's KV store: its stages' shelves, copies of another node's, and its disk."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import NamedTuple

import numpy as np

from stages.caches import NAMES, remember
from stages.step import Addressing
from stages.store.background import Background
from stages.store.disk import Disk
from stages.store.messages import Entries, Tier
from stages.store.query import Answer, Query, Store
from stages.store.shelf import Layout, Shelf

logger = logging.getLogger("stageline")

DISK_TIMEOUT_S = 2.0
_MOST_NOTES = 4096  # that wait for a slow disk or link; more are dropped
_COPY_BYTES = 8 << 20  # in one message
MOST_FLUSH_S = 30


class StoreSettings(NamedTuple):
    folder: str | None = None
    limit_bytes: int = 0
    num_copies: int = 1
    labels: tuple[tuple[str, str], ...] = ()  # a model's folder and its name, for `stageline cache`

    def open_disk(self, is_checked: bool = True) -> Disk | None:
        if not self.folder:
            return None
        for label in self.labels:
            remember(NAMES, *label)
        disk = Disk(self.folder, self.limit_bytes)
        if is_checked:
            disk.check()
        return disk


class Usage(NamedTuple):
    """Bytes of finished pages, besides those in the stages' pools."""

    memory_bytes: int = 0
    disk_bytes: int = 0


class NodeStore:
    """Any thread may use it."""

    def __init__(self, disk: Disk | None, start: Callable[[str], Background] = Background) -> None:
        self.next_store: Store | None = None  # which gets the copies
        self._disk, self._lock = disk, threading.Lock()
        self._shelves: list[Shelf] = []  # the newest first
        self._copies: dict[Layout, Shelf] = {}
        self._reader, self._writer, self._copier = map(start, ("reader", "writer", "copier"))
        self._late: Future[Answer] | None = None  # a read that the disk has yet to answer
        self._num_written, self._has_warned = 0, False
        self._counting = self._writer.submit(disk.trim) if disk else None

    @property
    def shelves(self) -> Sequence[Shelf]:
        return self._shelves

    def hold(self, shelf: Shelf) -> None:
        self._shelves = [shelf, *(own for own in self._shelves if own is not shelf)]

    def keep_only(self, own: Collection[Layout], copied: Collection[Layout]) -> None:
        """Let go of the shelves of stages that have ended or changed."""
        newest = {shelf.layout: shelf for shelf in reversed(self._shelves)}
        self._shelves = [shelf for layout, shelf in newest.items() if layout in own]
        with self._lock:
            self._copies = {key: shelf for key, shelf in self._copies.items() if key in copied}

    def usage(self) -> Usage:
        """It never waits for the disk, so what others have changed there shows in a later call."""
        disk, counting = self._disk, self._counting
        if disk and counting and counting.done() and time.monotonic() >= disk.recount_due_s:
            self._counting = self._writer.submit(disk.recount)
        with self._lock:
            shelves = [
                *self._copies.values(),
                *(s for s in self._shelves if s.layout.kind != "cpu"),
            ]
        disk_bytes = disk.held_bytes if disk else 0
        return Usage(sum(shelf.sealed_bytes for shelf in shelves), disk_bytes)

    def ask(self, query: Query) -> Answer:
        answer = Answer.empty(query)
        with self._lock:
            for shelf in (*self._shelves, *self._copies.values()):
                if shelf.layout.kind == query.kind and shelf.layout.transfer == query.transfer:
                    _search(shelf, query, answer)
        if (disk := self._disk) and (missing := np.flatnonzero(~answer.found.all(0))).size:
            keys = [query.keys[index] for index in missing.tolist()]
            rest = self._ask_disk(disk, query._replace(keys=keys))
            if rest and not answer.found.any():
                return Answer(rest.found, rest.pages, Tier.DISK)
            if rest and rest.found.any():
                answer.found[:, missing] |= rest.found
                for pages, more, found in zip(answer.pages, rest.pages, rest.found):
                    pages[missing[found]] = more[found]
                answer.tier = Tier.DISK
        return answer

    def note(self, layout: Layout, model: str, entries: Entries, is_kept: bool) -> None:
        """Blocks go to disk as they come. Of other pools, few are needed for a hit."""
        if (shelf := next((s for s in self._shelves if s.layout == layout), None)) is None:
            return
        is_wanted = is_kept or entries.pool == Addressing.BLOCKS
        if self._disk and is_wanted and self._writer.num_waiting < _MOST_NOTES:
            self._writer.submit(partial(self._write, self._disk, shelf, model, entries))
        if self.next_store and not is_kept and self._copier.num_waiting < _MOST_NOTES:
            self._copier.submit(partial(_send, shelf, entries, self.next_store))

    def put(self, layout: Layout, entries: Entries, pages: Sequence[np.ndarray]) -> None:
        with self._lock:
            if layout not in self._copies:
                self._copies[layout] = Shelf(layout)
            self._copies[layout].fill(entries, pages)

    def flush(self) -> None:
        """Wait for what has yet to be written, as long as the disk gets on."""
        if not self._disk:
            return
        last, deadline_s = self._writer.submit(lambda: None), time.monotonic() + MOST_FLUSH_S
        count = None
        while count != self._num_written and time.monotonic() < deadline_s:
            count = self._num_written
            if wait([last], DISK_TIMEOUT_S).done:
                return

    def close(self) -> None:
        self._disk, self.next_store = None, None
        self.keep_only((), ())
        for background in (self._reader, self._writer, self._copier):
            background.close()

    def _ask_disk(self, disk: Disk, query: Query) -> Answer | None:
        if self._late and not self._late.done():
            return None
        reading = self._reader.submit(partial(disk.ask, query))
        if not wait([reading], DISK_TIMEOUT_S).done:
            self._late = reading
            return None
        return None if reading.exception() else reading.result()

    def _write(self, disk: Disk, shelf: Shelf, model: str, entries: Entries) -> None:
        """A prefix is of no use without its start, so its end is made to look older."""
        pool, now_ns = entries.pool, time.time_ns()
        pages = {c.state: np.empty(c.page_bytes, np.uint8) for c in shelf.columns[pool]}
        states = [*pages]
        try:
            for age_ns, (page, key) in enumerate(zip(entries.pages, entries.keys)):
                path, row = disk.path_of(model, pool, states, key), shelf.row(pool, page)
                self._num_written += 1
                if self._disk is None or disk.touch(path, now_ns - age_ns):
                    continue
                if sums := shelf.copy(pool, row, key, pages):
                    disk.write(path, pages, sums)
                    disk.touch(path, now_ns - age_ns)
        except OSError as error:
            if not self._has_warned:
                logger.warning("kv_store cannot be written, and will miss: %s.", error.strerror)
            self._has_warned = True


def _search(shelf: Shelf, query: Query, answer: Answer) -> None:
    """A slot is soon used again, so its seal is checked before it is even reported."""
    pool, sizes = query.pool, {c.state: c.page_bytes for c in shelf.columns[query.pool]}
    wanted = [i for i, state in enumerate(query.states) if sizes.get(state) == query.sizes[i]]
    for index, row in shelf.rows_of(pool, query.keys) if wanted else ():
        if not (own := [i for i in wanted if not answer.found[i, index]]):
            continue
        key, is_there = query.keys[index], True
        if query.wants_pages:
            pages = {query.states[i]: answer.pages[i][index] for i in own}
            is_there = bool(shelf.copy(pool, row, key, pages))
        elif pool == Addressing.SLOT:
            is_there = shelf.holds(pool, row, key)
        answer.found[own, index] = is_there
        if not is_there:
            shelf.refute(pool, row, key)


def _send(shelf: Shelf, entries: Entries, store: Store) -> None:
    pool, columns = entries.pool, shelf.columns[entries.pool]
    count = max(1, _COPY_BYTES // shelf.row_bytes[pool])
    pairs = [*zip(entries.pages, entries.keys)]
    for start in range(0, len(pairs), count):
        some = pairs[start : start + count]
        pages = {c.state: np.empty((len(some), c.page_bytes), np.uint8) for c in columns}
        whole: list[tuple[int, bytes]] = []
        for page, key in some:
            out = {state: own[len(whole)] for state, own in pages.items()}
            whole += [(page, key)] * bool(shelf.copy(pool, shelf.row(pool, page), key, out))
        if whole:
            numbers, keys = zip(*whole)
            sent = [own[: len(whole)] for own in pages.values()]
            store.put(shelf.layout, Entries(pool, numbers, keys), sent)
