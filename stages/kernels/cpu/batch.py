"""A Step's rows, in the arrays that recorded operations read."""

from collections.abc import Sequence

import numpy as np

from stages.kernels.cpu.library import Struct, address_of
from stages.step import BLOCK_SIZE, Span

TILE_TOKENS = 24  # tokens of one sequence that attend together, sharing each read of its keys


class CpuBatch(Struct):
    """`Batch` in csrc/library.h. The library trusts it, so it is checked here."""

    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self._columns = np.zeros((5, max_rows + 1), np.int32)
        self._blocks = np.zeros(0, np.int32)
        self._most_index = self._most_block = 2**31 - 1
        super().__init__(0, 0, *self._columns, None)

    @property
    def num_rows(self) -> int:
        return int(self.words[0])

    def limit_indices(self, count: int) -> None:
        self._most_index = min(self._most_index, count - 1)

    def limit_blocks(self, count: int) -> None:
        self._most_block = min(self._most_block, count - 1)

    def select(self, rows: Sequence[int]) -> None:
        if len(rows) > self.max_rows or min(rows) < 0 or max(rows) > self._most_index:
            raise ValueError(f"{len(rows)} rows from {min(rows)} to {max(rows)} are out of range")
        self._columns[0, : len(rows)] = rows
        self.words[0] = len(rows)

    def load(self, spans: Sequence[Span]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        variants: list[int] = []
        tables: list[int] = []
        tiles: list[int] = []
        blocks: list[int] = []
        for span in spans:
            count = len(span.token_ids)
            if (
                min(span.start, span.rope_variant) < 0
                or span.start + count > len(span.blocks) * BLOCK_SIZE
            ):
                raise ValueError(f"{len(span.blocks)} blocks do not cover position {span.start}")
            tiles += range(len(token_ids), len(token_ids) + count, TILE_TOKENS)
            token_ids += span.token_ids
            positions += range(span.start, span.start + count)
            variants += [span.rope_variant] * count
            tables += [len(blocks)] * count
            blocks += span.blocks
        if min(blocks) < 0 or max(blocks) > self._most_block:
            raise ValueError(f"blocks from {min(blocks)} to {max(blocks)} are out of range")
        self.select(token_ids)
        self._columns[1:4, : len(token_ids)] = positions, variants, tables
        self._columns[4, : len(tiles) + 1] = [*tiles, len(token_ids)]
        self._blocks = np.array(blocks, np.int32)
        self.words[1], self.words[-1] = len(tiles), address_of(self._blocks)
