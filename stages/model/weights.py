"""One stage's weights, read from a checkpoint into the form that its kernels use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import Kernels, Matrix, MatrixSource, Vector
from stages.model.spec import Attention, ModelSpec, Recurrence
from stages.tensors.tensor import Tensor
from stages.tensors.views import join_columns


@dataclass(frozen=True)
class LayerWeights:
    """By canonical name, without the layer's number. What a family lacks is absent."""

    vectors: Mapping[str, Vector]
    matrices: Mapping[str, Matrix]  # "qkv" and "gate_up" are several tensors, stacked
    gate_ups: Sequence[Matrix]  # one for each expert
    downs: Sequence[Matrix]
    scale: float | None


@dataclass(frozen=True)
class InputWeights:
    """What makes the layer inputs of these layers, side by side."""

    layers: range
    table: Matrix
    projection: Matrix
    norm: Vector


@dataclass(frozen=True)
class Weights:
    embedding: Matrix | None  # on the first stage
    layers: dict[int, LayerWeights]  # by their numbers in the whole model
    final_norm: Vector | None  # on the last stage, as the head is
    head: Matrix | None
    inputs: InputWeights | None = None

    def within(self, layers: range, num_layers: int) -> "Weights":
        """The part that a stage with these layers can still use."""
        own = {i: weights for i, weights in self.layers.items() if i in layers}
        end = (self.final_norm, self.head) if layers.stop == num_layers else (None, None)
        inputs = self.inputs if self.inputs and self.inputs.layers == layers else None
        return Weights(self.embedding if layers.start == 0 else None, own, *end, inputs)


_NOTHING = Weights(None, {}, None, None)
_PLAIN_VECTORS = (
    *("attn_norm", "q_norm", "k_norm", "sinks", "output_norm", "attn_post_norm"),
    *("mlp_norm", "shared_post_norm", "router_norm", "experts_norm", "expert_scales"),
    *("experts_post_norm", "mlp_post_norm", "input_post_norm"),
)
_PLAIN_MATRICES = (
    *("output_gate", "o", "router", "shared_router"),
    *("down", "input_gate", "input_down"),
)


def load_weights(
    checkpoint: Checkpoint,
    layers: range,
    kernels: Kernels,
    on_progress: Callable[[int], None],
    kept: Weights = _NOTHING,
) -> Weights:
    """Read those of these layers' tensors that `kept` lacks. `on_progress` hears the bytes read."""
    tensors, spec = checkpoint.tensors_of(layers), checkpoint.spec
    reader = _Reader(tensors, kernels, on_progress)

    def table(name: str) -> Matrix | None:
        return reader.matrix(name) if name in tensors else None

    is_shared = tensors.get("head") == tensors.get("embedding")
    embedding = kept.embedding or (kept.head if is_shared else None) or table("embedding")
    loaded = {i: kept.layers.get(i) or _load_layer(reader, spec, i) for i in layers}
    inputs = kept.within(layers, spec.num_layers).inputs
    if spec.layer_input_size and inputs is None:
        inputs = _load_inputs(reader, layers)
    head = embedding if is_shared else kept.head or table("head")
    final_norm = reader.vector("final_norm") if "final_norm" in tensors else None
    return Weights(embedding, loaded, final_norm, head, inputs)


