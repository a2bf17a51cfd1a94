"""The storage and operations that every model uses.

A part brings any further operations itself: see `Part.operations`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import numpy.typing as npt

from stages.kernels.timer import Timer
from stages.model.mlp import Mlp
from stages.model.part import Activation, Shape
from stages.model.rope import Rope
from stages.step import LogitsEdit, Pick, Sample, Span
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType

HEAD_ROWS = {"cpu": 32, "cuda": 256}  # by kind of device, for plans made before kernels are open
# Samplers raise a pick's uniform number to this. At 0 it would find the first weight that is not
# 0, and each sampler's weights underflow at a point of their own.
LEAST_UNIFORM = 2.0**-53
# Between them, these use all of a sampler's kernels. The edit leaves token 0 as it is.
_EDIT = LogitsEdit(bytes(4), np.float32(1).tobytes(), bytes(4))
EVERY_KIND_OF_PICK = (
    Pick(0, temperature=1, logits_edit=_EDIT),
    Pick(0, temperature=1, top_p=0.9, logprobs=True, num_top=1),
)

MatrixSource: TypeAlias = tuple[Sequence[Tensor], np.ndarray | None]  # its parts, and its bias

# Handles, which mean something only to the kernels that made them.
Buffer: TypeAlias = Any  # float32 [max rows, width], of which the batch's rows are in use
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
BatchHandle: TypeAlias = Any
RunsHandle: TypeAlias = Any


class Batch(Protocol):
    """Which rows the operations work on. It changes between replays of a recording."""

    @property
    def num_rows(self) -> int: ...

    def load(self, spans: Sequence[Span]) -> None:
        """One row for each token of the spans."""

    def select(self, rows: Sequence[int]) -> None:
        """One row for each of these rows of another buffer, for `gather`."""


class Runs(Protocol):
    """Which of a batch's rows go with which state slot."""

    def load(self, runs: np.ndarray) -> None:
        """After the batch has loaded: each span's first row, count of rows, and slot."""


class Pages(Protocol):
    """The memory of one state of one layer. Only its mixer's operations know the layout."""

    def read(self, indices: Sequence[int]) -> np.ndarray:
        """Export: a copy of these pages, each in the state's page shape, for any kernels.

        In Q8_0, each is the bytes of the state's `CodedPage`.
        """

    def read_later(self, indices: Sequence[int]) -> npt.ArrayLike:
        """As `read`, but it holds up no device. `np.asarray` waits for it, on any thread."""

    def write(self, indices: Sequence[int], pages: np.ndarray) -> None:
        """Import: the reverse of `read`. Floats may be of another float type."""

    def copy(self, source: int | None, target: int) -> None:
        """With no source the target becomes zeros, the state before a sequence's first token."""


class WeightStorage(Protocol):
    def begin_unit(self, name: str) -> None:
        """The matrices that follow are dropped together. A name always means the same ones."""

    def matrices(self, sources: Sequence[MatrixSource]) -> Iterator[Matrix]:
        """`matrix` for each of many, such as a layer's experts. They may share one allocation."""

    def vector(self, values: np.ndarray) -> Vector: ...


