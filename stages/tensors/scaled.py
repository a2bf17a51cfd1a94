"""Tensors of a safetensors file whose scales are stored as another tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stages.errors import StagelineError, damaged
from stages.tensors.codec import decode
from stages.tensors.tensor import SLAB_ROW_MULTIPLE, Extent, Tensor
from stages.tensors.weight_types import WeightType

# Types that a file's header may name, and that no kernel reads.
U8 = WeightType("U8", 1, 1)
I8 = WeightType("I8", 1, 1)
I32 = WeightType("I32", 1, 4)
I64 = WeightType("I64", 1, 8)
E4M3 = WeightType("F8_E4M3", 1, 1)
E5M2 = WeightType("F8_E5M2", 1, 1)
E8M0 = WeightType("F8_E8M0", 1, 1)  # the byte e stands for 2 ** (e - 127)


@dataclass(frozen=True, kw_only=True)
class ScaledTensor(Tensor):
    """Every field that is a tensor is a part of it, and may be in another file."""

    slab_weights = 1 << 20  # each slab opens several files

    name: str  # in the file, for messages
    scales: Tensor

    @property
    def parts(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor)}

    @property
    def extents(self) -> list[Extent]:
        return [extent for part in self.parts.values() for extent in part.extents]

    def moved(self, paths: Mapping[str, str]) -> Tensor:
        parts = {name: part.moved(paths) for name, part in self.parts.items()}
        return replace(self, **{"path": paths.get(self.path, self.path), **parts})

    def read_floats(self) -> np.ndarray:
        if len(self.shape) < 2:
            raise self._not_a_vector()
        if len(self.shape) > 2:
            return np.stack([self.item(index).read_floats() for index in range(self.shape[0])])
        rows = np.concatenate([slab for _, slab in self.read_slabs()])
        return decode(rows, self.type)[:, np.argsort(self.read_order())] + np.float32(self.shift)

    def _not_a_vector(self) -> StagelineError:
        return damaged(self.path, f"{self.name[:100]!r} is quantised, where a vector belongs")

    def _not_a_number(self, part: Tensor, what: str) -> StagelineError:
        return damaged(part.path, f"{self.name[:100]!r} has a {what} that is NaN or out of range")

    def _finite(self, part: Tensor, scales: np.ndarray, divides: bool = False) -> np.ndarray:
        """As factors."""
        with np.errstate(divide="ignore", over="ignore"):
            scales = 1 / scales if divides else scales
        if not np.isfinite(scales).all():
            raise self._not_a_number(part, "scale")
        return scales


@dataclass(frozen=True, kw_only=True)
class PackedTensor(ScaledTensor):
    """A matrix of packed codes, or a stack of them. `stored_type` is what it reads as.

    A view of a matrix keeps the parts of the whole, and knows which rows are its own.
    """

    codes: Tensor
    own_rows: range

    def item(self, index: int) -> Tensor:
        if len(self.shape) < 3:
            raise self._not_a_vector()
        parts = {name: part.item(index) for name, part in self.parts.items()}
        return replace(self, **{"shape": self.shape[1:], **parts})

    def rows(self, start: int, stop: int) -> Tensor:
        return self._take(slice(start, stop))

    def alternate(self, start: int) -> Tensor:
        return self._take(slice(start, None, 2))

    def _take(self, chosen: slice) -> Tensor:
        if len(self.shape) > 2:
            raise damaged(self.path, f"{self.name[:100]!r} is a stack, where a matrix belongs")
        own = self.own_rows[chosen]
        return replace(self, shape=(len(own), self.shape[1]), own_rows=own)

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        for start, rows in runs_of(self.own_rows, self._slab_rows):
            yield start, self._read_blocks(rows)

    @property
    def _slab_rows(self) -> int:
        return max(1, self.slab_weights // self.shape[1] // SLAB_ROW_MULTIPLE) * SLAB_ROW_MULTIPLE

    def _read_blocks(self, rows: range) -> np.ndarray:
        """Of these rows of the whole matrix."""
        raise NotImplementedError


def runs_of(rows: range, size: int) -> Iterator[tuple[int, range]]:
    """Each run of so many rows, after the index of its first."""
    return ((start, rows[start : start + size]) for start in range(0, len(rows), size))


def read_rows(matrix: Tensor, rows: range) -> np.ndarray:
    """uint8 [rows, row bytes]."""
    return matrix._read_rows(rows[0], rows[-1] + 1 - rows[0])[:: rows.step]
