"""The latent attention of DeepSeek, Kimi and GLM-5."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from stages.kernels.interface import Buffer, Pages
from stages.model.mixers import projections
from stages.model.mixers.keys.indexer import Indexer
from stages.model.mixers.keys.interface import key_operations
from stages.model.mixers.latent.interface import Keys, Operations
from stages.model.mixers.mixer import Mixer
from stages.model.part import Cost, LayerWeights, Shape
from stages.model.rope import Rope
from stages.state import StateSpec
from stages.step import BLOCK_SIZE, Addressing
from stages.tensors.fp8 import Fp8Tensor
from stages.tensors.rearranged import transpose, transposed_type
from stages.tensors.tensor import Tensor
from stages.tensors.views import split_rows, unstacked

if TYPE_CHECKING:
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace

TASK_HEADS = 32  # as in the cpu kernels, whose buffers are the largest


def attention_cost(
    num_heads: int, rank: int, width: int, indexer: Indexer | None, rate: int = 1
) -> Cost:
    """Of the operation `attend` and any choice of keys, on entries of this width and rate."""
    packed = (num_heads + -num_heads % TASK_HEADS) * width + 3 * num_heads
    per_key = num_heads * (width + rank) // rate
    own = indexer.cost(per_key) if indexer else Cost(0, per_key)
    return replace(own, buffers={**own.buffers, ("packed queries", packed): packed})


@dataclass(frozen=True)
class LatentAttention(Mixer):
    """A token's keys and values are products of one latent, and only that is cached.

    They are never formed. A head's key matrix is absorbed into its query, and its value matrix
    meets the weighted sum of latents. RoPE turns a further part of each query, and one small key
    that all heads share.
    """

    num_heads: int
    q_rank: int  # of the normed latent that queries come through; 0 if they have none
    rank: int  # of the cached latent
    key_size: int  # of the part of a head that does not turn
    value_size: int
    rope: Rope  # it may have no width
    scale: float  # multiplies query . key
    turns_neighbours: bool  # RoPE pairs columns 2i and 2i + 1
    indexer: Indexer | None = None
    is_split: bool = False  # the file has "k_b", transposed for each head, and "v_b" for "kv_b"
    norm_eps: float = 1e-6  # of the norms within the mixer

    package = "stages.model.mixers.latent"
    key_tensor = "kv_a"

    @property
    def q_size(self) -> int:
        return self.key_size + self.rope.width

    @property
    def cached_width(self) -> int:
        return self.rank + self.rope.width

    @property
    def output_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def source(self) -> int | None:
        return self.indexer.source if self.indexer else None

    @property
    def ropes(self) -> tuple[Rope, ...]:
        ropes = self.indexer.ropes(self.rope) if self.indexer else (self.rope,)
        return ropes if self.rope.width else ()

    @property
    def states(self) -> tuple[StateSpec, ...]:
        latents = StateSpec.of_rows("latent", Addressing.BLOCKS, (BLOCK_SIZE, self.cached_width))
        return (latents, *(self.indexer.states if self.indexer else ()))

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        hidden, heads = model.hidden_size, self.num_heads
        own: dict[str, Shape] = {"kv_a": (self.cached_width, hidden), "kv_a_norm": (self.rank,)}
        own["q"] = (heads * self.q_size, self.q_rank or hidden)
        if self.q_rank:
            own |= {"q_a": (self.q_rank, hidden), "q_a_norm": (self.q_rank,)}
        if self.is_split:
            own |= {
                "k_b": (heads * self.rank, self.key_size),
                "v_b": (self.output_width, self.rank),
            }
        else:
            own["kv_b"] = (heads * self.key_size + self.output_width, self.rank)
        if self.indexer:
            own |= self.indexer.shapes(hidden, self.q_rank or hidden)
        return projections.shapes(model, own, self.output_width)

    def cost(self, model: "ModelSpec") -> Cost:
        heads = self.num_heads
        seen = attention_cost(heads, self.rank, self.cached_width, self.indexer)
        widths = {"q_a": self.q_rank, "q": heads * self.q_size, "kv_a": self.cached_width}
        widths |= {"absorbed": heads * self.rank, "mixed": self.output_width}
        buffers = {(purpose, width): width for purpose, width in widths.items()}
        by_head = (heads * (size + 32) for size in (self.key_size, self.rank))  # with a spare block
        inputs = (self.q_rank, *by_head, self.output_width)
        work = projections.matrix_work(self.shapes(model)) + seen.work
        return Cost(work, seen.work_per_key, {**buffers, **seen.buffers}, inputs)

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        if name.startswith("index_") and self.indexer:
            return self.indexer.unfuse(name, tensor)
        if name in ("kv_b", "k_b", "v_b") and len(tensor.shape) == 1:  # a bias cannot be absorbed
            return [("unread", tensor)]
        if self.is_split and name == "kv_b":  # some files have both forms
            return []
        return [(name, unstacked(tensor) if name in ("k_b", "v_b") else tensor)]

    def load(self, reader: "Reader") -> LayerWeights:
        names = ("k_b", "v_b") if self.is_split else ("kv_b",)
        by_head = [split_rows(reader.tensor(name), self.num_heads) for name in names]
        if not self.is_split:
            size, (both,) = self.key_size, by_head
            keys = [transpose(head.rows(0, size)) for head in both]
            by_head = [keys, [head.rows(size, size + self.value_size) for head in both]]
        weights = dict(zip(("k_b", "v_b"), map(reader.kernels.grouped_matrix, by_head)))
        reader.count(*names)
        return weights

    def added_bytes(self, tensor: Callable[[str], Tensor]) -> int:
        if self.is_split or isinstance(both := tensor("kv_b"), Fp8Tensor):
            return 0
        count = self.num_heads * self.key_size * self.rank
        return transposed_type(both.type).row_bytes(count) - both.type.row_bytes(count)

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        k, batch, heads = work.kernels, work.batch, self.num_heads
        latents, q_input, width = self._store(work, weights, layer), work.normed, self.rope.width
        if self.q_rank:
            q_input = work.product("q_a", work.normed, weights["q_a"], self.q_rank)
            k.norm(batch, q_input, weights["q_a_norm"], self.norm_eps, out=q_input)
        q = work.product("q", q_input, weights["q"], heads * self.q_size)
        self._rotate(work, q, self.q_size)
        chosen = self.indexer and self.indexer.record(work, weights, layer, q_input, self.rope)
        seen = Keys(batch, latents, indexer=self.indexer, chosen=chosen)
        absorbed = work.buffer("absorbed", heads * self.rank)
        mixed = work.buffer("mixed", self.output_width)
        k.grouped_linear(batch, q, weights["k_b"], out=absorbed)
        operations: Operations = self.operations(k)
        operations.attend(batch, absorbed, q if width else None, heads, self.scale, [seen])
        k.grouped_linear(batch, absorbed, weights["v_b"], out=mixed)
        work.add_product(mixed, weights["o"], weights.get("attn_post_norm"))

    def record_states(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        self._store(work, weights, layer)
        if self.indexer:
            self.indexer.record_keys(work, weights, layer, self.rope)

    def _store(self, work: "Workspace", weights: LayerWeights, layer: int) -> Pages:
        k, batch, latents = work.kernels, work.batch, work.shard.pages_of(layer)["latent"]
        work.norm_input(weights.get("attn_norm"))
        kv = work.product("kv_a", work.normed, weights["kv_a"], self.cached_width)
        k.norm(batch, kv, weights["kv_a_norm"], self.norm_eps, out=kv, columns=range(self.rank))
        self._rotate(work, kv, self.cached_width)
        key_operations(k, self).store(batch, kv, latents)
        return latents

    def _rotate(self, work: "Workspace", x: Buffer, size: int) -> None:
        """The end of each head of this size."""
        if width := self.rope.width:
            turning = (work.angles(self.rope), size, size - width, self.turns_neighbours)
            key_operations(work.kernels, self).rotate(work.batch, x, *turning)
