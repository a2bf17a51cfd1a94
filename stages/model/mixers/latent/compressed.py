"""The attention of DeepSeek V4: a window of tokens, beside compressed entries for all the rest."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from stages.kernels.interface import Buffer
from stages.model.mixers import projections
from stages.model.mixers.keys.compressor import Compressor, page_entries
from stages.model.mixers.keys.indexer import Indexer
from stages.model.mixers.keys.interface import key_operations
from stages.model.mixers.latent.interface import Keys, Operations
from stages.model.mixers.latent.mixer import attention_cost
from stages.model.mixers.mixer import Mixer
from stages.model.part import Cost, LayerWeights, Shape
from stages.model.rope import Rope
from stages.state import StateSpec
from stages.step import BLOCK_SIZE, Addressing
from stages.tensors.tensor import Tensor
from stages.tensors.views import split_rows, unstacked

if TYPE_CHECKING:
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    """All heads share one latent as both key and value, and each has a sink.

    RoPE turns the latent's end, so the end of a head's output is turned back. Each group of heads
    then has a matrix of low rank, before the one that all share.
    """

    num_heads: int
    head_size: int
    q_rank: int
    num_groups: int
    output_rank: int  # of each group
    window: int
    rope: Rope
    scale: float  # multiplies query . key
    compressor: Compressor | None = None
    indexer: Indexer | None = None  # chooses among the compressed entries

    package = "stages.model.mixers.latent"
    key_tensor = "kv_a"

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def output_width(self) -> int:
        return self.num_groups * self.output_rank

    @property
    def ropes(self) -> tuple[Rope, ...]:
        return (self.rope, *([self.compressor.entry_rope(self.rope)] if self.compressor else []))

    @property
    def states(self) -> tuple[StateSpec, ...]:
        size = self.head_size
        states = [StateSpec.of_rows("latent", Addressing.WINDOW, (BLOCK_SIZE, size), self.window)]
        if self.compressor:
            shape = (page_entries(self.compressor.rate), size)
            entries = StateSpec.of_rows("entry", Addressing.BLOCKS, shape)
            states += [entries, self.compressor.state("entry")]
        return (*states, *(self.indexer.states if self.indexer else ()))

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        hidden, size = model.hidden_size, self.head_size
        own: dict[str, Shape] = {
            "q_a": (self.q_rank, hidden),
            "q_a_norm": (self.q_rank,),
            "q": (self.q_width, self.q_rank),
            "kv_a": (size, hidden),
            "kv_a_norm": (size,),
            "sinks": (self.num_heads,),
            "o_a": (self.output_width, self.q_width // self.num_groups),
        }
        if self.compressor:
            own |= {"entry_kv": (self.compressor.width, hidden), "entry_norm": (size,)}
            own |= self.compressor.shapes("entry", hidden)
        if self.indexer:
            own |= self.indexer.shapes(hidden, self.q_rank)
        return projections.shapes(model, own, self.output_width)

    def cost(self, model: "ModelSpec") -> Cost:
        size, rate = self.head_size, self.compressor.rate if self.compressor else 1
        seen = attention_cost(self.num_heads, size, size, self.indexer, rate)
        widths = {"q_a": self.q_rank, "q": self.q_width, "kv_a": size, "mixed": self.output_width}
        widths["entry"] = self.compressor.num_floats if self.compressor else 0
        buffers = {(purpose, width): width for purpose, width in widths.items()}
        work = projections.matrix_work(self.shapes(model)) + 2 * self.q_width * self.window
        per_key = seen.work_per_key if self.compressor else 0
        inputs = (self.q_rank, self.q_width, self.output_width)
        return Cost(work + seen.work, per_key, {**buffers, **seen.buffers}, inputs)

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        if name.startswith("index_") and self.indexer:
            return self.indexer.unfuse(name, tensor)
        if name == "o_a":  # a group's product has no bias
            return [("unread" if len(tensor.shape) == 1 else name, unstacked(tensor))]
        own = self.compressor.unfuse("entry", name, tensor) if self.compressor else tensor
        return [(name, own)]

    def load(self, reader: "Reader") -> LayerWeights:
        groups = reader.kernels.grouped_matrix(split_rows(reader.tensor("o_a"), self.num_groups))
        reader.count("o_a")
        return {"o_a": groups, "q_norm": reader.kernels.vector(np.ones(self.head_size, np.float32))}

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        k, batch = work.kernels, work.batch
        work.norm_input(weights.get("attn_norm"))
        q_input = work.product("q_a", work.normed, weights["q_a"], self.q_rank)
        work.norm(q_input, weights["q_a_norm"], out=q_input)
        q = work.product("q", q_input, weights["q"], self.q_width)
        work.norm(q, weights["q_norm"], out=q)
        self._rotate(work, q, self.rope)
        sources = [self._store(work, weights, layer)]
        if self.compressor:
            sources.append(self._compress(work, weights, layer, self.compressor, q_input))
        operations: Operations = self.operations(k)
        operations.attend(batch, q, None, self.num_heads, self.scale, sources, weights["sinks"])
        self._rotate(work, q, self.rope, reverses=True)
        mixed = work.buffer("mixed", self.output_width)
        k.grouped_linear(batch, q, weights["o_a"], out=mixed)
        work.add_product(mixed, weights["o"], weights.get("attn_post_norm"))

    def record_states(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        if self.compressor:
            super().record_states(work, weights, layer)
        else:
            work.norm_input(weights.get("attn_norm"))
            self._store(work, weights, layer)

    def _store(self, work: "Workspace", weights: LayerWeights, layer: int) -> Keys:
        """The tokens of the window."""
        rows, pages = work.shard.batch(Addressing.WINDOW), work.shard.pages_of(layer)["latent"]
        kv = work.product("kv_a", work.normed, weights["kv_a"], self.head_size)
        work.norm(kv, weights["kv_a_norm"], out=kv)
        self._rotate(work, kv, self.rope)
        key_operations(work.kernels, self).store(rows, kv, pages)
        return Keys(rows, pages, window=self.window)

    def _compress(
        self,
        work: "Workspace",
        weights: LayerWeights,
        layer: int,
        compressor: Compressor,
        q_input: Buffer,
    ) -> Keys:
        inputs = work.product("entry_kv", work.normed, weights["entry_kv"], compressor.width)
        entry = compressor.record(work, weights, layer, "entry", inputs)
        work.norm(entry, weights["entry_norm"], out=entry)
        self._rotate(work, entry, compressor.entry_rope(self.rope))
        pages = work.shard.pages_of(layer)["entry"]
        key_operations(work.kernels, self).store(work.batch, entry, pages, compressor.rate)
        chosen = self.indexer and self.indexer.record(work, weights, layer, q_input, self.rope)
        return Keys(work.batch, pages, compressor.rate, None, self.indexer, chosen)

    def _rotate(self, work: "Workspace", x: Buffer, rope: Rope, reverses: bool = False) -> None:
        columns, angles = (self.head_size, self.head_size - rope.width), work.angles(rope)
        key_operations(work.kernels, self).rotate(work.batch, x, angles, *columns, True, reverses)
