"""The operations, each recorded as a function that launches its kernels."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor as Array

from stages.kernels.cuda import cublas, rows
from stages.kernels.cuda.attention import attend
from stages.kernels.cuda.batch import CudaBatch
from stages.kernels.cuda.buffer import Buffer
from stages.kernels.cuda.device import Device
from stages.kernels.cuda.experts import Stack, mix
from stages.kernels.cuda.graphs import Recording
from stages.kernels.cuda.matrix import CudaMatrix
from stages.kernels.cuda.products import Product
from stages.kernels.cuda.recurrence import CudaRuns, recur
from stages.kernels.cuda.rope import angles, rotate_and_store
from stages.kernels.cuda.storage import CudaStorage
from stages.kernels.interface import HEAD_ROWS
from stages.model.layers import Activation, Attention, Mlp, Recurrence
from stages.model.rope import Rope


class CudaKernels(CudaStorage):
    name = "cuda"
    head_rows = HEAD_ROWS["cuda"]

    def __init__(self, device: Device, is_exact: bool) -> None:
        super().__init__(device)
        self.is_exact = is_exact
        self._recorded: list[tuple[CudaBatch, Callable[[], None]]] = []

    def record(self, operations: Callable[[], None]) -> Recording:
        try:
            with self._device.selected():
                operations()
            batches, launches = zip(*self._recorded)
        finally:
            self._recorded = []
        return Recording(self._device, launches, list(dict.fromkeys(batches)))

    def embed(self, batch: CudaBatch, table: CudaMatrix, scale: float, out: Buffer) -> None:
        (segment,) = table.segments
        batch.index_limit = min(batch.index_limit, table.num_rows)
        y, weights = out.overwrite(), (segment.data, segment.constants, float(scale))
        self._add(batch, lambda: rows.look_up(batch.num_launched, batch.indices, *weights, y.array))

    def gather(self, batch: CudaBatch, x: Buffer, out: Buffer) -> None:
        batch.index_limit = min(batch.index_limit, x.max_rows)
        source, y = x.read_as(), out.overwrite()
        self._add(
            batch, lambda: rows.gather(batch.num_launched, batch.indices, source.array, y.array)
        )

    def norm(
        self, batch: CudaBatch, x: Buffer, weight: Array, eps: float, out: Buffer, add: bool = False
    ) -> None:
        source, y = x.read_as(), out.target(add)
        options = (add, range(x.width // len(weight)))
        self._add(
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
        device, is_exact, may_be_large = self._device, self.is_exact, x.contents.may_be_large
        dtype = matrix.operand_type(may_be_large)
        source, y = x.read_as(dtype), out.target(add)
        if dtype == torch.bfloat16 and not add:
            y.offered = dtype
        products = [
            Product(s, matrix.bias, s.operand_type(may_be_large), device.shared_bytes, add, scale)
            for s in matrix.segments
        ]
        weights = matrix.segments[0].data
        may_use_cublas = not is_exact and len(products) == 1 and dtype != torch.float32

        def launch() -> None:
            inputs, outputs, count = source.array, y.array, batch.num_launched
            can_store = outputs.dtype == dtype or outputs.is_cuda  # a CPU has no `out_dtype`
            if may_use_cublas and can_store and inputs.dtype == weights.dtype == dtype:
                cublas.multiply(inputs[:count], weights, matrix.bias, outputs[:count], add, scale)
            else:
                for product in products:
                    product.run(batch, inputs, outputs, is_exact)

        self._add(batch, launch)

    def norm_heads(
        self,
        batch: CudaBatch,
        qkv: Buffer,
        attention: Attention,
        q_weight: Array,
        k_weight: Array | None,
        eps: float,
        v_weight: Array | None = None,
    ) -> None:
        x, queries = qkv.read_as(), range(attention.num_heads)
        keys = range(queries.stop, queries.stop + attention.num_stored_heads)
        values = range(keys.stop, keys.stop + len(keys))

        def launch() -> None:
            for weight, heads in ((q_weight, queries), (k_weight, keys), (v_weight, values)):
                if weight is not None and heads:
                    rows.norm(batch.num_launched, x.array, weight, eps, x.array, False, heads)

        self._add(batch, launch)

    def angles(self, batch: CudaBatch, rope: Rope, out: Buffer) -> None:
        frequencies, y = self.vector(np.array(rope.variants)), out.overwrite()
        self._add(batch, lambda: angles(batch, frequencies, float(rope.scale), y.array))

    def rotate_and_store(
        self, batch: CudaBatch, qkv: Buffer, angles: Buffer, attention: Attention, kv: Array
    ) -> None:
        batch.block_limit = min(batch.block_limit, len(kv))
        x, turns = qkv.read_as(), angles.read_as()
        self._add(batch, lambda: rotate_and_store(batch, x.array, turns.array, attention, kv))

    def attend(
        self,
        batch: CudaBatch,
        qkv: Buffer,
        attention: Attention,
        kv: Array,
        out: Buffer,
        sinks: Array | None = None,
    ) -> None:
        batch.block_limit = min(batch.block_limit, len(kv))
        x, y, is_exact = qkv.read_as(), out.overwrite(), self.is_exact
        self._add(batch, lambda: attend(batch, x.array, attention, kv, sinks, y.array, is_exact))

    def recur(
        self,
        batch: CudaBatch,
        runs: CudaRuns,
        x: Buffer,
        recurrence: Recurrence,
        taps: Array,
        rates: Array,
        states: Array,
        out: Buffer,
    ) -> None:
        source, y, held = x.read_as(), out.overwrite(), (recurrence, taps, rates, states)
        self._add(batch, lambda: recur(batch, runs, source.array, *held, y.array))

    def gate(self, batch: CudaBatch, gate_up: Buffer, mlp: Mlp, out: Buffer) -> None:
        x = gate_up.read_as(gate_up.contents.offered)
        y = out.overwrite(_may_be_large(mlp.activation))
        self._add(batch, lambda: rows.gate(batch.num_launched, x.array, mlp, y.array))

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
        y = out.overwrite(source.may_be_large or _may_be_large(activation))
        self._add(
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
    ) -> None:
        is_large = _may_be_large(mlp.activation)
        stacks = Stack(self._device, gate_up, False), Stack(self._device, down, is_large)
        source, scores, y = x.read_as(stacks[0].operand_type), logits.read_as(), out.target(add)
        options = (mlp, stacks, scale, expert_scales, add)
        self._add(batch, lambda: mix(batch, source.array, scores.array, *options, y.array))

    def scale(self, batch: CudaBatch, x: Buffer, factor: float) -> None:
        y = x.read_as()
        self._add(batch, lambda: rows.scale(batch.num_launched, y.array, float(factor)))

    def cap(self, batch: CudaBatch, x: Buffer, cap: float) -> None:
        y = x.read_as()
        self._add(batch, lambda: rows.cap(batch.num_launched, y.array, float(cap)))

    def _add(self, batch: CudaBatch, launch: Callable[[], None]) -> None:
        self._recorded.append((batch, launch))


def _may_be_large(activation: Activation) -> bool:
    """Gemma, the one family with this activation, gates to values that overflow float16."""
    return activation == "gelu_tanh"
