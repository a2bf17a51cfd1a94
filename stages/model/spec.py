"""A model's shape and arithmetic, known from headers alone."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from stages.model.rope import Rope

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """One layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # multiplies query . key
    window: int | None = None  # a token sees this many keys, its own included
    cap: float | None = None  # scores become cap * tanh(score / cap)

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size


@dataclass(frozen=True)
class Experts:
    """A router takes the softmax of its logits, and sends a token to the likeliest experts."""

    count: int
    num_chosen: int
    renormalises: bool  # the chosen experts' shares are scaled to add up to 1


@dataclass(frozen=True)
class Mlp:
    """One layer's gated MLP, or each of its experts."""

    size: int
    activation: Literal["silu", "gelu_tanh"] = "silu"
    experts: Experts | None = None

    @property
    def prefixes(self) -> list[str]:
        """What comes before "gate", "up" and "down" in its tensors' names."""
        return [f"experts.{i}." for i in range(self.experts.count)] if self.experts else [""]


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    context: int  # the longest sequence that the model was trained for
    norm_eps: float
    attention: tuple[Attention, ...]  # one for each layer
    mlps: tuple[Mlp, ...]  # likewise
    has_head_norms: bool = False  # on each query and key, before RoPE
    has_post_norms: bool = False  # on each branch's output
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on each branch's output
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    @property
    def rope_switch(self) -> int | None:
        """A sequence longer than this uses RoPE variant 1, from its first token on."""
        return self.attention[0].rope.switch

    @property
    def window(self) -> int | None:
        """The widest window of any sliding layer."""
        return max(filter(None, map(self.window_of, range(self.num_layers))), default=None)

    @property
    def is_recurrent(self) -> bool:
        """Some layers keep a state for each sequence, which cannot be rewound."""
        return False

    def window_of(self, layer: int) -> int | None:
        return self.attention[layer].window

    def kv_shape(self, layer: int) -> tuple[int, int] | None:
        """KV heads and head size, for a layer that stores KV of its own."""
        return self.attention[layer].num_kv_heads, self.attention[layer].head_size

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Every tensor that the model must have, by canonical name.

        Matrices are [outputs, inputs]. One inside a layer may also have "<name>.bias".
        """
        table = (self.vocab_size, self.hidden_size)
        yield from {"embedding": table, "final_norm": (self.hidden_size,), "head": table}.items()
        for layer in range(self.num_layers):
            yield from ((f"{layer}.{name}", s) for name, s in self._layer_shapes(layer).items())

    def layer_work(self, layer: int) -> int:
        """Multiplications in one layer's matrix products, for one token."""
        attention, mlp = self.attention[layer], self.mlps[layer]
        mlp_rows = 3 * mlp.size
        if mlp.experts:
            mlp_rows = mlp.experts.count + mlp.experts.num_chosen * mlp_rows
        return self.hidden_size * (2 * attention.q_width + 2 * attention.kv_width + mlp_rows)

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        attention, mlp, hidden = self.attention[layer], self.mlps[layer], self.hidden_size
        shapes: dict[str, Shape] = {
            "attn_norm": (hidden,),
            "q": (attention.q_width, hidden),
            "k": (attention.kv_width, hidden),
            "v": (attention.kv_width, hidden),
            "o": (hidden, attention.q_width),
            "mlp_norm": (hidden,),
        }
        if self.has_head_norms:
            shapes["q_norm"] = shapes["k_norm"] = (attention.head_size,)
        if self.has_post_norms:
            shapes["attn_post_norm"] = shapes["mlp_post_norm"] = (hidden,)
        if mlp.experts:
            shapes["router"] = (mlp.experts.count, hidden)
        for prefix in mlp.prefixes:
            shapes[f"{prefix}gate"] = shapes[f"{prefix}up"] = (mlp.size, hidden)
            shapes[f"{prefix}down"] = (hidden, mlp.size)
        return shapes
