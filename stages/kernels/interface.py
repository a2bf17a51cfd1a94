"""The operations that the decoder is written in."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import WeightType
from stages.model.rope import Rope
from stages.model.spec import Attention
from stages.step import Pick, Sample, Span

# Handles, which mean something only to the kernels that made them.
Buffer: TypeAlias = Any  # float32 [max rows, width], of which the batch's rows are in use
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
KVCache: TypeAlias = Any
BatchHandle: TypeAlias = Any


class Batch(Protocol):
    """Which rows the operations work on. It changes between replays of a recording."""

    @property
    def num_rows(self) -> int: ...

    def load(self, spans: Sequence[Span]) -> None:
        """One row for each token of the spans."""

    def select(self, rows: Sequence[int]) -> None:
        """One row for each of these rows of another buffer, for `gather`."""


class Kernels(Protocol):
    """Storage and operations on one device. One thread at a time may use it."""

    name: str
    is_exact: bool  # a row's result depends on nothing but that row's own sequence

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> Matrix:
        """Read tensors that take the same input, and stack them. Their types may differ."""

    def vector(self, values: np.ndarray) -> Vector: ...

    def buffer(self, max_rows: int, width: int) -> Buffer: ...

    def kv_cache(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> KVCache: ...

    def batch(self, max_rows: int) -> Batch: ...

    def write(self, buffer: Buffer, rows: np.ndarray) -> None: ...

    def read(self, buffer: Buffer, num_rows: int) -> np.ndarray:
        """A copy, which later operations leave alone."""

    def sampler(self, logits: Buffer) -> Callable[[Sequence[Pick]], list[Sample]]:
        """Return a function that answers pick i from row i of the buffer."""

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a function with the effect of `operations`, which may be called only once here.

        The operations below are valid only inside it, and it must not branch on a batch.
        """

    def embed(self, batch: BatchHandle, table: Matrix, out: Buffer) -> None: ...

    def gather(self, batch: BatchHandle, x: Buffer, out: Buffer) -> None: ...

    def norm(self, batch: BatchHandle, x: Buffer, weight: Vector, eps: float, out: Buffer) -> None:
        """RMS norm. `out` may be `x`."""

    def linear(
        self, batch: BatchHandle, x: Buffer, matrix: Matrix, out: Buffer, add: bool = False
    ) -> None:
        """Set `out` to x @ matrix.T + bias, or add that to it."""

    def angles(self, batch: BatchHandle, rope: Rope, out: Buffer) -> None:
        """Each row's cosines, then its sines."""

    def rotate_and_store(
        self, batch: BatchHandle, qkv: Buffer, angles: Buffer, attention: Attention, kv: KVCache
    ) -> None:
        """Turn the queries in place, and write the turned keys and the values to the cache."""

    def attend(
        self, batch: BatchHandle, qkv: Buffer, attention: Attention, kv: KVCache, out: Buffer
    ) -> None:
        """Causal attention. Every key and value, the newest included, comes from the cache."""

    def gate(self, batch: BatchHandle, gate_up: Buffer, out: Buffer) -> None:
        """SiLU of a row's first half, times its second half."""
