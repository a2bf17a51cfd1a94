"""Safetensors of 4-bit or 8-bit integers, in which a weight is scale * (code - zero).

Each subclass is one layout. Whatever shares a word has its first member in the lowest bits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from stages.errors import StagelineError, damaged
from stages.tensors.blocks import join_fields, split_neighbours
from stages.tensors.codec import decode
from stages.tensors.scaled import I8, PackedTensor, read_rows, runs_of
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import (
    BF16,
    F16,
    INT4_BF16,
    INT4_TYPES,
    INT8_TYPES,
    Q4_0,
    Q8_0,
    WeightType,
)

# Types with no zero point, which keep a scale as the file has it. By bits and the scale's type.
_SYMMETRIC_TYPES = {(4, F16): Q4_0, (4, BF16): INT4_BF16, (8, F16): Q8_0}
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in its word each of eight outputs is
_TILE_INPUTS = 256  # a transposition of so many stays in the CPU's cache


def integer_type(
    bits: int, run: int, scale_type: WeightType, is_symmetric: bool, is_reordered: bool
) -> WeightType | None:
    """The smallest for rows that are made of runs of so many weights, each with one scale."""
    kinds = [*(INT4_TYPES if bits == 4 else INT8_TYPES)]
    plain = _SYMMETRIC_TYPES.get((bits, scale_type))
    if plain and is_symmetric and not (is_reordered and plain == Q8_0):
        kinds.append(plain)
    fitting = (kind for kind in kinds if run % kind.block_size == 0)
    return min(fitting, key=lambda kind: kind.block_bytes / kind.block_size, default=None)


@dataclass(frozen=True, kw_only=True)
class IntegerTensor(PackedTensor):
    bits: int
    group_size: int  # inputs that share a scale; the last group may have fewer
    is_symmetric: bool  # every zero is the middle code
    zeros: Tensor | None
    groups: Tensor | None  # int32 [width]: each input's group
    has_any_order: bool  # of the inputs in `groups`

    @property
    def is_reordered(self) -> bool:
        return self.has_any_order

    def read_order(self) -> np.ndarray:
        inputs = super().read_order()
        if self.groups is None:
            return inputs
        groups, in_turn = self.groups._read_all().view("<i4"), inputs // self.group_size
        if np.array_equal(groups, in_turn) or (groups == -1).all():  # -1 means never set
            return inputs
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if not np.array_equal(groups[order], in_turn):
            reason = f"the g_idx of {self.name[:100]!r} does not make groups of {self.group_size}"
            raise damaged(self.groups.path, reason)
        if not self.has_any_order:
            raise self._contradicts("has a g_idx that reorders its inputs", "desc_act")
        return order

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        order = self.read_order()
        for first, band in runs_of(self.own_rows, self._band_rows):
            codes, scales = self._read_codes(band), self._read_scales(band)
            factors = self._finite(self.scales, decode(scales, self.scales.type))
            zeros = self._checked_zeros(band, factors.shape)
            if self.type in _SYMMETRIC_TYPES.values():
                before, after = self._by_block(scales.view("<u2")), []
            else:
                before, after = self._by_block(factors), [self._by_block(zeros)]
            for start in range(0, len(band), self._slab_rows):
                own = slice(start, start + self._slab_rows)
                fields = (before[own], self._arrange(codes[own], order), *(z[own] for z in after))
                yield first + start, join_fields(before.shape[1], *fields)

    @property
    def _band_rows(self) -> int:
        """So many are read at once."""
        return self._slab_rows

    def _read_codes(self, rows: range) -> np.ndarray:
        """uint8 [rows, bytes], as `_arrange` takes them."""
        raise NotImplementedError

    def _read_scales(self, rows: range) -> np.ndarray:
        """The bytes of [rows, groups]."""
        raise NotImplementedError

    def _read_zeros(self, zeros: Tensor, rows: range) -> np.ndarray:
        """uint8 [rows, groups]."""
        raise NotImplementedError

    def _arrange(self, codes: np.ndarray, order: np.ndarray) -> np.ndarray:
        """From codes in the order of the inputs to those of the blocks."""
        if self.bits == 8:
            codes = codes.take(order, axis=1) if self.is_reordered else codes
            return codes ^ 0x80 if self.type == Q8_0 else codes  # whose codes are signed
        if not self.is_reordered:
            return split_neighbours(codes, 32)
        low, high = (
            codes.take(inputs >> 1, axis=1) >> (inputs.astype(np.uint8) & 1) * 4
            for inputs in order.reshape(-1, 2, 16).swapaxes(0, 1).reshape(2, -1)
        )
        return low & 15 | high << 4

    def _checked_zeros(self, rows: range, shape: tuple[int, ...]) -> np.ndarray:
        middle = 1 << self.bits - 1
        if self.zeros is not None:
            zeros = self._read_zeros(self.zeros, rows)
            if not self.is_symmetric:
                return zeros
            # Some writers name one of GPTQ's formats and store the other, which moves all by 1.
            if zeros.min() != zeros.max() or abs(int(zeros.min()) - middle) > 1:
                other = zeros[zeros != middle][0]
                found = f"has the zero point {other}, where symmetric weights have {middle}"
                raise self._contradicts(found, "sym, symmetric or zero_point")
        return np.full(shape, middle, np.uint8)

    def _by_block(self, by_group: np.ndarray) -> np.ndarray:
        starts = np.arange(0, self.shape[1], self.type.block_size)
        return by_group.take(starts // self.group_size, axis=1)

    def _contradicts(self, found: str, settings: str) -> StagelineError:
        return StagelineError(
            f"In {self.path}, {self.name[:100]!r} {found}, and the config says otherwise. "
            f"Correct {settings} there, or download the model again."
        )

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        """From uint32 [a, b] to uint8 [a, b, members of a word]."""
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)
        return (words[..., None] >> shifts & (1 << self.bits) - 1).astype(np.uint8)

    def _words_of(self, rows: range) -> tuple[range, slice]:
        """Where outputs share words: those that hold these rows, and the rows among theirs."""
        size = 32 // self.bits
        words, skipped = range(rows[0] // size, math.ceil((rows[-1] + 1) / size)), rows[0] % size
        return words, slice(skipped, skipped + rows[-1] + 1 - rows[0], rows.step)


@dataclass(frozen=True, kw_only=True)
class CompressedTensor(IntegerTensor):
    """compressed-tensors' layouts. Each part has a row for each output, or one for all.

    Codes and zeros are int8, or else unsigned and packed: codes along a row, zeros down a column.
    """

    def _read_codes(self, rows: range) -> np.ndarray:
        codes = read_rows(self.codes, rows)
        return codes ^ 0x80 if self.codes.type == I8 else codes

    def _read_scales(self, rows: range) -> np.ndarray:
        return _read_rows_or_one(self.scales, rows)

    def _read_zeros(self, zeros: Tensor, rows: range) -> np.ndarray:
        if zeros.type == I8:
            return _read_rows_or_one(zeros, rows) + np.uint8(1 << self.bits - 1)
        words, own = self._words_of(rows)
        members = self._unpack(read_rows(zeros, words).view("<u4"))
        return members.swapaxes(1, 2).reshape(-1, zeros.shape[1])[own]


@dataclass(frozen=True, kw_only=True)
class GptqTensor(IntegerTensor):
    """Each part has a column for each output. Codes are packed down it, and zeros along a row."""

    has_lowered_zeros: bool = False  # by 1, as in the format "gptq" and not in "gptq_v2"

    @property
    def reading(self) -> str:
        return " with lowered zeros" * self.has_lowered_zeros

    @property
    def _band_rows(self) -> int:
        return 1024  # each read then takes 4 KiB of a row

    def _read_codes(self, rows: range) -> np.ndarray:
        words = _read_columns(self.codes, rows).view("<u4")
        codes = np.empty(words.shape[::-1], "<u4")
        for start in range(0, len(words), _TILE_INPUTS):
            codes[:, start : start + _TILE_INPUTS] = words[start : start + _TILE_INPUTS].T
        return codes.view(np.uint8)

    def _read_scales(self, rows: range) -> np.ndarray:
        return np.ascontiguousarray(_read_columns(self.scales, rows).T).view(np.uint8)

    def _read_zeros(self, zeros: Tensor, rows: range) -> np.ndarray:
        columns, own = self._words_of(rows)
        words = _read_columns(zeros, columns).view("<u4")
        if self.has_lowered_zeros:  # a zero of 0 borrows from its neighbour, so add to whole words
            words = words + np.uint32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return self._unpack(words).reshape(len(words), -1).T[own]


@dataclass(frozen=True, kw_only=True)
class AwqTensor(GptqTensor):
    """AWQ's GEMM layout packs its 4-bit codes along a row too, and shuffles each word."""

    @property
    def _band_rows(self) -> int:
        return 4096  # and here 2 KiB

    def _read_codes(self, rows: range) -> np.ndarray:
        """Inputs j and j + 16 are put in one byte first, which halves what must be transposed."""
        (columns, own), width = self._words_of(rows), self.shape[1]
        codes = np.empty((len(columns), 2, 2, 2, width // 2), np.uint8)
        for start in range(0, width, _TILE_INPUTS):
            tile = self.codes.rows(start, min(start + _TILE_INPUTS, width))
            halves = (
                _read_columns(tile, columns).view(np.uint8).reshape(-1, 2, 16, len(columns) * 4)
            )
            first, second = halves[:, 0], halves[:, 1]
            for half, both in enumerate((first & 15 | second << 4, first >> 4 | second & 240)):
                # The byte 2a + b of a word holds its outputs a + 4b and, above that, a + 4b + 2.
                by_output = both.reshape(-1, len(columns), 2, 2).transpose(1, 3, 2, 0)
                codes[:, :, half, :, start // 2 : (start + _TILE_INPUTS) // 2] = by_output
        return codes.reshape(-1, width // 2)[own]

    def _arrange(self, codes: np.ndarray, order: np.ndarray) -> np.ndarray:
        return codes

    def _unpack(self, words: np.ndarray) -> np.ndarray:
        return super()._unpack(words)[..., _AWQ_PLACES]


def _read_rows_or_one(matrix: Tensor, rows: range) -> np.ndarray:
    if matrix.shape[0] == 1:
        return read_rows(matrix, range(1)).repeat(len(rows), axis=0)
    return np.ascontiguousarray(read_rows(matrix, rows))


def _read_columns(matrix: Tensor, columns: range) -> np.ndarray:
    """[rows, columns] of opaque items. The rest of each row is not read."""
    size, (num_rows, width) = matrix.type.block_bytes, matrix.shape
    first, count = columns[0], columns[-1] + 1 - columns[0]
    if count == width:
        data = matrix._read_rows(0, num_rows)
    else:
        offsets = range(
            matrix.offset + first * size, matrix.offset + matrix.num_bytes, width * size
        )
        data = matrix._read_pieces(offsets, count * size)
    return data.view(f"V{size}")[:, :: columns.step]
