"""A model's shape and arithmetic, known from headers alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from stages.model.layers import Attention, Experts, Mlp, Recurrence, Shape

__all__ = ["Attention", "Experts", "Mlp", "ModelSpec", "Recurrence"]


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    context: int  # the longest sequence that the model was trained for
    norm_eps: float
    attention: tuple[Attention | Recurrence, ...]  # one for each layer
    mlps: tuple[Mlp, ...]  # likewise
    has_head_norms: bool = False  # on each query and key, before RoPE
    has_post_norms: bool = False  # on each branch's output
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # on each branch's output
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # Each layer may have a third branch, which takes an input of this size from the token alone.
    layer_input_size: int = 0
    has_layer_scales: bool = False  # on the residual stream, at the end of each layer

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    @property
    def hidden_width(self) -> int:
        """Of a row between stages. Layer inputs need the embedding beside the residual stream."""
        return self.hidden_size * (2 if self.layer_input_size else 1)

    @property
    def rope_switch(self) -> int | None:
        """A sequence longer than this uses RoPE variant 1, from its first token on."""
        return next((a.rope.switch for a in self.attention if isinstance(a, Attention)), None)

    @property
    def window(self) -> int | None:
        """The widest window of any sliding layer."""
        return max(filter(None, map(self.window_of, range(self.num_layers))), default=None)

    @property
    def is_recurrent(self) -> bool:
        """Some layers keep a state for each sequence, which cannot be rewound."""
        return any(isinstance(attention, Recurrence) for attention in self.attention)

    @property
    def cuts(self) -> list[int]:
        """The layers that a later stage may begin with. Layers that share KV stay together."""
        cuts, needed = [], self.num_layers
        for layer in range(self.num_layers - 1, 0, -1):
            source = self.attention[layer].kv_source
            needed = min(needed, layer if source is None else source)
            cuts += [layer] * (needed == layer)
        return cuts[::-1]

    def window_of(self, layer: int) -> int | None:
        return self.attention[layer].window

    def kv_shape(self, layer: int) -> tuple[int, int] | None:
        """KV heads and head size, for a layer that stores KV of its own."""
        attention = self.attention[layer]
        if isinstance(attention, Recurrence) or attention.kv_source is not None:
            return None
        return attention.num_kv_heads, attention.head_size

    def shapes(self) -> Iterator[tuple[str, Shape]]:
        """Every tensor that the model must have, by canonical name.

        Matrices are [outputs, inputs]. One inside a layer may also have "<name>.bias".
        """
        table = (self.vocab_size, self.hidden_size)
        yield from {"embedding": table, "final_norm": (self.hidden_size,), "head": table}.items()
        for layer in range(self.num_layers):
            yield from ((f"{layer}.{name}", s) for name, s in self._layer_shapes(layer).items())

    def layer_work(self, layer: int) -> int:
        """Multiplications in one layer's matrix products and recurrence, for one token."""
        attention, mlp = self.attention[layer], self.mlps[layer]
        rows = attention.input_width + attention.output_width * (1 + attention.is_gated)
        rows += 3 * self.layer_input_size + (3 * mlp.dense.size if mlp.dense else 0)
        if mlp.experts:
            rows += mlp.experts.count + mlp.experts.num_chosen * 3 * mlp.size
        state_work = 4 * attention.state_size if isinstance(attention, Recurrence) else 0
        return self.hidden_size * rows + state_work

    def _layer_shapes(self, layer: int) -> dict[str, Shape]:
        hidden, size = self.hidden_size, self.layer_input_size
        shapes: dict[str, Shape] = {"attn_norm": (hidden,), "mlp_norm": (hidden,)}
        shapes |= self.attention[layer].shapes(hidden, self.has_head_norms)
        shapes |= self.mlps[layer].shapes(hidden)
        if self.has_post_norms:
            shapes["attn_post_norm"] = shapes["mlp_post_norm"] = (hidden,)
        if size:
            shapes |= {"input_table": (self.vocab_size, size), "input_norm": (size,)}
            shapes["input_projection"] = shapes["input_gate"] = (size, hidden)
            shapes |= {"input_down": (hidden, size), "input_post_norm": (hidden,)}
        if self.has_layer_scales:
            shapes["scale"] = (1,)
        return shapes
