"""A Step's rows, described on the device, where a replayed graph can read them."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor as Array

from stages.kernels.cuda.arithmetic import ceil_div, power_of_two
from stages.kernels.cuda.device import Device
from stages.step import BLOCK_SIZE, Span, joined_tables

LADDER = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_PADDED_SPANS = 2  # a chunk and its padding
_NUM_COLUMNS = 6
_FIRST_TABLE_SIZE = 1 << 16


class CudaBatch:
    """One copy carries the whole description. Its columns have an entry for each row:

    indices       the token id, or the row to gather
    positions     -1 in a row of padding, which therefore sees no keys
    slots         where its key and value go, or -1
    variants      its RoPE variant
    table_starts  where its sequence's blocks begin in `tables`
    lone_rows     not by row: the rows of the spans that have one token
    """

    def __init__(self, device: Device, max_rows: int) -> None:
        self.max_rows = max_rows
        self.num_rows = 0
        self.num_launched = 0  # with padding
        self.num_lone = 0
        self.num_spans = 0  # with padding, so that a graph's grids never change
        self.fits_a_graph = False
        self.index_limit = self.block_limit = math.inf  # recorded operations lower these
        self._device = device
        self._stride = ceil_div(max_rows, 4) * 4  # Triton builds anew for an unaligned pointer
        self._runs: list[range] = []
        self._tiles: dict[int, Array] = {}
        self._fixed_tiles: dict[int, Array] = {}  # graphs keep their addresses
        self._scratch: dict[tuple[object, ...], Array] = {}
        self._allocate(_FIRST_TABLE_SIZE)

    def select(self, rows: Sequence[int]) -> None:
        columns = self._begin(rows, runs=[])
        self._upload(columns.ravel())

    def load(self, spans: Sequence[Span]) -> None:
        counts, starts, sizes, variants = np.array(
            [(len(s.token_ids), s.start, len(s.blocks), s.rope_variant) for s in spans]
        ).T
        tables = np.frombuffer(joined_tables(spans), np.int32)
        if (starts < 0).any() or (starts + counts > sizes * BLOCK_SIZE).any():
            raise ValueError("A span's blocks do not cover its tokens.")
        _check_range("block", tables, self.block_limit)
        firsts = counts.cumsum() - counts
        # A chunk that is padded to fill the batch makes the same launches every time.
        is_fixed = len(spans) <= _PADDED_SPANS and counts.sum() == self.max_rows > _PADDED_SPANS
        is_lone = (counts == 1) & (not is_fixed)
        runs = [range(first, first + n) for first, n in zip(firsts[~is_lone], counts[~is_lone])]
        columns = self._begin([token_id for s in spans for token_id in s.token_ids], runs)
        if is_fixed:
            self.fits_a_graph, self._tiles = True, self._fixed_tiles
            for size in self._tiles:
                self._upload_tiles(size)

        positions = np.arange(self.num_rows) + (starts - firsts).repeat(counts)
        table_starts = (sizes.cumsum() - sizes).repeat(counts)
        slots = tables[table_starts + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
        columns[1:5, : self.num_rows] = positions, slots, variants.repeat(counts), table_starts
        lone_rows = np.append(firsts[is_lone], np.arange(self.num_rows, self.num_launched))
        self.num_lone = len(lone_rows)
        self.num_spans = _PADDED_SPANS if is_fixed else len(runs) + self.num_lone
        columns[5, : self.num_lone] = lone_rows
        if len(tables) > len(self.tables):
            self._allocate(power_of_two(len(tables)))
        self._upload(np.concatenate([columns.ravel(), tables]))

    @property
    def layout(self) -> tuple[int, int, int]:
        """Batches that fit a graph and have one layout make the very same launches."""
        return self.num_launched, self.num_lone, len(self.tables)

    def tiles(self, size: int) -> Array | None:
        """[first row, count] of each piece of the longer spans, the dearest first."""
        if self._runs and size not in self._tiles:
            count = sum(ceil_div(len(run), size) for run in self._runs)
            count = ceil_div(self.max_rows, size) + 1 if self.fits_a_graph else count
            self._tiles[size] = self._device.zeros(count, 2, dtype=torch.int32)
            self._upload_tiles(size)
        return self._tiles.get(size)

    def scratch(self, purpose: str, *shape: int, dtype: torch.dtype = torch.float32) -> Array:
        """Room for one operation's own use. Layers share it, and it is freed with the batch."""
        key = (purpose, shape, dtype)
        if key not in self._scratch:
            self._scratch[key] = self._device.zeros(*shape, dtype=dtype)
        return self._scratch[key]

    def _begin(self, indices: Sequence[int], runs: list[range]) -> np.ndarray:
        count = len(indices)
        if not 0 < count <= self.max_rows:
            raise ValueError(f"{count} rows is out of range; the most is {self.max_rows}.")
        columns = np.zeros((_NUM_COLUMNS, self._stride), np.int32)
        columns[0, :count], columns[1:3] = indices, -1
        _check_range("index", columns[0], self.index_limit)
        self.num_rows = self.num_launched = count
        self.num_lone, self._runs, self._tiles = 0, runs, {}
        self.fits_a_graph = not runs and count <= LADDER[-1]
        if self.fits_a_graph:
            self.num_launched = min(self.max_rows, next(n for n in LADDER if n >= count))
        return columns

    def _upload_tiles(self, size: int) -> None:
        """A spare entry repeats a piece, which then writes the same values twice."""
        pieces = [(row, min(size, run.stop - row)) for run in self._runs for row in run[::size]]
        pieces += pieces[:1] * (len(self._tiles[size]) - len(pieces))
        with self._device.selected():
            self._device.upload(np.array(pieces[::-1], np.int32), self._tiles[size])

    def _allocate(self, table_size: int) -> None:
        size = _NUM_COLUMNS * self._stride
        with self._device.selected():
            self._all = self._device.zeros(size + table_size, dtype=torch.int32)
        columns, self.tables = self._all[:size].view(_NUM_COLUMNS, -1), self._all[size:]
        self.indices, self.positions, self.slots, self.variants = columns[:4]
        self.table_starts, self.lone_rows = columns[4:]

    def _upload(self, values: np.ndarray) -> None:
        with self._device.selected():
            self._device.upload(values, self._all[: len(values)])


class CudaRuns:
    """One run for each span of the batch, its padding included."""

    def __init__(self, device: Device, batch: CudaBatch) -> None:
        self._device, self._batch = device, batch
        with device.selected():
            self.each = device.zeros(batch.max_rows, 3, dtype=torch.int32)
        self.num_launched = 0

    def load(self, runs: np.ndarray) -> None:
        self.num_launched = self._batch.num_spans
        padded = np.zeros((self.num_launched, 3), np.int32)  # a run of padding has no rows
        padded[: len(runs)] = runs
        with self._device.selected():
            self._device.upload(padded, self.each[: len(padded)])


def _check_range(what: str, values: np.ndarray, limit: float) -> None:
    """One stray address would end every use of the GPU in this process."""
    if values.min() < 0 or values.max() >= limit:
        raise ValueError(f"A Step's {what} is out of range; the limit is {limit}.")
