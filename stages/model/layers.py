"""The parts of a layer: attention or a recurrence, and then an MLP.

Each knows its tensors by canonical name. Matrices are [outputs, inputs].
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from stages.model.rope import Rope

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu_tanh", "sigmoid"]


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
    has_sinks: bool = False  # each head has one more score, which has no value
    is_gated: bool = False  # in "q", each head is followed by the rows of a gate on its output
    norms_values: bool = False  # with no weight
    values_are_keys: bool = False  # "v" is the same tensor as "k"
    kv_source: int | None = None  # the earlier layer whose KV it reads, having none of its own

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size

    @property
    def num_stored_heads(self) -> int:
        """The keys, and the values, that it computes for each token."""
        return self.num_kv_heads if self.kv_source is None else 0

    @property
    def input_width(self) -> int:
        """Of a row of queries, keys and values."""
        return self.q_width + 2 * self.num_stored_heads * self.head_size

    @property
    def output_width(self) -> int:
        return self.q_width

    def shapes(self, hidden: int, has_head_norms: bool) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"q": (self.q_width * (1 + self.is_gated), hidden)}
        if self.kv_source is None:
            shapes["k"] = shapes["v"] = (self.kv_width, hidden)
        shapes["o"] = (hidden, self.q_width)
        if has_head_norms:
            shapes |= {f"{name}_norm": (self.head_size,) for name in "qk" if name in shapes}
        if self.has_sinks:
            shapes["sinks"] = (self.num_heads,)
        return shapes


@dataclass(frozen=True)
class Recurrence:
    """Gated DeltaNet. In place of KV, a head keeps one matrix S of [head size, value size].

    Queries, keys and values pass a causal convolution and SiLU, and the first two are scaled to
    length 1. Then, for each token:

        S *= exp(rate * softplus(decay))
        S += outer(key, (value - key @ S) * sigmoid(strength))
        output = query @ S / sqrt(head size)
    """

    num_heads: int  # of values
    num_key_heads: int  # of queries and keys, which several heads may share
    head_size: int  # of a query or a key
    value_size: int
    conv_size: int  # the tokens that the convolution sees, the newest included
    is_tiled: bool = False  # head h has key head h % num_key_heads; else neighbours share one

    window: ClassVar[None] = None
    kv_source: ClassVar[None] = None
    is_gated: ClassVar[bool] = True

    @property
    def conv_width(self) -> int:
        return 2 * self.num_key_heads * self.head_size + self.output_width

    @property
    def input_width(self) -> int:
        """Of a row of queries, keys, values, strengths and decays."""
        return self.conv_width + 2 * self.num_heads

    @property
    def output_width(self) -> int:
        return self.num_heads * self.value_size

    @property
    def tail_size(self) -> int:
        """The inputs that the convolution must remember. They are part of the state."""
        return (self.conv_size - 1) * self.conv_width

    @property
    def state_size(self) -> int:
        return self.tail_size + self.head_size * self.output_width

    def shapes(self, hidden: int, has_head_norms: bool) -> dict[str, Shape]:
        return {
            "qkv": (self.conv_width, hidden),
            "strength": (self.num_heads, hidden),
            "decay": (self.num_heads, hidden),
            "decay.bias": (self.num_heads,),
            "log_rates": (self.num_heads,),  # a head's rate is -exp of this
            "conv": (self.conv_width * self.conv_size,),  # by channel, the oldest token first
            "output_norm": (self.value_size,),
            "output_gate": (self.output_width, hidden),
            "o": (hidden, self.output_width),
        }


@dataclass(frozen=True)
class Experts:
    """A router takes the softmax of its logits, and sends a token to the likeliest experts."""

    count: int
    num_chosen: int
    renormalises: bool  # the chosen experts' shares are scaled to add up to 1


@dataclass(frozen=True)
class Shared:
    """An MLP beside the experts, which every token passes."""

    size: int
    # "gated" weighs it by a sigmoid of the token. With "normed", it, the router and the experts
    # each have their own norms, and every expert has a scale.
    kind: Literal["gated", "normed"]


@dataclass(frozen=True)
class Clamp:
    """The gate is at most `limit`, and meets sigmoid(gate * steepness).

    The other half stays within the limit on both sides, and then has 1 added.
    """

    limit: float
    steepness: float


@dataclass(frozen=True)
class Mlp:
    """One layer's gated MLP, or each of its experts."""

    size: int
    activation: Activation = "silu"
    experts: Experts | None = None
    shared: Shared | None = None
    clamp: Clamp | None = None

    @property
    def dense(self) -> "Mlp | None":
        """The MLP that every token passes."""
        if self.shared:
            return replace(self, size=self.shared.size, experts=None, shared=None)
        return None if self.experts else self

    @property
    def expert_prefixes(self) -> list[str]:
        """What comes before "gate", "up" and "down" in the names of the experts' tensors."""
        return [f"experts.{i}." for i in range(self.experts.count if self.experts else 0)]

    def shapes(self, hidden: int) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        sizes = dict.fromkeys(self.expert_prefixes, self.size)
        if self.dense:
            sizes[""] = self.dense.size
        if self.experts:
            shapes["router"] = (self.experts.count, hidden)
        if self.shared and self.shared.kind == "gated":
            shapes["shared_router"] = (1, hidden)
        elif self.shared and self.experts:
            norms = ("shared_post", "router", "experts", "experts_post")
            shapes |= {f"{name}_norm": (hidden,) for name in norms}
            shapes["expert_scales"] = (self.experts.count,)
        for prefix, size in sizes.items():
            shapes[f"{prefix}gate"] = shapes[f"{prefix}up"] = (size, hidden)
            shapes[f"{prefix}down"] = (hidden, size)
        return shapes
