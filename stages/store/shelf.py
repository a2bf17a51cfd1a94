"""One stage's pages in a node's memory, each with a seal that says what it holds.

A seal has the page's key and a checksum of its bytes. Nothing takes a seal away when its page is
used again, and no lock is taken. Whoever reads a page checks it.
"""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from stages.kernels.cpu.memory import zeros
from stages.shared_memory import SharedMemory
from stages.store.messages import Entries

_SERIAL, _KEY, _SUMS = 0, slice(1, 3), 3  # the columns of a seal


class Column(NamedTuple):
    """One state's pages."""

    state: int
    pool: int
    num_rows: int
    page_bytes: int


class Layout(NamedTuple):
    kind: str  # of the kernels. A page's bytes mean something only to those of its own kind.
    columns: tuple[Column, ...]
    transfer: int | None = None  # in a staging area, the one that it has pages of

    @classmethod
    def parse(cls, kind: str, columns: Any, transfer: int | None) -> "Layout":
        return cls(kind, tuple(map(Column._make, columns)), transfer)

    def of(self, pool: int) -> list[Column]:
        return [column for column in self.columns if column.pool == pool]


def checksum(page: Any, key: bytes, state: int) -> int:
    return xxh3_64_intdigest(page, xxh3_64_intdigest(key, state))


class Shelf:
    """A page of the pool has the row of its number, wrapped round if there are fewer rows."""

    def __init__(self, layout: Layout, arrays: Mapping[int, np.ndarray] | None = None) -> None:
        """`arrays` are a stage's own, by state, if it computes in the shelf."""
        self.layout, self.columns = layout, [layout.of(pool) for pool in range(3)]
        self.num_rows = [own[0].num_rows if own else 0 for own in self.columns]
        self.row_bytes = [sum(column.page_bytes for column in own) for own in self.columns]
        self.pages = {
            state: arrays[state].reshape(rows, -1).view(np.uint8)
            if arrays
            else zeros((rows, size), np.uint8)
            for state, _, rows, size in layout.columns
        }
        shapes = [(rows, _SUMS + len(own)) for rows, own in zip(self.num_rows, self.columns)]
        self._seals = [zeros(shape, np.uint64) for shape in shapes]
        self._refuted = [np.zeros(rows, np.uint64) for rows in self.num_rows]  # seals' serials
        self.memory: SharedMemory | None = None

    @property
    def size(self) -> int:
        return sum(_whole_pages(array) for array in self._arrays())

    @property
    def sealed_bytes(self) -> int:
        counts = (np.count_nonzero(seals[:, _SERIAL]) for seals in self._seals)
        return sum(int(count) * size for count, size in zip(counts, self.row_bytes))

    def share(self, memory: SharedMemory, is_writable: bool = True) -> None:
        """It gets whatever that memory holds, in place of what it held."""
        offset = 0
        for array in self._arrays():
            memory.map_over(array, offset, is_writable)
            offset += _whole_pages(array)
        self.memory = memory

    def row(self, pool: int, page: int) -> int:
        return page % self.num_rows[pool]

    def seal(self, pool: int, row: int, key: bytes) -> None:
        pages = ((self.pages[c.state][row], c.state) for c in self.columns[pool])
        seal = self._seals[pool][row]
        seal[_SUMS:] = [checksum(page, key, state) for page, state in pages]
        seal[_KEY] = np.frombuffer(key, np.uint64)
        seal[_SERIAL : _SERIAL + 1] += 1

    def claims(self, pool: int, row: int, key: bytes) -> bool:
        return bool(self._seals[pool][row, _KEY].tobytes() == key)

    def holds(self, pool: int, row: int, key: bytes) -> bool:
        return self.claims(pool, row, key) and all(
            checksum(self.pages[state][row], key, state) == expected
            for state, expected in self.sums(pool, row).items()
        )

    def sums(self, pool: int, row: int) -> dict[int, int]:
        """By state."""
        states = (column.state for column in self.columns[pool])
        return dict(zip(states, self._seals[pool][row, _SUMS:].tolist()))

    def copy(
        self, pool: int, row: int, key: bytes, out: Mapping[int, np.ndarray]
    ) -> dict[int, int] | None:
        """Fill these states' pages, and give their checksums. None if they are not that key's."""
        sums = self.sums(pool, row)
        for state, page in out.items():
            page[:] = self.pages[state][row]
            if checksum(page, key, state) != sums[state]:
                return None
        return sums

    def fill(self, entries: Entries, pages: Sequence[np.ndarray]) -> None:
        """From uint8 [keys, size] for each of the pool's states."""
        for index, (page, key) in enumerate(zip(entries.pages, entries.keys)):
            row = self.row(entries.pool, page)
            for column, own in zip(self.columns[entries.pool], pages):
                self.pages[column.state][row] = own[index]
            self.seal(entries.pool, row, key)

    def rows_of(self, pool: int, keys: Sequence[bytes]) -> list[tuple[int, int]]:
        """A key's index and a row, for each seal that claims one. Several may claim the same."""
        seals, index_of = self._seals[pool], {key: index for index, key in enumerate(keys)}
        is_like = np.isin(seals[:, _KEY.start], np.frombuffer(b"".join(keys), np.uint64)[::2])
        rows = np.flatnonzero(is_like & (seals[:, _SERIAL] != self._refuted[pool])).tolist()
        claims = ((seals[row, _KEY].tobytes(), row) for row in rows)
        return [(index_of[key], row) for key, row in claims if key in index_of]

    def refute(self, pool: int, row: int, key: bytes) -> None:
        """Its seal has proved wrong. Unless it is a new one by now, `rows_of` passes it over."""
        serial = self._seals[pool][row, _SERIAL]
        if self.claims(pool, row, key) and not self.holds(pool, row, key):
            self._refuted[pool][row] = serial

    def _arrays(self) -> Iterator[np.ndarray]:
        return (array for array in (*self._seals, *self.pages.values()) if array.size)


def _whole_pages(array: np.ndarray) -> int:
    return array.nbytes + -array.nbytes % mmap.PAGESIZE