class _Reader:
    """Reads tensors by name, and counts their bytes."""

    def __init__(
        self, tensors: Mapping[str, Tensor], kernels: Kernels, on_progress: Callable[[int], None]
    ) -> None:
        self.tensors, self.kernels = tensors, kernels
        self._on_progress, self._loaded_bytes = on_progress, 0

    def count(self, *names: str) -> None:
        self._loaded_bytes += sum(self.tensors[name].num_bytes for name in names)
        self._on_progress(self._loaded_bytes)

    def floats(self, name: str) -> np.ndarray:
        self.count(name)
        return self.tensors[name].read_floats()

    def vector(self, name: str) -> Vector:
        return self.kernels.vector(self.floats(name))

    def matrix(self, *names: str) -> Matrix:
        return self.matrices([names])[0]

    def matrices(self, groups: Sequence[Sequence[str]]) -> list[Matrix]:
        """One for each group of names, whose tensors are stacked."""
        runs = [[(name, range(self.tensors[name].shape[0])) for name in names] for names in groups]
        loaded = []
        for names, matrix in zip(groups, self.kernels.matrices([*map(self._source, runs)])):
            loaded.append(matrix)
            self.count_matrices(*names)
        return loaded

    def stack(self, runs: Sequence[tuple[str, range]]) -> Matrix:
        """One matrix out of runs of rows. The caller counts their bytes."""
        return self.kernels.matrix(*self._source(runs))

    def count_matrices(self, *names: str) -> None:
        self.count(*names, *(f"{name}.bias" for name in names if f"{name}.bias" in self.tensors))

    def _source(self, runs: Sequence[tuple[str, range]]) -> MatrixSource:
        """Each run comes with its share of its tensor's bias."""
        parts, biases = [], []
        for name, rows in runs:
            tensor, bias = self.tensors[name], self.tensors.get(f"{name}.bias")
            is_whole = len(rows) == tensor.shape[0]
            parts.append(tensor if is_whole else tensor.rows(rows.start, rows.stop))
            biases.append(bias.read_floats()[rows] if bias else np.zeros(len(rows), np.float32))
        has_bias = any(f"{name}.bias" in self.tensors for name, _ in runs)
        return parts, np.concatenate(biases) if has_bias else None


def _load_layer(reader: _Reader, spec: ModelSpec, layer: int) -> LayerWeights:
    own, attention, mlp = f"{layer}.", spec.attention[layer], spec.mlps[layer]
    vectors = {n: reader.vector(own + n) for n in _PLAIN_VECTORS if own + n in reader.tensors}
    if isinstance(attention, Recurrence):
        matrices = {"qkv": reader.matrix(f"{own}qkv", f"{own}strength", f"{own}decay")}
        taps = reader.floats(f"{own}conv").reshape(-1, attention.conv_size).T
        vectors["taps"] = reader.kernels.vector(taps.flatten())
        vectors["rates"] = reader.kernels.vector(-np.exp(reader.floats(f"{own}log_rates")))
    else:
        matrices = _load_queries_keys_and_values(reader, own, attention)
        if attention.norms_values:
            vectors["v_norm"] = reader.kernels.vector(np.ones(attention.head_size, np.float32))
    if mlp.dense:
        matrices["gate_up"] = reader.matrix(f"{own}gate", f"{own}up")
    matrices |= {n: reader.matrix(own + n) for n in _PLAIN_MATRICES if own + n in reader.tensors}
    experts = [own + prefix for prefix in mlp.expert_prefixes]
    return LayerWeights(
        vectors,
        matrices,
        gate_ups=reader.matrices([(f"{expert}gate", f"{expert}up") for expert in experts]),
        downs=reader.matrices([(f"{expert}down",) for expert in experts]),
        scale=float(reader.floats(f"{own}scale")[0]) if spec.has_layer_scales else None,
    )


def _load_queries_keys_and_values(
    reader: _Reader, own: str, attention: Attention
) -> dict[str, Matrix]:
    q, *others = [own + name for name in ("qkv" if attention.kv_source is None else "q")]
    if not attention.is_gated:
        return {"qkv": reader.matrix(q, *others)}
    size = attention.head_size
    runs = [(q, range(at, at + size)) for at in range(0, 2 * attention.q_width, size)]
    whole = [(name, range(attention.kv_width)) for name in others]
    matrices = {"qkv": reader.stack(runs[::2] + whole), "output_gate": reader.stack(runs[1::2])}
    reader.count_matrices(q, *others)
    return matrices


def _load_inputs(reader: _Reader, layers: range) -> InputWeights:
    tables, projections, norms = (
        [f"{layer}.input_{part}" for layer in layers] for part in ("table", "projection", "norm")
    )
    table = reader.kernels.matrix([join_columns([reader.tensors[name] for name in tables])], None)
    reader.count(*tables, *norms[1:])  # every layer's norm is the same tensor
    return InputWeights(layers, table, reader.matrix(*projections), reader.vector(norms[0]))
