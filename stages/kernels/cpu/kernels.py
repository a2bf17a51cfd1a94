"""The operations, each recorded as calls into the C library."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple

import numpy as np
from numpy import ndarray as Array

from stages.kernels.cpu.batch import CpuBatch, CpuRuns
from stages.kernels.cpu.library import Pool, Program, Struct, chosen_instructions
from stages.kernels.cpu.matrix import PackedMatrix
from stages.kernels.cpu.memory import Arena, zeros
from stages.kernels.cpu.pages import PlainPages
from stages.kernels.cpu.sampler import CpuSampler
from stages.kernels.interface import HEAD_ROWS, MatrixSource
from stages.kernels.timer import Timer
from stages.model.mlp import Clamp, Experts, Mlp
from stages.model.part import Activation, Shape
from stages.model.rope import Rope
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType

_ACTIVATIONS = ("silu", "gelu_tanh", "sigmoid", "relu2")  # as csrc/rows.h numbers them
_PIECE, _PIECE_FLOATS = 32, 16  # the inputs in an `InputPiece` of csrc/inputs.h, and its size


class _Routing(Struct):
    """`Routing` in csrc/experts.h."""

    def __init__(self, experts: Experts, max_tokens: int) -> None:
        self.max_rows = max_tokens * experts.num_chosen
        chosen, weights, rows, self.tokens, self.owners = zeros((5, self.max_rows), np.int32)
        runs = zeros((self.max_rows, 3), np.int32)
        sizes = (experts.count, experts.num_chosen)
        super().__init__(0, 0, *sizes, chosen, weights, rows, self.tokens, self.owners, runs)


class CpuKernels:
    name = "cpu"
    is_exact = is_synchronous = True
    head_rows = HEAD_ROWS["cpu"]

    def __init__(self, threads: int, instructions: str | None = None) -> None:
        self._pool = Pool(threads, instructions or chosen_instructions())
        self.arena = Arena()
        self._spares: dict[tuple[object, ...], Array] = {}
        self._recorded: list[Callable[[], None]] = []
        self._program: Program | None = None  # the last of those, if it can take more

    @property
    def expert_storage(self) -> "CpuKernels":
        return self

    def begin_unit(self, name: str) -> None:
        self.arena.begin_unit(name)

    def matrix(self, parts: Sequence[Tensor], bias: Array | None) -> PackedMatrix:
        return PackedMatrix(parts, None if bias is None else self.vector(bias), self.arena)

    def grouped_matrix(self, groups: Sequence[Tensor]) -> PackedMatrix:
        return self.matrix(groups, None)

    def matrices(self, sources: Sequence[MatrixSource]) -> Iterator[PackedMatrix]:
        return (self.matrix(*source) for source in sources)

    def vector(self, values: Array) -> Array:
        return np.ascontiguousarray(values, np.float32)

    def buffer(self, max_rows: int, width: int) -> Array:
        return zeros((max_rows, width), np.float32)

    def pages(self, shape: Shape, dtype: WeightType, count: int) -> PlainPages:
        return PlainPages(shape, dtype, count)

    def batch(self, max_rows: int) -> CpuBatch:
        return CpuBatch(max_rows)

    def runs(self, batch: CpuBatch) -> CpuRuns:
        return CpuRuns(batch.max_rows)

    def write(self, buffer: Array, rows: Array) -> None:
        buffer[: len(rows)] = rows

    def read(self, buffer: Array, num_rows: int) -> Array:
        return buffer[:num_rows].copy()

    def sampler(self, logits: Array) -> CpuSampler:
        return CpuSampler(self._pool, logits)

    def warm_up_rows(self, max_rows: int) -> Sequence[int]:
        return ()

    def timer(self) -> Timer:
        return Timer()

    def pause_for(self, check: Callable[[], None] | None) -> None:
        self._pool.on_pause = check

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        try:
            operations()
            recorded = self._recorded
        finally:
            self._recorded, self._program = [], None

        def replay() -> None:
            for call in recorded:
                call()

        return recorded[0] if len(recorded) == 1 else replay

    def add(self, name: str, *fields: object) -> None:
        """Record an operation of csrc/operations.h. The fields are those of its struct."""
        if self._program is None:
            self._program = Program(self._pool)
            self._recorded.append(self._program.replay)
        self._program.add(name, *fields)

    def add_python(self, operation: Callable[[], None]) -> None:
        """Record an operation that has no C. It costs the replay one more call into the library."""
        self._recorded.append(operation)
        self._program = None

    def spare(self, purpose: str, max_rows: int, width: int) -> Array:
        """A buffer for use within one operation, and so shared by all."""
        key = (purpose, max_rows, width)
        if key not in self._spares:
            self._spares[key] = self.buffer(max_rows, width)
        return self._spares[key]

    def spares(self, max_rows: int, **widths: int) -> list[Array]:
        """A `spare` for each purpose, in order."""
        return [self.spare(purpose, max_rows, width) for purpose, width in widths.items()]

    def embed(self, batch: CpuBatch, table: PackedMatrix, scale: float, out: Array) -> None:
        batch.limit_indices(table.num_rows)
        self.add("embed", batch, table, float(scale), out)

    def gather(self, batch: CpuBatch, x: Array, out: Array) -> None:
        batch.limit_indices(len(x))
        self.add("gather", batch, x, x.shape[1], out)

    def norm(
        self,
        batch: CpuBatch,
        x: Array,
        weight: Array,
        eps: float,
        out: Array,
        add: bool = False,
        size: int | None = None,
        columns: range | None = None,
    ) -> None:
        columns = columns or range(x.shape[1])
        sizes = (x.shape[1], columns.start, columns.stop, size or len(weight), len(weight))
        self.add("norm", batch, x, weight, *sizes, float(eps), add, out)

    def linear(
        self,
        batch: CpuBatch,
        x: Array,
        matrix: PackedMatrix,
        out: Array,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        assert (x.shape[1], out.shape[1]) == (matrix.width, matrix.num_rows)
        self._multiply(batch, x, [matrix], out, add=add, scale=scale)

    def grouped_linear(self, batch: CpuBatch, x: Array, matrix: PackedMatrix, out: Array) -> None:
        step = x.shape[1] // matrix.num_parts
        assert matrix.width <= step and out.shape[1] == matrix.num_rows
        self._multiply(batch, x, [matrix], out, part_step=step)

    def angles(self, batch: CpuBatch, rope: Rope, out: Array) -> None:
        variants = np.array(rope.variants, np.float32)
        sizes = (rope.width // 2, len(variants), rope.lag)
        self.add("angles", batch, variants, *sizes, float(rope.scale), out)

    def gate(self, batch: Struct, gate_up: Array, mlp: Mlp, out: Array) -> None:
        clamp = map(float, astuple(mlp.clamp or Clamp(0, 0)))
        kind = (mlp.size, mlp.is_gated, _ACTIVATIONS.index(mlp.activation))
        self.add("gate", batch, gate_up, *kind, *clamp, out)

    def modulate(
        self,
        batch: CpuBatch,
        gate: Array,
        activation: Activation,
        x: Array,
        out: Array,
        start: int = 0,
    ) -> None:
        assert gate.shape[1] in (1, out.shape[1]) and start + out.shape[1] <= x.shape[1]
        gating = (gate, gate.shape[1], _ACTIVATIONS.index(activation))
        self.add("modulate", batch, *gating, x, x.shape[1], start, out.shape[1], out)

    def experts(
        self,
        batch: CpuBatch,
        x: Array,
        logits: Array,
        mlp: Mlp,
        gate_up: Sequence[PackedMatrix],
        down: Sequence[PackedMatrix],
        scale: float,
        out: Array,
        add: bool = True,
        expert_scales: Array | None = None,
        choice_bias: Array | None = None,
        chosen: Array | None = None,
    ) -> None:
        assert mlp.experts is not None
        routing = _Routing(mlp.experts, len(x))
        both = self.spare("gate_up", routing.max_rows, mlp.inner_width)
        gated = self.spare("gated", routing.max_rows, mlp.size)
        outputs = self.spare("outputs", routing.max_rows, out.shape[1])
        weighing = (mlp.experts.renormalises, float(scale), expert_scales)
        choosing = (mlp.experts.uses_softplus, choice_bias, chosen)
        groups = (mlp.experts.num_groups, mlp.experts.num_open_groups)
        self.add("route", batch, logits, routing, *weighing, *choosing, *groups)
        self.add("sort", batch, routing)
        self._multiply(batch, x, gate_up, both, routing)
        self.gate(routing, both, mlp, gated)
        self._multiply(routing, gated, down, outputs, routing)
        self.add("mix", batch, routing, outputs, out.shape[1], add, out)

    def finish_experts(self, batch: CpuBatch) -> None:
        """They have run in their turn."""

    def scale(self, batch: CpuBatch, x: Array, factor: float) -> None:
        self.add("scale", batch, x, x.shape[1], float(factor))

    def cap(self, batch: CpuBatch, x: Array, cap: float) -> None:
        self.add("cap", batch, x, x.shape[1], float(cap))

    def _multiply(
        self,
        x_rows: Struct,
        x: Array,
        matrices: Sequence[PackedMatrix],
        out: Array,
        routing: _Routing | None = None,
        add: bool = False,
        scale: float = 1.0,
        part_step: int = 0,
    ) -> None:
        """With a routing, the product has a row for each choice. Those of x may be tokens."""
        rows, each, first = routing or x_rows, Struct(*matrices), matrices[0]
        sources = routing.tokens if routing and x_rows is not routing else None
        inputs = (sources, x, x.shape[1], part_step)  # `Inputs` in csrc/inputs.h
        is_quantised, pieces = any(matrix.is_quantised for matrix in matrices), None
        is_by_part = any(m.is_reordered for m in matrices) or bool(part_step and is_quantised)
        width = (first.width // _PIECE + 1) * _PIECE_FLOATS
        if is_by_part:
            pieces = self.spare("pieces", len(out), first.num_parts * width)
            self.add("quantize_by_part", rows, each, routing and routing.owners, *inputs, pieces)
        elif is_quantised:
            pieces = self.spare("pieces", len(x), width)
            self.add("quantize", x_rows, x, x.shape[1], pieces)
        self.add("linear", rows, each, routing, *inputs, pieces, is_by_part, float(scale), add, out)
