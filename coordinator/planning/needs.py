"""What any run of layers needs in memory and arithmetic, from headers alone."""

from collections.abc import Callable, Iterable

import numpy as np

from coordinator.scheduler.kv_manager import most_window_blocks
from coordinator.scheduler.step_size import StepSize
from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import HEAD_ROWS
from stages.kernels.sizes import held_bytes
from stages.model.spec import Attention, ModelSpec, Recurrence
from stages.step import BLOCK_SIZE, Capacity
from stages.tensors.tensor import Tensor

_QUANTISED_INPUT = 1.375  # bytes for each activation that meets quantised weights
_WINDOWS_PER_CONTEXT = 3  # one to read, one to fill, and one for the prefix cache
_LEAST_WINDOW_SHARE = 1 / 6  # requests shorter than the window need these blocks for every token
_TOKENS_PER_STATE, _LEAST_STATES = 1024, 4


class Needs:
    """Each table is indexed [start, stop], for a stage with the layers in range(start, stop)."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        max_rows: int = 0,
        kind: str = "cpu",
        chunk: int = 0,
        context: int | None = None,
    ) -> None:
        spec = checkpoint.spec
        self.num_layers = spec.num_layers
        self.cuts = spec.cuts  # the layers that a later stage may begin with
        layers = range(spec.num_layers)
        self.weight_bytes = _tensor_bytes(checkpoint, lambda tensor: tensor.num_bytes)
        repacked_bytes = _tensor_bytes(checkpoint, lambda t: held_bytes(kind, t.type, t.shape))
        self.growth_bytes = repacked_bytes - self.weight_bytes  # part of the working bytes
        self._count_kv(checkpoint, chunk, context or spec.context)
        input_bytes = _between(8 * spec.layer_input_size for _ in layers)  # in two buffers
        self.working_bytes = self.growth_bytes + max_rows * (_row_bytes(spec) + input_bytes)
        sampling_bytes = (4 * HEAD_ROWS[kind] + 20) * spec.vocab_size  # logits and sampler
        self.working_bytes[:, -1] += sampling_bytes
        self.layer_work = _between(map(spec.layer_work, layers))
        self.head_work = np.zeros_like(self.layer_work)
        self.head_work[:, -1] = spec.vocab_size * spec.hidden_size

    def total_bytes(self, kv_tokens: int) -> np.ndarray:
        """At most, for that much KV."""
        kv_bytes = self.least_kv_bytes + self.kv_bytes_per_token * float(kv_tokens)
        return self.weight_bytes + self.working_bytes + kv_bytes

    def capacity(self, num_blocks: int) -> Capacity:
        """The window blocks and state slots that go with so many ordinary blocks."""
        num_window = max(int(num_blocks * self._window_share), self._least.num_window_blocks)
        num_states = self._least.num_states + num_blocks * BLOCK_SIZE // _TOKENS_PER_STATE
        has_states = self._least.num_states > 0
        return Capacity(num_blocks, min(num_window, num_blocks), num_states * has_states)

    def kv_bytes(self, capacity: Capacity) -> np.ndarray:
        return np.tensordot(capacity, self._unit_bytes, 1)

    def _count_kv(self, checkpoint: Checkpoint, chunk: int, context: int) -> None:
        spec, layers = checkpoint.spec, range(self.num_layers)
        sizes = [(BLOCK_SIZE * checkpoint.kv_bytes_per_token(i), spec.window_of(i)) for i in layers]
        full = _between(0 if window else size for size, window in sizes)
        sliding = _between(size if window else 0 for size, window in sizes)
        states = _between(map(checkpoint.state_bytes, layers))
        self._unit_bytes = np.stack([full, sliding, states])
        self._window_share, num_window = 0.0, 0
        if spec.window:
            share = max(_WINDOWS_PER_CONTEXT * spec.window / context, _LEAST_WINDOW_SHARE)
            self._window_share, num_window = min(share, 1), most_window_blocks(spec.window, chunk)
        self._least = Capacity(0, num_window, _LEAST_STATES * spec.is_recurrent)
        # At a share of 1, window blocks are as many as the others, and `per_block` has them all.
        num_apart = num_window if self._window_share < 1 else 0
        self.least_kv_bytes = self.kv_bytes(self._least._replace(num_window_blocks=num_apart))
        per_block = full + sliding * self._window_share
        self.kv_bytes_per_token = per_block / BLOCK_SIZE + states / _TOKENS_PER_STATE


def guess_rates(spec: ModelSpec, tokens_per_read: float) -> StepSize:
    """A Step's time before any has been timed, in the proportions of its multiplications.

    A device computes `tokens_per_read` tokens in the time that it takes to read its weights.
    """
    layers = range(spec.num_layers)
    token = sum(map(spec.layer_work, layers))
    pair = sum(2 * a.q_width for a in spec.attention if isinstance(a, Attention) and not a.window)
    head = spec.vocab_size * spec.hidden_size
    return StepSize(*(1e-11 * work for work in (token * tokens_per_read, token, pair, pair, head)))


def _between(amounts: Iterable[int]) -> np.ndarray:
    sums = np.cumsum([0, *amounts], dtype=np.float64)
    return sums[None, :] - sums[:, None]


def _tensor_bytes(checkpoint: Checkpoint, size: Callable[[Tensor], int]) -> np.ndarray:
    tensors, layer_bytes = checkpoint.tensors, [0] * checkpoint.spec.num_layers
    for name, tensor in tensors.items():
        if name[0].isdigit():
            layer_bytes[int(name.partition(".")[0])] += size(tensor)
    table = _between(layer_bytes)
    table[0] += size(tensors["embedding"])
    table[:, -1] += size(tensors["head"]) + size(tensors["final_norm"])
    if tensors["head"] == tensors["embedding"]:
        table[0, -1] -= size(tensors["head"])
    return table


def _row_bytes(spec: ModelSpec) -> float:
    """The decoder's buffers, for one token of a Step. Layers share those of the same width."""
    hidden = spec.hidden_size
    floats = 2 * hidden + 2 * spec.hidden_width + 2 * spec.layer_input_size
    floats += hidden if spec.layer_input_size else 0  # the embedding is kept
    widths: dict[tuple[str, int], float] = {}  # the floats, by purpose and width
    quantised = {hidden}
    for mixer in spec.attention:
        widths["in", mixer.input_width] = mixer.input_width
        widths["out", mixer.output_width] = mixer.output_width * (1 + mixer.is_gated)
        quantised.add(mixer.output_width)
        if isinstance(mixer, Recurrence):
            widths["convolved", mixer.conv_width] = mixer.conv_width
    for mlp in set(spec.mlps):
        if mlp.dense:
            widths["dense", mlp.dense.size] = 3 * mlp.dense.size
            quantised.add(mlp.dense.size)
        if mlp.experts:
            chosen, num_sums = mlp.experts.num_chosen, 2 if mlp.shared else 0
            own = chosen * (3 * mlp.size + hidden) + num_sums * hidden
            widths["experts", mlp.size] = own + mlp.experts.count
            quantised.add(chosen * mlp.size)
    return 4 * (floats + sum(widths.values())) + _QUANTISED_INPUT * sum(quantised)
