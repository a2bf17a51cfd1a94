"""The operations, each recorded as a function that launches its kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor as Array

from stages.kernels.cuda import rows
from stages.kernels.cuda.activations import may_be_large
from stages.kernels.cuda.batch import LADDER, CudaBatch
from stages.kernels.cuda.buffer import Buffer
from stages.kernels.cuda.device import Device
from stages.kernels.cuda.graphs import Recording
from stages.kernels.cuda.matmul.experts import Stack, mix
from stages.kernels.cuda.matmul.linear import Linear
from stages.kernels.cuda.matmul.matrix import CudaMatrix, GroupedMatrix
from stages.kernels.cuda.matmul.products import Product
from stages.kernels.cuda.matmul.reordering import reordered
from stages.kernels.cuda.matmul.routing import Router
from stages.kernels.cuda.rope import angles
from stages.kernels.cuda.storage import CudaStorage
from stages.kernels.interface import HEAD_ROWS
from stages.model.mlp import Mlp
from stages.model.part import Activation
from stages.model.rope import Rope


class CudaKernels(CudaStorage):
    name = "cuda"
    is_synchronous = False
    head_rows = HEAD_ROWS["cuda"]

    def __init__(self, device: Device, is_exact: bool) -> None:
        super().__init__(device)
        self.is_exact = is_exact
        self._recorded: list[tuple[CudaBatch, Callable[[], None]]] = []

    def warm_up_rows(self, max_rows: int) -> Sequence[int]:
        """Past the ladder only tiles differ, and each serves at least a doubling of the rows."""
        if not self.device.has_graphs:
            return ()
        doubled = [(LADDER[-1] + 1) << i for i in range((max_rows // LADDER[-1]).bit_length())]
        return [count for count in (*LADDER, *doubled) if count < max_rows] + [max_rows]

    def pause_for(self, check: Callable[[], None] | None) -> None:
        """A graph runs to its end."""

    def record(self, operations: Callable[[], None]) -> Recording:
        try:
            with self.device.selected():
                operations()
            batches, launches = zip(*self._recorded)
        finally:
            self._recorded = []
        return Recording(self.device, launches, list(dict.fromkeys(batches)))

    def add(self, batch: CudaBatch, launch: Callable[[], None]) -> None:
        """Record a function that launches kernels on the batch's rows. A graph may capture it."""
        self._recorded.append((batch, launch))

    def embed(self, batch: CudaBatch, table: CudaMatrix, scale: float, out: Buffer) -> None:
        (segment,) = table.segments
        batch.index_limit = min(batch.index_limit, table.num_rows)
        y, weights = out.overwrite(), (segment, float(scale))
        self.add(batch, lambda: rows.look_up(batch.num_launched, batch.indices, *weights, y.array))

    def gather(self, batch: CudaBatch, x: Buffer, out: Buffer) -> None:
        batch.index_limit = min(batch.index_limit, x.max_rows)
        source, y = x.read_as(), out.overwrite()
        self.add(
            batch, lambda: rows.gather(batch.num_launched, batch.indices, source.array, y.array)
        )

    def norm(
        self,
        batch: CudaBatch,
        x: Buffer,
        weight: Array,
        eps: float,
        out: Buffer,
        add: bool = False,
        size: int | None = None,
        columns: range | None = None,
    ) -> None:
        source = x.read_as()
        y = source if columns else out.target(add)  # new contents might lie in another array
        options = (add, columns or range(x.width), size or len(weight))
        self.add(
            batch,
            lambda: rows.norm(batch.num_launched, source.array, weight, eps, y.array, *options),
        )

    def linear(
        self,
        batch: CudaBatch,
        x: Buffer,
        matrix: CudaMatrix,
        out: Buffer,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        dtype = matrix.operand_type(x.contents.may_be_large)
        source, y = x.read_as(dtype), out.target(add)
        if dtype == torch.bfloat16 and not add:
            y.offered = dtype
        options = (add, scale, self.device.shared_bytes, self.is_exact)
        self.add(batch, Linear(batch, source, matrix, y, *options))

    def grouped_linear(
        self, batch: CudaBatch, x: Buffer, matrix: GroupedMatrix, out: Buffer
    ) -> None:
        dtype = matrix.segment.operand_type(x.contents.may_be_large)
        source, y, order = x.read_as(dtype), out.overwrite(), matrix.input_order(x.width)
        product = Product(matrix.segment, None, dtype, self.device.shared_bytes)

        def launch() -> None:
            inputs = source.array if order is None else reordered(batch, source.array, order)
            product.run_side_by_side(batch.num_launched, inputs, y.array, matrix.num_groups)

        self.add(batch, launch)

    def angles(self, batch: CudaBatch, rope: Rope, out: Buffer) -> None:
        frequencies, y = self.vector(np.array(rope.variants)), out.overwrite()
        self.add(batch, lambda: angles(batch, frequencies, float(rope.scale), rope.lag, y.array))

    def gate(self, batch: CudaBatch, gate_up: Buffer, mlp: Mlp, out: Buffer) -> None:
        x = gate_up.read_as(gate_up.contents.offered)
        y = out.overwrite(may_be_large(mlp.activation))
        last = self._recorded[-1][1] if self._recorded else None
        if isinstance(last, Linear) and last.out is x and last.can_gate:
            last.gate(mlp, y)
        else:
            self.add(batch, lambda: rows.gate(batch.num_launched, x.array, mlp, y.array))

    def modulate(
        self,
        batch: CudaBatch,
        gate: Buffer,
        activation: Activation,
        x: Buffer,
        out: Buffer,
        start: int = 0,
    ) -> None:
        gates, source = gate.read_as(gate.contents.offered), x.read_as()
        y = out.overwrite(source.may_be_large or may_be_large(activation))
        self.add(
            batch,
            lambda: rows.modulate(
                batch.num_launched, gates.array, activation, source.array, start, y.array
            ),
        )

    def experts(
        self,
        batch: CudaBatch,
        x: Buffer,
        logits: Buffer,
        mlp: Mlp,
        gate_up: Sequence[CudaMatrix],
        down: Sequence[CudaMatrix],
        scale: float,
        out: Buffer,
        add: bool = True,
        expert_scales: Array | None = None,
        choice_bias: Array | None = None,
        chosen: Buffer | None = None,
    ) -> None:
        assert mlp.experts is not None
        is_large = may_be_large(mlp.activation)
        stacks = Stack(self.device, gate_up, False, mlp), Stack(self.device, down, is_large)
        source, scores = x.read_as(stacks[0].operand_type), logits.read_as()
        given = chosen.read_as() if chosen else None
        router = Router(mlp.experts, choice_bias, expert_scales, given)
        y, options = out.target(add, is_large), (mlp, stacks, scale, router, add)
        self.add(batch, lambda: mix(batch, source.array, scores.array, *options, y.array))

    def finish_experts(self, batch: CudaBatch) -> None:
        """They have run in their turn."""

    def scale(self, batch: CudaBatch, x: Buffer, factor: float) -> None:
        y = x.read_as()
        self.add(batch, lambda: rows.scale(batch.num_launched, y.array, float(factor)))

    def cap(self, batch: CudaBatch, x: Buffer, cap: float) -> None:
        y = x.read_as()
        self.add(batch, lambda: rows.cap(batch.num_launched, y.array, float(cap)))
