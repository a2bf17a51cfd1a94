"""How a stage's pool reaches its shelf: it is the shelf, or finished pages are copied there."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import numpy.typing as npt

from stages.kernels.cpu.pages import CpuPages
from stages.kernels.interface import Pages
from stages.state import LayerState
from stages.step import Addressing
from stages.store.messages import Entries
from stages.store.shelf import Column, Layout, Shelf

Later = Callable[[], None]  # the rest of a seal, for another thread


class Holder(Protocol):
    shelf: Shelf
    pages: Mapping[int, Pages]  # the pool, by state

    def seal(self, entries: Entries, is_copied: bool) -> Later | None: ...

    def has_kept(self, pool: int, page: int, key: bytes, checks: bool) -> bool:
        """Whether a page is as it was sealed, given that no Step has written to it since."""

    def write(self, state: int, pages: Sequence[int], rows: np.ndarray) -> None:
        """From uint8 [pages, size], as a shelf has them."""

    def shelved(self, state: int, rows: np.ndarray) -> np.ndarray:
        """As a shelf has them, from the bytes that any kernels export. Any thread may call it."""

    def distrust(self) -> None:
        """A Step has failed here, and may have done anything to the pool."""


def holder_of(
    kind: str,
    states: Sequence[LayerState],
    pages: Mapping[int, Pages],
    counts: Sequence[int],
    copy_bytes: int,
) -> Holder:
    """The pages are by state, and their counts by pool."""
    pools = {state: int(states[state].spec.addressing) for state in pages}
    in_place = {state: own for state, own in pages.items() if isinstance(own, CpuPages)}
    if len(in_place) == len(pages):
        return _InPlace(kind, pools, in_place)
    return _Copied(kind, pools, pages, counts, copy_bytes)


def as_rows(pages: npt.ArrayLike) -> np.ndarray:
    """The bytes of each: uint8 [pages, size]."""
    whole = np.ascontiguousarray(pages)
    return whole.reshape(len(whole), -1).view(np.uint8)


def _shaped_like(sample: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The reverse of `as_rows`. Pages of another size than the sample have another float type."""
    dtype = sample.dtype if rows.shape[1] == sample.nbytes else f"f{rows.shape[1] // sample.size}"
    return rows.view(dtype).reshape(len(rows), *sample.shape[1:])


def _sample(pages: Pages) -> np.ndarray:
    """It has the type and shape of one exported page, and takes no memory."""
    page = pages.read([0])
    return np.broadcast_to(np.zeros((), page.dtype), page.shape)


class _InPlace:
    def __init__(self, kind: str, pools: Mapping[int, int], pages: Mapping[int, CpuPages]) -> None:
        self.pages: Mapping[int, Pages] = pages
        self._in_place, self._samples = pages, {state: _sample(own) for state, own in pages.items()}
        arrays = {state: own.array for state, own in pages.items()}
        columns = (Column(s, pools[s], len(own), own[0].nbytes) for s, own in arrays.items())
        self.shelf = Shelf(Layout(kind, tuple(columns)), arrays)

    def seal(self, entries: Entries, is_copied: bool) -> None:
        for page, key in zip(entries.pages, entries.keys):
            self.shelf.seal(entries.pool, page, key)

    def has_kept(self, pool: int, page: int, key: bytes, checks: bool) -> bool:
        return (self.shelf.holds if checks else self.shelf.claims)(pool, page, key)

    def write(self, state: int, pages: Sequence[int], rows: np.ndarray) -> None:
        self.shelf.pages[state][list(pages)] = rows

    def shelved(self, state: int, rows: np.ndarray) -> np.ndarray:
        own = self._in_place[state]
        held = own.imported(_shaped_like(self._samples[state], rows))
        return as_rows(held.astype(own.array.dtype, copy=False))

    def distrust(self) -> None:
        """Every page is checked anyway."""


class _Copied:
    """For a pool that cannot be checked where it is. The shelf has the same share of each pool."""

    def __init__(
        self,
        kind: str,
        pools: Mapping[int, int],
        pages: Mapping[int, Pages],
        counts: Sequence[int],
        copy_bytes: int,
    ) -> None:
        self.pages, self._samples = pages, {state: _sample(own) for state, own in pages.items()}
        sizes = {state: sample.nbytes for state, sample in self._samples.items()}
        share = min(1, copy_bytes / sum(counts[pools[s]] * size for s, size in sizes.items()))
        rows = [int(share * count) for count in counts]
        columns = (Column(s, pools[s], rows[pools[s]], size) for s, size in sizes.items())
        self.shelf = Shelf(Layout(kind, tuple(columns)))
        self._keys: list[dict[int, bytes]] = [{} for _ in Addressing]

    def seal(self, entries: Entries, is_copied: bool) -> Later | None:
        pool, shelf, pairs = entries.pool, self.shelf, [*zip(entries.pages, entries.keys)]
        self._keys[pool].update(pairs)
        if not (is_copied and shelf.num_rows[pool]):
            return None
        pairs = [
            pair for pair in pairs if not shelf.claims(pool, shelf.row(pool, pair[0]), pair[1])
        ]
        if not pairs:
            return None
        new = Entries(pool, *zip(*pairs))
        arriving = [self.pages[c.state].read_later(new.pages) for c in shelf.columns[pool]]
        return lambda: shelf.fill(new, [*map(as_rows, arriving)])

    def has_kept(self, pool: int, page: int, key: bytes, checks: bool) -> bool:
        return self._keys[pool].get(page) == key

    def write(self, state: int, pages: Sequence[int], rows: np.ndarray) -> None:
        self.pages[state].write(pages, _shaped_like(self._samples[state], rows))

    def shelved(self, state: int, rows: np.ndarray) -> np.ndarray:
        sample = self._samples[state]
        return as_rows(_shaped_like(sample, rows).astype(sample.dtype, copy=False))

    def distrust(self) -> None:
        self._keys = [{} for _ in Addressing]
