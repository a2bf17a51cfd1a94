"""Tensors of a safetensors file whose scales are stored as another tensor."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stages.tensors.tensor import Extent, Tensor, damaged
from stages.tensors.weight_types import WeightType, decode, encode

# The bits of the mantissa. A sign bit comes first, and the exponent has the rest.
FP8_TYPES = {WeightType("F8_E4M3", 1, 1): 3, WeightType("F8_E5M2", 1, 1): 2}
BYTES = WeightType("U8", 1, 1)
EXPONENTS = WeightType("F8_E8M0", 1, 1)  # the byte e stands for 2 ** (e - 127)
FP4_CODES = WeightType("FP4", 32, 16)
FP4_EXPONENTS = WeightType("E8M0", 32, 1)


@dataclass(frozen=True, kw_only=True)
class _Scaled(Tensor):
    scales: Tensor  # perhaps in another file

    @property
    def extents(self) -> list[Extent]:
        return super().extents + self.scales.extents

    def moved(self, paths: Mapping[str, str]) -> Tensor:
        path = paths.get(self.path, self.path)
        return replace(self, path=path, scales=self.scales.moved(paths))

    def read_floats(self) -> np.ndarray:
        if len(self.shape) < 2:
            raise damaged(self.path, "it has a quantised tensor where a vector belongs")
        if len(self.shape) > 2:
            return np.stack([self.item(index).read_floats() for index in range(self.shape[0])])
        rows = np.concatenate([slab for _, slab in self.read_slabs()])
        return decode(rows, self.type) + np.float32(self.shift)


@dataclass(frozen=True, kw_only=True)
class Mxfp4Tensor(_Scaled):
    """Reads as GGUF's MXFP4. `scales` has the same shape, and one byte for each block."""

    def _view(self, skipped: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
        both = replace(self, scales=self.scales._view(skipped, shape, strides))
        return Tensor._view(both, skipped, shape, strides)

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        """Here a byte holds two neighbours. In GGUF it holds weights c and c + 16."""
        pairs = rows.reshape(-1, FP4_CODES.block_bytes)
        first, second = pairs[:, :8], pairs[:, 8:]
        blocks = np.empty((len(pairs), self.type.block_bytes), np.uint8)
        blocks[:, 0] = self.scales._read_rows(start, len(rows)).ravel()
        blocks[:, 1::2] = first & 15 | second << 4
        blocks[:, 2::2] = first >> 4 | second & 240
        return blocks.reshape(len(rows), -1)


@dataclass(frozen=True, kw_only=True)
class Fp8Tensor(_Scaled):
    """Each scale multiplies one cell of a grid. A view keeps the grid of the whole tensor."""

    whole: Tensor
    cell: tuple[int, ...]  # its size along each axis

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        first = self.offset - self.whole.offset
        down, across = self._strides
        by_row = self._cells(first + down * np.arange(start, start + len(rows)))
        by_column = self._cells(first + across * np.arange(self.shape[1])) - self._cells(first)
        distinct, which = np.unique(by_row, return_inverse=True)
        scales = self._read_scales(distinct[:, None] + by_column)
        return encode(_fp8_values(self.stored_type).take(rows) * scales[which], self.type)

    def _cells(self, weights: np.ndarray | int) -> np.ndarray:
        """From places in the whole tensor to places in `scales`."""
        places = np.unravel_index(weights, self.whole.shape)
        cells = tuple(place // size for place, size in zip(places, self.cell))
        return np.asarray(np.ravel_multi_index(cells, self.scales.shape))

    def _read_scales(self, cells: np.ndarray) -> np.ndarray:
        first, stop = int(cells.min()), int(cells.max()) + 1
        run = self.scales._view(first, (1, stop - first), (stop - first, 1))
        if run.type in (BYTES, EXPONENTS):
            values = np.exp2(run._read_rows(0, 1).astype(np.float32) - 127)
        else:
            values = run.read_floats()
        return values[0, cells - first]


@functools.cache
def _fp8_values(weight_type: WeightType) -> np.ndarray:
    """What each of the 256 codes means."""
    bits, codes = FP8_TYPES[weight_type], np.arange(128)
    exponents, fractions = codes >> bits, (codes & (1 << bits) - 1) / (1 << bits)
    bias = (1 << 6 - bits) - 1
    sizes = (fractions + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    sizes[127 if bits == 3 else 124 :] = np.nan  # E5M2's infinity is no use as a weight either
    return np.concatenate([sizes, -sizes]).astype(np.float32)
