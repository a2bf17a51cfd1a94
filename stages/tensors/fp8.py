"""Safetensors of 8-bit floats."""

import math
from dataclasses import dataclass, replace

import numpy as np

from stages.tensors.blocks import join_fields
from stages.tensors.codec import decode, encode, fp8_values
from stages.tensors.scaled import E4M3, E5M2, E8M0, U8, ScaledTensor
from stages.tensors.tensor import Extent, Tensor
from stages.tensors.weight_types import F32, FP8_E4M3_TYPES, FP8_E5M2, WeightType

FP8_TYPES = {E4M3: FP8_E4M3_TYPES, E5M2: (FP8_E5M2,)}  # what each is held as, the smallest first
_MANTISSA_BITS = {E4M3: 3, E5M2: 2}
_NUM_FINITE = {E4M3: 127, E5M2: 124}  # codes without their sign


def fp8_type(stored_type: WeightType, run: int) -> WeightType:
    """For rows that are made of runs of so many weights, each with one scale."""
    return next((kind for kind in FP8_TYPES[stored_type] if run % kind.block_size == 0), F32)


@dataclass(frozen=True, kw_only=True)
class Fp8Tensor(ScaledTensor):
    """Each scale covers one cell of a grid. A view keeps the grid of the whole tensor."""

    whole_offset: int
    whole_shape: tuple[int, ...]
    cell: tuple[int, ...]  # its size along each axis
    divides: bool  # by the scales

    @property
    def extents(self) -> list[Extent]:
        return [Extent(self.path, self.offset, self.offset + self._spanned_bytes), *super().extents]

    @property
    def reading(self) -> str:
        return " divided by its scales" * self.divides

    def transposed(self) -> Tensor:
        view = super().transposed()
        assert isinstance(view, Fp8Tensor)
        changes = np.flatnonzero(np.diff(view._column_cells(1))) + 1
        run = math.gcd(view.shape[1], *changes.tolist())
        return replace(view, converted_type=fp8_type(self.stored_type, run))

    def values_of(self, codes: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """float32, from some rows of a whole matrix, each with its row of the grid."""
        self._check_codes(codes)
        if factors.shape[1] > 1:
            factors = factors.repeat(self.cell[1], axis=1)[:, : self.shape[1]]
        return fp8_values(_MANTISSA_BITS[self.stored_type]).take(codes) * factors

    def _check_codes(self, codes: np.ndarray) -> None:
        if (codes & 0x7F).max() >= _NUM_FINITE[self.stored_type]:
            raise self._not_a_number(self, "weight")

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        self._check_codes(rows)
        keeps_codes = self.type in FP8_TYPES[self.stored_type]
        places = self._first + self._strides[0] * np.arange(start, start + len(rows))
        distinct, which = np.unique(self._cells(places), return_inverse=True)
        by_column = self._column_cells(self.type.block_size if keeps_codes else 1)
        scales = self._read_scales(distinct[:, None] + by_column)[which]
        if keeps_codes:
            return join_fields(len(by_column), scales, rows)
        return encode(fp8_values(_MANTISSA_BITS[self.stored_type]).take(rows) * scales, self.type)

    @property
    def _first(self) -> int:
        """The place of its first weight in the whole tensor."""
        return self.offset - self.whole_offset

    def _column_cells(self, step: int) -> np.ndarray:
        """Of every so many columns, counted from the first one's."""
        cells = self._cells(self._first + self._strides[1] * np.arange(0, self.shape[1], step))
        return cells - cells[0]

    def _cells(self, places: np.ndarray) -> np.ndarray:
        """From places in the whole tensor to places in `scales`."""
        indices = np.unravel_index(places, self.whole_shape)
        cells = tuple(index // size for index, size in zip(indices, self.cell))
        return np.asarray(np.ravel_multi_index(cells, self.scales.shape))

    def _read_scales(self, cells: np.ndarray) -> np.ndarray:
        first, stop = int(cells.min()), int(cells.max()) + 1
        run = self.scales._view(first, (1, stop - first), (stop - first, 1))
        return self.factors_of(run._read_rows(0, 1))[0, cells - first]

    def factors_of(self, stored: np.ndarray) -> np.ndarray:
        """From rows of the bytes of scales."""
        if self.scales.type in (U8, E8M0):
            with np.errstate(over="ignore"):  # the code for NaN
                values = np.ldexp(np.float32(1), stored.astype(np.int32) - 127)
        else:
            values = decode(stored, self.scales.type)
        return self._finite(self.scales, values, self.divides)
