"""Matrices that are made out of others while a stage loads. Each is read whole."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from stages.tensors.codec import decode, encode
from stages.tensors.fp8 import Fp8Tensor
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import BF16, F16, F32, WeightType


@dataclass(frozen=True, kw_only=True)
class _Joined(Tensor):
    runs: Sequence[Tensor]

    @property
    def is_reordered(self) -> bool:
        return self.runs[0].is_reordered

    def read_order(self) -> np.ndarray:
        return self.runs[0].read_order()

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        yield 0, _read_whole(self.runs)


@dataclass(frozen=True, kw_only=True)
class _Transposed(Tensor):
    source: Tensor

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        values = decode(_read_whole([self.source]), self.source.type)
        yield 0, encode(values.T[np.argsort(self.source.read_order())], self.type)


def pick_rows(matrix: Tensor, runs: Sequence[range]) -> Tensor:
    shape = (sum(map(len, runs)), matrix.shape[1])
    parts = [matrix.rows(run.start, run.stop) for run in runs]
    return _Joined(matrix.path, 0, shape, matrix.type, runs=parts)


def transposed_type(weight_type: WeightType) -> WeightType:
    """Quantised blocks lie along the rows, so such a matrix becomes float16."""
    return weight_type if weight_type.is_float else F16


def transpose(matrix: Tensor) -> Tensor:
    if isinstance(matrix, Fp8Tensor):
        return matrix.transposed()
    held = transposed_type(matrix.type)
    if matrix.stored_type in (F32, F16, BF16):  # rounding it on the way would save nothing
        matrix = replace(matrix, converted_type=None)
    return _Transposed(matrix.path, 0, matrix.shape[::-1], held, source=matrix)


def _read_whole(matrices: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([slab for matrix in matrices for _, slab in matrix.read_slabs()])
