"""The operations in plain torch. All arithmetic is float32."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor as Array

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import WeightType
from stages.kernels.interface import HEAD_ROWS
from stages.kernels.reference.decoding import FLOAT_TYPES
from stages.kernels.reference.matrix import RawMatrix
from stages.kernels.reference.pages import from_pages, to_pages
from stages.kernels.reference.sampler import sample_row
from stages.model.rope import Rope
from stages.model.spec import Attention, Mlp
from stages.step import BLOCK_SIZE, Pick, Sample, Span


@dataclass(frozen=True)
class TorchKV:
    keys: Array  # [slots, KV heads, head size]
    values: Array

    def by_block(self) -> list[Array]:
        """Views of the keys and the values, as [blocks, KV heads, 16, head size]."""
        return [x.unflatten(0, (-1, BLOCK_SIZE)).transpose(1, 2) for x in (self.keys, self.values)]


class TorchBatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.num_rows = 0

    def select(self, rows: Sequence[int]) -> None:
        self.num_rows = len(rows)
        self.indices = torch.tensor(rows, device=self._device)

    def load(self, spans: Sequence[Span]) -> None:
        self.select([token_id for span in spans for token_id in span.token_ids])
        self.sequences = []  # each span's rows, and the slots of all its positions
        positions, new_slots, row = [], [], 0
        for span in spans:
            every = torch.arange(span.start + len(span.token_ids), device=self._device)
            blocks = torch.tensor(span.blocks, device=self._device)
            slots = blocks[every // BLOCK_SIZE] * BLOCK_SIZE + every % BLOCK_SIZE
            self.sequences.append((slice(row, row + len(span.token_ids)), slots))
            positions.append(every[span.start :])
            new_slots.append(slots[span.start :])
            row += len(span.token_ids)
        self.positions, self.new_slots = torch.cat(positions), torch.cat(new_slots)
        variants = [span.rope_variant for span in spans for _ in span.token_ids]
        self.rope_variants = torch.tensor(variants, device=self._device)


class ReferenceKernels:
    name = "reference"
    is_exact = False
    head_rows = HEAD_ROWS["cpu"]

    def __init__(self, device: str, threads: int) -> None:
        self._device = torch.device(device)
        self._threads = threads

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> RawMatrix:
        return RawMatrix(parts, bias, self._device)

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

    def batch(self, max_rows: int) -> TorchBatch:
        return TorchBatch(self._device)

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
        y = _rms_norm(x[: batch.num_rows], weight, eps)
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
        k_weight: Array,
        eps: float,
    ) -> None:
        heads = qkv[: batch.num_rows].unflatten(1, (-1, attention.head_size))
        queries, keys, _ = heads.split([attention.num_heads, *[attention.num_kv_heads] * 2], dim=1)
        queries[:], keys[:] = _rms_norm(queries, q_weight, eps), _rms_norm(keys, k_weight, eps)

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
        keys, values = heads[:, attention.num_heads :].to(kv.keys.dtype).chunk(2, dim=1)
        kv.keys[batch.new_slots], kv.values[batch.new_slots] = keys, values

    def attend(
        self, batch: TorchBatch, qkv: Array, attention: Attention, kv: TorchKV, out: Array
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
            weights = (
                _soft_cap(scores, attention.cap).masked_fill(is_hidden, -torch.inf).softmax(-1)
            )
            out[rows] = torch.einsum("hgts,shd->thgd", weights, values).flatten(1)

    def gate(self, batch: TorchBatch, gate_up: Array, mlp: Mlp, out: Array) -> None:
        out[: batch.num_rows] = _gate(gate_up[: batch.num_rows], mlp)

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
    ) -> None:
        assert mlp.experts is not None
        shares, chosen = logits[: batch.num_rows].softmax(-1).topk(mlp.experts.num_chosen)
        if mlp.experts.renormalises:
            shares = shares / shares.sum(-1, keepdim=True)
        for expert in chosen.unique().tolist():
            rows, choice = (chosen == expert).nonzero(as_tuple=True)
            y = down[expert].apply(_gate(gate_up[expert].apply(x[rows]), mlp))
            out[rows] += y * shares[rows, choice, None] * scale

    def cap(self, batch: TorchBatch, x: Array, cap: float) -> None:
        x[: batch.num_rows] = _soft_cap(x[: batch.num_rows], cap)


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    mean = x.square().mean(-1, keepdim=True)
    mean = mean.masked_fill(mean.isinf(), torch.nan)  # an overflow must not become 0
    return x * (mean + eps).rsqrt() * weight


def _soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * (x / cap).tanh()


def _gate(gate_up: Array, mlp: Mlp) -> Array:
    gate, up = gate_up.chunk(2, dim=1)
    if mlp.activation == "silu":
        return torch.nn.functional.silu(gate) * up
    return torch.nn.functional.gelu(gate, approximate="tanh") * up
