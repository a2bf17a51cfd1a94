"""One stage's weights, read from a checkpoint into the form that its kernels use."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import Kernels, Matrix, Vector


@dataclass(frozen=True)
class LayerWeights:
    attn_norm: Vector
    qkv: Matrix
    o: Matrix
    mlp_norm: Vector
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Weights:
    embedding: Matrix | None  # on the first stage
    layers: dict[int, LayerWeights]  # by their numbers in the whole model
    final_norm: Vector | None  # on the last stage, as the head is
    head: Matrix | None


def load_weights(
    checkpoint: Checkpoint, layers: range, kernels: Kernels, on_progress: Callable[[int], None]
) -> Weights:
    """Read only these layers' tensors. `on_progress` hears the bytes loaded so far."""
    tensors = checkpoint.tensors_of(layers)
    loaded_bytes = 0

    def on_bytes(count: int) -> None:
        nonlocal loaded_bytes
        loaded_bytes += count
        on_progress(loaded_bytes)

    def floats(name: str) -> np.ndarray:
        on_bytes(tensors[name].num_bytes)
        return tensors[name].read_floats()

    def vector(name: str) -> Vector:
        return kernels.vector(floats(name))

    def bias(name: str) -> np.ndarray:
        if f"{name}.bias" in tensors:
            return floats(f"{name}.bias")
        return np.zeros(tensors[name].shape[0], np.float32)

    def matrix(*names: str) -> Matrix:
        parts = [tensors[name] for name in names]
        has_bias = any(f"{name}.bias" in tensors for name in names)
        loaded = kernels.matrix(parts, np.concatenate([*map(bias, names)]) if has_bias else None)
        on_bytes(sum(part.num_bytes for part in parts))
        return loaded

    def layer(i: int) -> LayerWeights:
        return LayerWeights(
            attn_norm=vector(f"{i}.attn_norm"),
            qkv=matrix(f"{i}.q", f"{i}.k", f"{i}.v"),
            o=matrix(f"{i}.o"),
            mlp_norm=vector(f"{i}.mlp_norm"),
            gate_up=matrix(f"{i}.gate", f"{i}.up"),
            down=matrix(f"{i}.down"),
        )

    embedding = matrix("embedding") if "embedding" in tensors else None
    loaded = {i: layer(i) for i in layers}
    if "head" not in tensors:
        return Weights(embedding, loaded, None, None)
    is_shared = tensors["head"] == tensors.get("embedding")
    head = embedding if is_shared else matrix("head")
    return Weights(embedding, loaded, vector("final_norm"), head)
