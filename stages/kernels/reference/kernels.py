"""The operations in plain torch. All arithmetic is float32."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor as Array

from stages.kernels.interface import HEAD_ROWS, MatrixSource
from stages.kernels.reference.arithmetic import ACTIVATIONS, gated, rms_norm, soft_cap
from stages.kernels.reference.batch import TorchBatch, TorchKV
from stages.kernels.reference.decoding import FLOAT_TYPES
from stages.kernels.reference.matrix import RawMatrix
from stages.kernels.reference.pages import from_pages, to_pages
from stages.kernels.reference.recurrence import TorchRuns, recur
from stages.kernels.reference.sampler import sample_row
from stages.model.layers import Activation, Attention, Mlp, Recurrence
from stages.model.rope import Rope
from stages.step import BLOCK_SIZE, Pick, Sample
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType


class ReferenceKernels:
    name = "reference"
    is_exact = False
    head_rows = HEAD_ROWS["cpu"]

    def __init__(self, device: str, threads: int) -> None:
        self._device = torch.device(device)
        self._threads = threads

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> RawMatrix:
        return RawMatrix(parts, bias, self._device)

    def matrices(self, sources: Sequence[MatrixSource]) -> Iterator[RawMatrix]:
        return (self.matrix(*source) for source in sources)

    def vector(self, values: np.ndarray) -> Array:
        return torch.tensor(values, device=self._device)

    def buffer(self, max_rows: int, width: int) -> Array:
        return torch.empty(max_rows, width, dtype=torch.float32, device=self._device)

    def kv_cache(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> TorchKV:
        shape = (2, num_blocks * BLOCK_SIZE, attention.num_kv_heads, attention.head_size)
        return TorchKV(*torch.empty(shape, dtype=FLOAT_TYPES[kv_type.name], device=self._device))

    def read_kv(self, kv: TorchKV, blocks: Sequence[int]) -> np.ndarray:
        return to_pages(*(half[list(blocks)] for half in kv.by_block()))

    def write_kv(self, kv: TorchKV, blocks: Sequence[int], pages: np.ndarray) -> None:
        for half, new in zip(kv.by_block(), from_pages(pages, kv.keys)):
            half[list(blocks)] = new

    def states(self, recurrence: Recurrence, num_slots: int) -> Array:
        return self.buffer(num_slots, recurrence.state_size)

    def copy_state(self, states: Array, source: int | None, target: int) -> None:
        states[target] = 0 if source is None else states[source]

    def batch(self, max_rows: int) -> TorchBatch:
        return TorchBatch(self._device)

    def runs(self, batch: TorchBatch) -> TorchRuns:
        return TorchRuns()

    def write(self, buffer: Array, rows: np.ndarray) -> None:
        buffer[: len(rows)] = torch.tensor(rows)

    def read(self, buffer: Array, num_rows: int) -> np.ndarray:
        return buffer[:num_rows].to("cpu", copy=True).numpy()

    def sampler(self, logits: Array) -> Callable[[Sequence[Pick]], list[Sample]]:
        return lambda picks: [sample_row(row, pick) for row, pick in zip(logits, picks)]

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        def replay() -> None:
            torch.set_num_threads(self._threads)  # it holds only for the thread that sets it
            operations()

        return replay

    def embed(self, batch: TorchBatch, table: RawMatrix, scale: float, out: Array) -> None:
        out[: batch.num_rows] = table.lookup(batch.indices) * scale

    def gather(self, batch: TorchBatch, x: Array, out: Array) -> None:
        out[: batch.num_rows] = x[batch.indices]

    def norm(
        self, batch: TorchBatch, x: Array, weight: Array, eps: float, out: Array, add: bool = False
    ) -> None:
        y = rms_norm(x[: batch.num_rows].unflatten(1, (-1, len(weight))), weight, eps).flatten(1)
        out[: batch.num_rows] = out[: batch.num_rows] + y if add else y

    def linear(
        self,
        batch: TorchBatch,
        x: Array,
        matrix: RawMatrix,
        out: Array,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        y = matrix.apply(x[: batch.num_rows]) * scale
        out[: batch.num_rows] = out[: batch.num_rows] + y if add else y

    def norm_heads(
        self,
        batch: TorchBatch,
        qkv: Array,
        attention: Attention,
        q_weight: Array,
        k_weight: Array | None,
        eps: float,
        v_weight: Array | None = None,
    ) -> None:
        heads = qkv[: batch.num_rows].unflatten(1, (-1, attention.head_size))
        counts = [attention.num_heads, *[attention.num_stored_heads] * 2]
        for some, weight in zip(heads.split(counts, dim=1), (q_weight, k_weight, v_weight)):
            if weight is not None:
                some[:] = rms_norm(some, weight, eps)

    def angles(self, batch: TorchBatch, rope: Rope, out: Array) -> None:
        variants = torch.tensor(rope.variants, dtype=torch.float32, device=self._device)
        angles = (
            batch.positions[:, None] * variants[batch.rope_variants.clamp(max=len(variants) - 1)]
        )
        out[: batch.num_rows] = torch.cat([angles.cos(), angles.sin()], dim=1) * rope.scale

    def rotate_and_store(
        self, batch: TorchBatch, qkv: Array, angles: Array, attention: Attention, kv: TorchKV
    ) -> None:
        heads = qkv[: batch.num_rows].unflatten(1, (-1, attention.head_size))
        turned = heads[:, : attention.num_heads + attention.num_kv_heads, : attention.rope.width]
        cos, sin = angles[: batch.num_rows, None].chunk(2, dim=-1)
        first, second = turned.chunk(2, dim=-1)
        turned[:] = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        if attention.num_stored_heads:
            keys, values = heads[:, attention.num_heads :].to(kv.keys.dtype).chunk(2, dim=1)
            kv.keys[batch.new_slots], kv.values[batch.new_slots] = keys, values

    def attend(
        self,
        batch: TorchBatch,
        qkv: Array,
        attention: Attention,
        kv: TorchKV,
        out: Array,
        sinks: Array | None = None,
    ) -> None:
        grouped = (attention.num_kv_heads, -1, attention.head_size)
        for rows, slots in batch.sequences:
            queries = qkv[rows, : attention.q_width].unflatten(1, grouped)
            seen = torch.arange(len(slots), device=self._device)
            if attention.window:  # the blocks before the window may hold anything
                seen = seen[-(len(queries) + attention.window - 1) :]
            slots = slots[seen]
            keys, values = kv.keys[slots].float(), kv.values[slots].float()
            scores = torch.einsum("thgd,shd->hgts", queries, keys) * attention.scale
            age = batch.positions[rows, None] - seen
            is_hidden = (age < 0) | (age >= (attention.window or len(slots)))
            scores = soft_cap(scores, attention.cap).masked_fill(is_hidden, -torch.inf)
            if sinks is not None:
                column = sinks.view(*grouped[:2], 1, 1).expand(-1, -1, len(queries), 1)
                scores = torch.cat([scores, column], dim=-1)
            weights = scores.softmax(-1)[..., : len(seen)]
            out[rows] = torch.einsum("hgts,shd->thgd", weights, values).flatten(1)

    def recur(
        self,
        batch: TorchBatch,
        runs: TorchRuns,
        x: Array,
        recurrence: Recurrence,
        taps: Array,
        rates: Array,
        states: Array,
        out: Array,
    ) -> None:
        for first, count, slot in runs.each:
            rows = slice(first, first + count)
            out[rows] = recur(x[rows], recurrence, taps, rates, states[slot])

    def gate(self, batch: TorchBatch, gate_up: Array, mlp: Mlp, out: Array) -> None:
        out[: batch.num_rows] = gated(gate_up[: batch.num_rows], mlp)

    def modulate(
        self,
        batch: TorchBatch,
        gate: Array,
        activation: Activation,
        x: Array,
        out: Array,
        start: int = 0,
    ) -> None:
        columns = x[: batch.num_rows, start : start + out.shape[1]]
        out[: batch.num_rows] = columns * ACTIVATIONS[activation](gate[: batch.num_rows])

    def experts(
        self,
        batch: TorchBatch,
        x: Array,
        logits: Array,
        mlp: Mlp,
        gate_up: Sequence[RawMatrix],
        down: Sequence[RawMatrix],
        scale: float,
        out: Array,
        add: bool = True,
        expert_scales: Array | None = None,
    ) -> None:
        assert mlp.experts is not None
        shares, chosen = logits[: batch.num_rows].softmax(-1).topk(mlp.experts.num_chosen)
        if mlp.experts.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        if expert_scales is not None:
            shares = shares * expert_scales[chosen]
        if not add:
            out[: batch.num_rows] = 0
        for expert in chosen.unique().tolist():
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            y = down[expert].apply(gated(gate_up[expert].apply(x[rows]), mlp))
            out[rows] += y * shares[rows, choice, None] * scale

    def scale(self, batch: TorchBatch, x: Array, factor: float) -> None:
        x[: batch.num_rows] *= factor

    def cap(self, batch: TorchBatch, x: Array, cap: float) -> None:
        x[: batch.num_rows] = soft_cap(x[: batch.num_rows], cap)
