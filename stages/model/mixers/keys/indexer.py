"""The indexer of sparse attention."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stages.kernels.interface import Buffer, Pages
from stages.model.mixers.keys.compressor import Compressor, page_entries
from stages.model.mixers.keys.interface import key_operations
from stages.model.part import Cost, LayerWeights, Shape
from stages.model.rope import Rope
from stages.state import StateSpec
from stages.step import Addressing
from stages.tensors.tensor import Tensor
from stages.tensors.views import cut_rows

if TYPE_CHECKING:
    from stages.model.workspace import Workspace

LAYER_NORM_EPS = 1e-6
SEGMENT = 256  # as in the cpu kernels, whose buffers are the largest


@dataclass(frozen=True)
class Indexer:
    """Chooses what a token attends to: the candidates that score highest, and of equals the first.

    It has small keys of its own. A key's score adds up, over the heads, a weight times
    relu(query . key). A candidate is a token, or the tokens of one compressed key, or a block.
    The tokens after the last candidate are always seen.
    """

    num_heads: int
    head_size: int
    num_chosen: int
    turns_neighbours: bool
    source: int | None = None  # the earlier layer whose choice it takes, having no weights
    compressor: Compressor | None = None
    # With blocks, each head makes its own choice, among those before the token's own. A block's
    # score is its largest query . key.
    block_size: int | None = None
    has_layer_norm: bool = True  # on each token's key; otherwise an RMS norm is on each entry
    norms_queries: bool = False
    weighs_heads: bool = True
    turns_end: bool = False  # RoPE is on a head's last columns, and not its first

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def rate(self) -> int:
        """Tokens for one key."""
        return self.compressor.rate if self.compressor else 1

    @property
    def span(self) -> int:
        """Tokens for one candidate."""
        return self.block_size or self.rate

    @property
    def lag(self) -> int:
        """A token at position p has (p + 1 - lag) // span candidates."""
        return 1 if self.block_size else 0

    @property
    def num_lists(self) -> int:
        return self.num_heads if self.block_size else 1

    @property
    def capacity(self) -> int:
        """Of a list while the cpu kernels make it."""
        return 2 * self.num_chosen + SEGMENT

    @property
    def states(self) -> tuple[StateSpec, ...]:
        if self.source is not None:
            return ()
        keys = StateSpec("index", Addressing.BLOCKS, (self.head_size, page_entries(self.rate)))
        return (keys, self.compressor.state("index")) if self.compressor else (keys,)

    @property
    def _key_width(self) -> int:
        return self.compressor.width if self.compressor else self.head_size

    def ropes(self, rope: Rope) -> tuple[Rope, Rope]:
        """For its queries and its keys, given the mixer's."""
        return rope, self.compressor.entry_rope(rope) if self.compressor else rope

    def shapes(self, hidden: int, q_input_width: int) -> dict[str, Shape]:
        if self.source is not None:
            return {}
        shapes: dict[str, Shape] = {"index_q": (self.q_width, q_input_width)}
        shapes |= {"index_k": (self._key_width, hidden), "index_k_norm": (self.head_size,)}
        if self.has_layer_norm:
            shapes["index_k_norm.bias"] = (self.head_size,)
        if self.norms_queries:
            shapes["index_q_norm"] = (self.head_size,)
        if self.weighs_heads:
            shapes["index_weights"] = (self.num_heads, hidden)
        return shapes | (self.compressor.shapes("index", hidden) if self.compressor else {})

    def cost(self, work_per_key: int) -> Cost:
        """Of choosing, and of attention at this price over what is chosen. Not of its matrices."""
        num_keys = self.compressor.num_floats if self.compressor else self.head_size
        widths = {"index_q": self.q_width, "index_k": num_keys + self.num_heads}
        widths["chosen keys"] = self.num_lists * (self.num_chosen + 2 * self.capacity)
        scoring = self.q_width // self.rate if self.source is None else 0
        buffers = {(purpose, width): width for purpose, width in widths.items()}
        return Cost(work_per_key * self.num_chosen * self.span // 2, scoring, buffers)

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        if name.startswith("index_") and self.source is not None:  # nothing reads them
            return []
        if name == "index_qk":
            return cut_rows(tensor, {"index_q": self.q_width, "index_k": self.head_size})
        own = self.compressor.unfuse("index", name, tensor) if self.compressor else tensor
        return [(name, own)]

    def record(
        self, work: "Workspace", weights: LayerWeights, layer: int, q_input: Buffer, rope: Rope
    ) -> Buffer:
        """Returns the choice. The mixer's input is in `work.normed`."""
        chosen = work.buffer("chosen keys", self.num_lists * self.num_chosen)
        if self.source is not None:
            return chosen
        operations, batch = key_operations(work.kernels, self), work.batch
        q = work.product("index_q", q_input, weights["index_q"], self.q_width)
        if self.norms_queries:
            work.norm(q, weights["index_q_norm"], out=q)
        self._rotate(work, q, rope)
        keys, shares = self.record_keys(work, weights, layer, rope), None
        if self.weighs_heads:
            matrix = weights["index_weights"]
            shares = work.product("index_weights", work.normed, matrix, self.num_heads)
        operations.choose(batch, q, shares, self, keys, chosen)
        return chosen

    def record_keys(
        self, work: "Workspace", weights: LayerWeights, layer: int, rope: Rope
    ) -> Pages:
        """Make and store them. Returns where they are."""
        key, keys = self._make_key(work, weights, layer), work.shard.pages_of(layer)["index"]
        self._rotate(work, key, self.ropes(rope)[1])
        operations = key_operations(work.kernels, self)
        operations.store(work.batch, key, keys, self.rate, is_transposed=True)
        return keys

    def _rotate(self, work: "Workspace", x: Buffer, rope: Rope) -> None:
        if rope.width:
            start = self.head_size - rope.width if self.turns_end else 0
            turning = (work.angles(rope), self.head_size, start, self.turns_neighbours)
            key_operations(work.kernels, self).rotate(work.batch, x, *turning)

    def _make_key(self, work: "Workspace", weights: LayerWeights, layer: int) -> Buffer:
        key = work.product("index_k", work.normed, weights["index_k"], self._key_width)
        if self.has_layer_norm:
            norm = (weights["index_k_norm"], weights["index_k_norm.bias"])
            key_operations(work.kernels, self).layer_norm(work.batch, key, *norm, LAYER_NORM_EPS)
        if self.compressor:
            key = self.compressor.record(work, weights, layer, "index", key)
        if not self.has_layer_norm:
            work.norm(key, weights["index_k_norm"], out=key)
        return key
