"""Attention with RoPE and grouped queries: over all earlier tokens, or over a window of them."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from stages.coded_page import CodedPage, count_groups
from stages.kernels.interface import Buffer, Kernels, Pages
from stages.model.mixers import projections
from stages.model.mixers.attention.interface import Operations
from stages.model.mixers.keys.indexer import Indexer
from stages.model.mixers.mixer import Mixer
from stages.model.part import Cost, LayerWeights, Shape
from stages.model.rope import Rope
from stages.state import StateSpec
from stages.step import BLOCK_SIZE, Addressing
from stages.tensors.tensor import Tensor
from stages.tensors.views import cut_rows
from stages.tensors.weight_types import WeightType

if TYPE_CHECKING:
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * log(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention(Mixer):
    """What the two mixers below share."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # multiplies query . key
    window: int | None = field(default=None, init=False)
    cap: float | None = None  # scores become cap * tanh(score / cap)
    has_sinks: bool = False  # each head has one more score, which has no value
    is_gated: bool = False  # in "q", each head is followed by the rows of a gate on its output
    norms_values: bool = False  # with no weight
    values_are_keys: bool = False  # "v" is the same tensor as "k"
    kv_source: int | None = None  # the earlier layer whose KV it reads, having none of its own
    own_value_size: int | None = None  # if it is not the head size
    value_scale: float = 1.0
    norms_across_heads: bool = False  # all of a token's queries have one norm, and all its keys
    query_growth: QueryGrowth | None = None
    indexer: Indexer | None = None  # with several lists, each KV head has its own

    package = "stages.model.mixers.attention"
    key_tensor = "k"
    addressing: ClassVar[Addressing]

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size

    @property
    def value_size(self) -> int:
        return self.own_value_size or self.head_size

    @property
    def v_width(self) -> int:
        return self.num_kv_heads * self.value_size

    @property
    def output_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def columns(self) -> dict[str, range]:
        """Where a row has its queries, keys and values."""
        values = self.q_width + self.num_stored_heads * self.head_size
        ends = (0, self.q_width, values, self.input_width)
        return dict(zip("qkv", map(range, ends, ends[1:])))

    @property
    def page_shape(self) -> Shape:
        """For each KV head, keys as [head size, 16], and then values as [16, value size]."""
        if self.value_size == self.head_size:
            return (self.num_kv_heads, 2, BLOCK_SIZE * self.head_size)
        return (self.num_kv_heads, BLOCK_SIZE * (self.head_size + self.value_size))

    @property
    def coded_page(self) -> CodedPage:
        """For each KV head, the scales of its keys and then of its values, as [groups, 16]."""
        num_groups = count_groups(self.head_size) + count_groups(self.value_size)
        return CodedPage(self.page_shape, (self.num_kv_heads, num_groups, BLOCK_SIZE))

    @property
    def num_stored_heads(self) -> int:
        """The keys, and the values, that it computes for each token."""
        return self.num_kv_heads if self.kv_source is None else 0

    @property
    def input_width(self) -> int:
        """Of a row of queries, keys and values."""
        return self.q_width + self.num_stored_heads * (self.head_size + self.value_size)

    @property
    def states(self) -> tuple[StateSpec, ...]:
        if self.kv_source is not None:
            return ()
        kv = StateSpec("kv", self.addressing, self.page_shape, self.window, coded=self.coded_page)
        return (kv, *(self.indexer.states if self.indexer else ()))

    @property
    def source(self) -> int | None:
        return self.kv_source

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return self.indexer.ropes(self.rope) if self.indexer else (self.rope,)

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"q": (self.q_width * (1 + self.is_gated), model.hidden_size)}
        if self.kv_source is None:
            shapes["k"] = (self.kv_width, model.hidden_size)
            shapes["v"] = (self.v_width, model.hidden_size)
        for name in "qk" if model.has_head_norms else "":
            if width := len(self.columns[name]):
                shapes[f"{name}_norm"] = (width if self.norms_across_heads else self.head_size,)
        if self.has_sinks:
            shapes["sinks"] = (self.num_heads,)
        if self.indexer:
            shapes |= self.indexer.shapes(model.hidden_size, model.hidden_size)
        return projections.shapes(model, shapes, self.output_width)

    def cost(self, model: "ModelSpec") -> Cost:
        return projections.cost(model, self.input_width, self.output_width, self.is_gated)

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        if name.startswith("index_") and self.indexer:
            return self.indexer.unfuse(name, tensor)
        parts = [(name, tensor)]
        if name == "qkv":
            q_rows = self.q_width * (1 + self.is_gated)
            parts = cut_rows(tensor, {"q": q_rows, "k": self.kv_width, "v": self.v_width})
        if self.kv_source is not None:  # published files keep these, though nothing trained them
            return [part for part in parts if part[0] not in ("k", "v", "k_norm")]
        if self.values_are_keys and name in ("k", "v"):
            return [("k", tensor), ("v", tensor)] if name == "k" else [("unread v", tensor)]
        return parts

    def load(self, reader: "Reader") -> LayerWeights:
        size, others = self.head_size, ("k", "v") if self.kv_source is None else ()
        if self.is_gated:
            runs = [("q", range(at, at + size)) for at in range(0, 2 * self.q_width, size)]
            whole = [(name, range(self.kv_width)) for name in others]
            qkv, gate = reader.stack(runs[::2] + whole), reader.stack(runs[1::2])
            weights = {"qkv": qkv, "output_gate": gate}
        else:
            weights = {"qkv": reader.matrix("q", *others)}
        if self.norms_values:
            weights["v_norm"] = reader.kernels.vector(np.ones(self.value_size, np.float32))
        return weights

    def allocate(self, kernels: Kernels, state: StateSpec, dtype: WeightType, count: int) -> Pages:
        if state.name != "kv":
            return super().allocate(kernels, state, dtype, count)
        operations: Operations = self.operations(kernels)
        return operations.allocate(self, dtype, count)

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        operations: Operations = self.operations(work.kernels)
        kv = work.shard.pages_of(layer if self.kv_source is None else self.kv_source)["kv"]
        rows, attended = work.shard.batch(self.addressing), work.buffer("mixed", self.output_width)
        qkv = self._store(work, weights, kv)
        chosen = self.indexer and self.indexer.record(work, weights, layer, work.normed, self.rope)
        operations.attend(rows, qkv, self, kv, attended, weights.get("sinks"), chosen)
        if self.value_scale != 1:
            work.kernels.scale(work.batch, attended, self.value_scale)
        projections.project_out(work, weights, attended, self.output_width, "sigmoid")

    def record_states(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        self._store(work, weights, work.shard.pages_of(layer)["kv"])
        if self.indexer:
            self.indexer.record_keys(work, weights, layer, self.rope)

    def _store(self, work: "Workspace", weights: LayerWeights, kv: Pages) -> Buffer:
        """Returns the rows of queries, keys and values."""
        operations: Operations = self.operations(work.kernels)
        qkv = projections.project_in(work, weights, self.input_width)
        for name, columns in self.columns.items():
            if columns and (weight := weights.get(f"{name}_norm")) is not None:
                eps = work.model.norm_eps
                work.kernels.norm(work.batch, qkv, weight, eps, out=qkv, columns=columns)
        rows = work.shard.batch(self.addressing)
        operations.rotate_and_store(rows, qkv, work.angles(self.rope), self, kv)
        return qkv


@dataclass(frozen=True)
class FullAttention(Attention):
    addressing = Addressing.BLOCKS

    def cost(self, model: "ModelSpec") -> Cost:
        ends, per_key = super().cost(model), self.q_width + self.output_width
        if self.indexer is None:
            return replace(ends, work_per_key=per_key)
        own, hidden = self.indexer.cost(per_key), model.hidden_size
        work = ends.work + own.work + projections.matrix_work(self.indexer.shapes(hidden, hidden))
        return Cost(work, own.work_per_key, {**ends.buffers, **own.buffers}, ends.input_widths)


@dataclass(frozen=True)
class SlidingAttention(Attention):
    window: int = field(kw_only=True)  # a token sees this many keys, its own included

    addressing = Addressing.WINDOW
