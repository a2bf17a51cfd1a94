"""A model's shape and arithmetic, known from headers alone."""

from dataclasses import dataclass

from stages.model.rope import Rope


@dataclass(frozen=True)
class Attention:
    """One layer's attention."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    rope: Rope
    scale: float  # multiplies query . key

    @property
    def q_width(self) -> int:
        return self.num_heads * self.head_size

    @property
    def kv_width(self) -> int:
        return self.num_kv_heads * self.head_size


@dataclass(frozen=True)
class ModelSpec:
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    context: int  # the longest sequence that the model was trained for
    norm_eps: float
    attention: tuple[Attention, ...]  # one for each layer

    @property
    def num_layers(self) -> int:
        return len(self.attention)

    def layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """The tensors that a layer must have, by canonical name. Matrices are [outputs, inputs]."""
        attention, hidden = self.attention[layer], self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm": (hidden,),
            "q": (attention.q_width, hidden),
            "k": (attention.kv_width, hidden),
            "v": (attention.kv_width, hidden),
            "o": (hidden, attention.q_width),
            "mlp_norm": (hidden,),
            "gate": (self.mlp_size, hidden),
            "up": (self.mlp_size, hidden),
            "down": (hidden, self.mlp_size),
        }
        return {f"{layer}.{name}": shape for name, shape in shapes.items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the model must have. A layer's matrix may also have "<name>.bias"."""
        table = (self.vocab_size, self.hidden_size)
        shapes = {"embedding": table, "final_norm": (self.hidden_size,), "head": table}
        for layer in range(self.num_layers):
            shapes |= self.layer_shapes(layer)
        return shapes

    def layer_work(self, layer: int) -> int:
        """Multiplications in one layer's matrix products, for one token."""
        shapes = self.layer_shapes(layer).values()
        return sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
