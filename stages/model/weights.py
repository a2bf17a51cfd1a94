"""One stage's weights, read from a checkpoint into the form that its kernels use."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import Kernels, Matrix, Vector


@dataclass(frozen=True)
class LayerWeights:
    """What a family lacks is None."""

    attn_norm: Vector
    qkv: Matrix
    q_norm: Vector | None
    k_norm: Vector | None
    o: Matrix
    attn_post_norm: Vector | None
    mlp_norm: Vector
    router: Matrix | None
    gate_up: list[Matrix]  # one, or one for each expert
    down: list[Matrix]
    mlp_post_norm: Vector | None


@dataclass(frozen=True)
class Weights:
    embedding: Matrix | None  # on the first stage
    layers: dict[int, LayerWeights]  # by their numbers in the whole model
    final_norm: Vector | None  # on the last stage, as the head is
    head: Matrix | None

    def within(self, layers: range, num_layers: int) -> "Weights":
        """The part that a stage with these layers can still use."""
        own = {i: weights for i, weights in self.layers.items() if i in layers}
        end = (self.final_norm, self.head) if layers.stop == num_layers else (None, None)
        return Weights(self.embedding if layers.start == 0 else None, own, *end)


_NOTHING = Weights(None, {}, None, None)


def load_weights(
    checkpoint: Checkpoint,
    layers: range,
    kernels: Kernels,
    on_progress: Callable[[int], None],
    kept: Weights = _NOTHING,
) -> Weights:
    """Read those of these layers' tensors that `kept` lacks. `on_progress` hears the bytes read."""
    tensors = checkpoint.tensors_of(layers)
    loaded_bytes = 0

    def count(*names: str) -> None:
        nonlocal loaded_bytes
        loaded_bytes += sum(tensors[name].num_bytes for name in names if name in tensors)
        on_progress(loaded_bytes)

    def vector(name: str) -> Vector | None:
        count(name)
        return kernels.vector(tensors[name].read_floats()) if name in tensors else None

    def bias(name: str) -> np.ndarray:
        if f"{name}.bias" in tensors:
            return tensors[f"{name}.bias"].read_floats()
        return np.zeros(tensors[name].shape[0], np.float32)

    def matrix(*names: str) -> Matrix | None:
        if names[0] not in tensors:
            return None
        biases = [f"{name}.bias" for name in names if f"{name}.bias" in tensors]
        parts = [tensors[name] for name in names]
        loaded = kernels.matrix(parts, np.concatenate([*map(bias, names)]) if biases else None)
        count(*names, *biases)
        return loaded

    def layer(i: int) -> LayerWeights:
        mlps = [f"{i}.{prefix}" for prefix in checkpoint.spec.mlps[i].prefixes]
        return LayerWeights(
            attn_norm=vector(f"{i}.attn_norm"),
            qkv=matrix(f"{i}.q", f"{i}.k", f"{i}.v"),
            q_norm=vector(f"{i}.q_norm"),
            k_norm=vector(f"{i}.k_norm"),
            o=matrix(f"{i}.o"),
            attn_post_norm=vector(f"{i}.attn_post_norm"),
            mlp_norm=vector(f"{i}.mlp_norm"),
            router=matrix(f"{i}.router"),
            gate_up=[matrix(f"{mlp}gate", f"{mlp}up") for mlp in mlps],
            down=[matrix(f"{mlp}down") for mlp in mlps],
            mlp_post_norm=vector(f"{i}.mlp_post_norm"),
        )

    is_shared = tensors.get("head") == tensors.get("embedding")
    embedding = kept.embedding or (kept.head if is_shared else None) or matrix("embedding")
    loaded = {i: kept.layers.get(i) or layer(i) for i in layers}
    head = embedding if is_shared else kept.head or matrix("head")
    return Weights(embedding, loaded, vector("final_norm"), head)
