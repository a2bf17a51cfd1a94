"""What any run of layers needs in memory and arithmetic, from headers alone."""

from collections.abc import Callable, Iterable

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import HEAD_ROWS
from stages.model.spec import ModelSpec

_QUANTISED_INPUT = 1.375  # bytes for each activation that meets quantised weights


class Needs:
    """Each table is indexed [start, stop], for a stage with the layers in range(start, stop)."""

    def __init__(self, checkpoint: Checkpoint, max_rows: int = 0, kind: str = "cpu") -> None:
        spec, tensors = checkpoint.spec, checkpoint.tensors
        self.num_layers = spec.num_layers
        layers = range(spec.num_layers)
        layer_bytes = [0] * spec.num_layers
        for name, tensor in tensors.items():
            if name[0].isdigit():
                layer_bytes[int(name.partition(".")[0])] += tensor.num_bytes
        self.weight_bytes = _between(layer_bytes)
        self.weight_bytes[0] += tensors["embedding"].num_bytes
        self.weight_bytes[:, -1] += tensors["head"].num_bytes + tensors["final_norm"].num_bytes
        if tensors["head"] == tensors["embedding"]:
            self.weight_bytes[0, -1] -= tensors["head"].num_bytes
        self.kv_bytes_per_token = _between(checkpoint.kv_bytes_per_token(i) for i in layers)
        row_bytes = max(_row_bytes(spec, layer) for layer in layers)
        self.working_bytes = np.full_like(self.weight_bytes, max_rows * row_bytes)
        self.working_bytes[:, -1] += (
            4 * HEAD_ROWS[kind] + 20
        ) * spec.vocab_size  # logits and sampler
        self.layer_work = _between(map(spec.layer_work, layers))
        self.head_work = np.zeros_like(self.layer_work)
        self.head_work[:, -1] = spec.vocab_size * spec.hidden_size

    def total_bytes(self, kv_tokens: int) -> np.ndarray:
        return self.weight_bytes + self.working_bytes + self.kv_bytes_per_token * float(kv_tokens)


def token_cost(spec: ModelSpec) -> Callable[[int, int], float]:
    """The multiplications for so many tokens, from a given position on."""
    products = sum(map(spec.layer_work, range(spec.num_layers)))
    per_key = sum(2 * attention.q_width for attention in spec.attention if not attention.window)
    return lambda count, start: count * (products + per_key * (start + count / 2))


def _between(amounts: Iterable[int]) -> np.ndarray:
    sums = np.cumsum([0, *amounts], dtype=np.float64)
    return sums[None, :] - sums[:, None]


def _row_bytes(spec: ModelSpec, layer: int) -> float:
    """The decoder's buffers, for one token of a Step."""
    attention, mlp, hidden = spec.attention[layer], spec.mlps[layer], spec.hidden_size
    chosen = mlp.experts.num_chosen if mlp.experts else 1
    floats = 4 * hidden + 2 * attention.q_width + 2 * attention.kv_width + 3 * chosen * mlp.size
    if mlp.experts:
        floats += chosen * hidden + mlp.experts.count
    return 4 * floats + _QUANTISED_INPUT * (hidden + attention.q_width + chosen * mlp.size)
