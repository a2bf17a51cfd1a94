"""Tensors that a file stores in another arrangement than the one the model wants."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stages.errors import StagelineError, damaged
from stages.exact_math import elementwise, log
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import F32


@dataclass(frozen=True)
class LogOfNegated(Tensor):
    """A vector whose values are stored as -exp(value)."""

    def read_floats(self) -> np.ndarray:
        return elementwise(log, -super().read_floats())


@dataclass(frozen=True, kw_only=True)
class Indices(Tensor):
    """A matrix of I32 or I64, which is read as F32."""

    limit: int  # each must be less

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        values = rows.view(f"<i{self.stored_type.block_bytes}")
        if not 0 <= values.min() <= values.max() < self.limit:
            raise damaged(self.path, f"a table of experts has one outside 0 to {self.limit - 1}")
        return values.astype(np.float32).view(np.uint8)


def as_indices(tensor: Tensor, limit: int) -> Tensor:
    if (name := tensor.stored_type.name) not in ("I32", "I64"):
        raise damaged(tensor.path, f"a table of experts has the type {name:.40}")
    return Indices(tensor.path, tensor.offset, tensor.shape, tensor.stored_type, F32, limit=limit)


def reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A tensor of another size is left as it is, for the check of shapes."""
    fits = math.prod(tensor.shape) == math.prod(shape) and tensor.stored_type.is_float
    return replace(tensor, shape=shape) if fits and not _has_scales(tensor) else tensor


def flattened(tensor: Tensor, row_size: int) -> Tensor:
    """As a vector, if its last axis has this size."""
    return reshaped(tensor, (math.prod(tensor.shape),)) if tensor.shape[-1] == row_size else tensor


def split_rows(matrix: Tensor, count: int) -> list[Tensor]:
    """A matrix as so many matrices, one above the other."""
    size = matrix.shape[0] // count
    return [matrix.rows(start, start + size) for start in range(0, matrix.shape[0], size)]


def split_columns(table: Tensor, count: int) -> list[Tensor]:
    """A matrix as so many matrices side by side."""
    num_rows, width = table.shape
    size, kind = width // count, table.stored_type
    if size % table.type.block_size or size % kind.block_size or _has_scales(table):
        raise StagelineError(
            f"{table.path} holds the per-layer embeddings as {kind.name}, which cannot be cut into "
            f"rows of {size}. Use a file that holds them in another type, such as Q8_0 or BF16."
        )
    first = replace(table, shape=(num_rows, size), strides=(width, 1))
    return [replace(first, offset=table.offset + kind.row_bytes(i * size)) for i in range(count)]


def join_columns(parts: Sequence[Tensor]) -> Tensor:
    """Neighbours out of `split_columns` as one matrix, so that the file is read only once."""
    return replace(parts[0], shape=(parts[0].shape[0], sum(part.shape[1] for part in parts)))


def _has_scales(tensor: Tensor) -> bool:
    """Those lie elsewhere in the file, and go by the tensor's own shape."""
    return len(tensor.extents) > 1


def cut_rows(tensor: Tensor, sizes: Mapping[str, int]) -> list[tuple[str, Tensor]]:
    """Named runs of rows. The last takes what is left, so a wrong size shows in its shape."""
    parts, start = [], 0
    for index, (name, size) in enumerate(sizes.items(), 1):
        stop = tensor.shape[0] if index == len(sizes) else min(start + size, tensor.shape[0])
        parts.append((name, tensor.rows(start, stop)))
        start = stop
    return parts


def unstacked(tensor: Tensor) -> Tensor:
    """A stack of matrices as one matrix, with the rows of each in turn."""
    if len(tensor.shape) != 3 or _has_scales(tensor):
        return tensor
    return replace(tensor, shape=(tensor.shape[0] * tensor.shape[1], tensor.shape[2]))
