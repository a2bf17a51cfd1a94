"""Weights on the device. Floats stay as they are, and quantised rows are repacked.

Every quantised type becomes the same four planes of 32-bit words, one after another:

    low     4 bits of each weight's code, or 2 in Q3_K
    high    the code's other bits: 0, 1, 2 or 4
    scales  one field for each group of 16 or 32 weights
    supers  in types with blocks of 256, the float16 factors of a block's scales

A plane is [tiles, rows, words], where a tile is 128 columns (256 in `supers`). So what one program
reads in one step is contiguous.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor as Array

from stages.checkpoints.tensor import Tensor
from stages.kernels.cuda.arithmetic import ceil_div
from stages.kernels.cuda.device import Device
from stages.kernels.reference.decoding import CODES, FLOAT_TYPES, signed_scales, small_scales

TILE_WIDTH = 128
_UPLOAD_BYTES = 1 << 23
# High bits, and how codes become weights; unpacking.py gives each scaling its meaning.
_FORMATS = {
    "Q4_0": (0, "centred"),
    "Q5_0": (1, "centred"),
    "Q8_0": (4, "centred"),
    "Q4_1": (0, "min"),
    "Q5_1": (1, "min"),
    "Q4_K": (0, "nested min"),
    "Q5_K": (1, "nested min"),
    "Q6_K": (2, "nested centred"),
    "Q3_K": (1, "nested narrow"),
    "IQ4_NL": (0, "table"),
    "IQ4_XS": (0, "nested table"),
    "MXFP4": (0, "exponent"),
}
_SCALE_WORDS = {"min": 4, "nested table": 1, "exponent": 1}  # for a row of a tile; otherwise 2


class Segment:
    """Consecutive rows of one type."""

    def __init__(self, device: Device, parts: Sequence[Tensor], first_row: int) -> None:
        self.type, self.first_row = parts[0].type, first_row
        self.num_rows, self.width = sum(part.shape[0] for part in parts), parts[0].shape[1]
        self._high_bits, self._scaling = _FORMATS.get(self.type.name, (0, "float"))
        self._low_bits = 2 if self._scaling == "nested narrow" else 4
        if self.type.is_float:
            self.data = device.zeros(self.num_rows, self.width, dtype=FLOAT_TYPES[self.type.name])
        else:
            self.data = device.zeros(sum(self._plane_sizes()), dtype=torch.int32)
        row = 0
        for slab in _large_slabs(parts):
            self._fill(slice(row, row + len(slab)), torch.from_numpy(slab).to(device.place))
            row += len(slab)
        self.constants = {
            "NUM_OUTPUTS": self.num_rows,
            "WIDTH": self.width,
            "HIGH_BITS": self._high_bits,
            "SCALING": self._scaling,
        }

    def operand_type(self, may_be_large: bool) -> torch.dtype:
        """What a product rounds both sides to. Bfloat16 has the range of float32."""
        if not self.type.is_float or (may_be_large and self.data.dtype == torch.float16):
            return torch.bfloat16
        return self.data.dtype

    @property
    def _padded_rows(self) -> int:
        return ceil_div(self.num_rows, 4) * 4  # keeps every tile aligned to 16 bytes

    def _plane_sizes(self) -> list[int]:
        count = ceil_div(self.width, TILE_WIDTH) * self._padded_rows
        words = (4 * self._low_bits, 4 * self._high_bits, _SCALE_WORDS.get(self._scaling, 2))
        return [*(n * count for n in words), count // 2 if "nested" in self._scaling else 0]

    def _fill(self, rows: slice, slab: Array) -> None:
        if self.type.is_float:
            self.data[rows] = slab.view(self.data.dtype)
            return
        blocks = slab.view(-1, self.type.block_bytes)
        codes, num_tiles = CODES[self.type.name](blocks), ceil_div(self.width, TILE_WIDTH)
        low = _pack(codes & (1 << self._low_bits) - 1, self._low_bits)
        high = _pack(codes >> self._low_bits, self._high_bits) if self._high_bits else None
        sources = (low, high, *_scale_bytes(blocks, self.type.name, self._scaling))
        planes = self.data.split(self._plane_sizes())
        for plane, source, count in zip(planes, sources, [num_tiles] * 3 + [num_tiles // 2]):
            if source is not None:
                tiles = plane.view(torch.uint8).view(count, self._padded_rows, -1)
                source = source.reshape(len(slab), -1)
                padded = torch.nn.functional.pad(
                    source, (0, count * tiles.shape[2] - len(source[0]))
                )
                tiles[:, rows] = padded.unflatten(1, (count, -1)).transpose(0, 1)


class CudaMatrix:
    def __init__(self, device: Device, parts: Sequence[Tensor], bias: Array | None) -> None:
        self.bias, self.num_rows = bias, 0
        self.segments: list[Segment] = []
        for _, alike in itertools.groupby(parts, lambda part: part.type):
            self.segments.append(Segment(device, list(alike), self.num_rows))
            self.num_rows += self.segments[-1].num_rows

    def operand_type(self, may_be_large: bool) -> torch.dtype:
        """The type to hold its input in."""
        types = {segment.operand_type(may_be_large) for segment in self.segments}
        return types.pop() if len(types) == 1 else torch.float32


def _large_slabs(parts: Sequence[Tensor]) -> Iterator[np.ndarray]:
    """A checkpoint's slabs suit a CPU's cache, and are too small to be worth a launch."""
    waiting: list[np.ndarray] = []
    for part in parts:
        for _, slab in part.read_slabs():
            waiting.append(slab)
            if len(waiting) * slab.nbytes >= _UPLOAD_BYTES:
                yield np.concatenate(waiting)
                waiting = []
    if waiting:
        yield np.concatenate(waiting)


def _pack(fields: Array, bits: int) -> Array:
    """Neighbours share a byte, the first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)
    return (fields.reshape(-1, 8 // bits) << shifts).sum(1, dtype=torch.uint8)


def _scale_bytes(blocks: Array, name: str, scaling: str) -> tuple[Array, Array | None]:
    """Each block's share of `scales` and of `supers`."""
    if scaling == "nested min":
        return torch.stack(small_scales(blocks), dim=2), blocks[:, :4]
    if "nested" in scaling:
        scales, at = signed_scales(blocks, name)
        return scales.view(torch.uint8), torch.nn.functional.pad(blocks[:, at : at + 2], (0, 2))
    return blocks[:, : _SCALE_WORDS.get(scaling, 2)], None  # a tile has four blocks