class Kernels(WeightStorage, Protocol):
    """Storage and operations on one device. One thread at a time may use it."""

    name: str  # also that of the module in which a mixer has its operations for them
    is_exact: bool  # a row's result depends on nothing but that row's own sequence
    is_synchronous: bool  # reading a buffer in the middle of a Step holds up no device
    head_rows: int  # logits are wide, so the head takes this many rows at a time

    @property
    def expert_storage(self) -> WeightStorage:
        """Where the matrices and scales for `experts` go: here, or into main memory."""

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> Matrix:
        """Read tensors that take the same input, and stack them. Their types may differ."""

    def grouped_matrix(self, groups: Sequence[Tensor]) -> Matrix:
        """Read tensors of one shape and type, for `grouped_linear`."""

    def buffer(self, max_rows: int, width: int) -> Buffer: ...

    def pages(self, shape: Shape, dtype: WeightType, count: int) -> Pages:
        """Of zeros, in an `array` of [count, *shape], or in Q8_0 of a `CodedPage` of such rows."""

    def batch(self, max_rows: int) -> Batch: ...

    def runs(self, batch: BatchHandle) -> Runs: ...

    def write(self, buffer: Buffer, rows: np.ndarray) -> None: ...

    def read(self, buffer: Buffer, num_rows: int) -> npt.ArrayLike:
        """A copy, which later operations leave alone.

        It may still be on its way from the device: `np.asarray` waits for it, on any thread.
        """

    def sampler(self, logits: Buffer) -> Callable[[Sequence[Pick]], list[Sample]]:
        """Return a function that answers pick i from row i of the buffer.

        A pick with a logits edit may leave its row edited.
        """

    def warm_up_rows(self, max_rows: int) -> Sequence[int]:
        """After a Step of each of these sizes, no Step has to compile or capture anything."""

    def timer(self) -> Timer:
        """A new one, for the work that these kernels give their device."""

    def pause_for(self, check: Callable[[], None] | None) -> None:
        """From now on, call this between operations where that is cheap. It may raise."""

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """Return a function with the effect of `operations`, which is called one or more times.

        The operations below are valid only inside it, and it must not branch on a batch.
        """

    def embed(self, batch: BatchHandle, table: Matrix, scale: float, out: Buffer) -> None: ...

    def gather(self, batch: BatchHandle, x: Buffer, out: Buffer) -> None: ...

    def norm(
        self,
        batch: BatchHandle,
        x: Buffer,
        weight: Vector,
        eps: float,
        out: Buffer,
        add: bool = False,
        size: int | None = None,
        columns: range | None = None,
    ) -> None:
        """Set `out` to the RMS norm of x, or add that to it. `out` may be `x`.

        A row is cut into pieces of `size`, or of the weight's width, and each has its own norm.
        The weight repeats along the row. With `columns`, `out` is x, and the others stay.
        """

    def linear(
        self,
        batch: BatchHandle,
        x: Buffer,
        matrix: Matrix,
        out: Buffer,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        """Set `out` to (x @ matrix.T + bias) * scale, or add that to it."""

    def grouped_linear(self, batch: BatchHandle, x: Buffer, matrix: Matrix, out: Buffer) -> None:
        """Rows of x and `out` have an equal part for each group, such as a head.

        Each part of `out` is its group's matrix times the first columns of that part of x.
        """

    def angles(self, batch: BatchHandle, rope: Rope, out: Buffer) -> None:
        """Each row's cosines, then its sines."""

    def gate(self, batch: BatchHandle, gate_up: Buffer, mlp: Mlp, out: Buffer) -> None:
        """The activation of a row's first half, times its second half, if the MLP is gated.

        `gate_up` must be written again before anything else reads it.
        """

    def modulate(
        self,
        batch: BatchHandle,
        gate: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        start: int = 0,
    ) -> None:
        """The columns of x from `start`, times the activation of the gate. `out` may be `x`.

        The gate is as wide as `out`, or has one value for a whole row.
        """

    def experts(
        self,
        batch: BatchHandle,
        x: Buffer,
        logits: Buffer,
        mlp: Mlp,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        scale: float,
        out: Buffer,
        add: bool = True,
        expert_scales: Vector | None = None,
        choice_bias: Vector | None = None,
        chosen: Buffer | None = None,
    ) -> None:
        """Add to `out`, or set it to, the chosen experts' MLPs times their shares and scales.

        Only those experts are computed. The router's `logits` may be overwritten. With
        `chosen`, which has each row's experts, the router gives only their shares.
        Nothing may use `out`, or other experts, until `finish_experts`. x is free at once.
        """

    def finish_experts(self, batch: BatchHandle) -> None:
        """Operations between `experts` and this may run beside the experts."""

    def scale(self, batch: BatchHandle, x: Buffer, factor: float) -> None:
        """x * factor, in place."""

    def cap(self, batch: BatchHandle, x: Buffer, cap: float) -> None:
        """cap * tanh(x / cap), in place."""
