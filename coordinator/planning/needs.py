"""What any run of layers needs in memory and arithmetic, from headers alone."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cluster.pipeline import Placement
from coordinator.scheduler.step_size import StepSize
from coordinator.scheduler.window_manager import most_window_blocks
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import HEAD_ROWS
from stages.kernels.sizes import held_bytes
from stages.model.mlp import Mlp
from stages.model.mtp.head import MAX_CHAINS, MAX_ROWS
from stages.model.mtp.hidden_rows import NUM_RECENT
from stages.model.part import Cost
from stages.model.spec import MTP, ModelSpec
from stages.model.workspace import Workspace
from stages.step import BLOCK_SIZE, Addressing, Capacity
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import F32, WeightType

_QUANTISED_INPUT = 2  # bytes for each activation that meets quantised weights
_WINDOWS_PER_CONTEXT = 3  # one to read, one to fill, and one for the prefix cache
_LEAST_WINDOW_SHARE = 1 / 6  # requests shorter than the window need these blocks for every token
_TOKENS_PER_SLOT, _LEAST_SLOTS = 1024, 4
_KEEPER_BYTES = 100 << 20


class StoreNeeds(NamedTuple):
    """Which of the KV store's parts are in main memory."""

    keeper_bytes: int = 0  # on each node
    has_shelves: bool = False  # for finished pages
    num_copies: int = 1

    @classmethod
    def of(cls, settings: Settings, runtime: str) -> "StoreNeeds":
        is_ray = runtime == "ray"
        has_shelves = settings.prefix_cache and (is_ray or bool(settings.kv_store))
        return cls(_KEEPER_BYTES * is_ray, has_shelves, settings.kv_copies)


class Needs:
    """Each table is indexed [start, stop], for a stage with the layers in range(start, stop)."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        max_rows: int = 0,
        kind: str = "cpu",
        chunk: int = 0,
        context: int | None = None,
        store: StoreNeeds | None = None,
    ) -> None:
        spec, self.store = checkpoint.spec, store or StoreNeeds()
        self._sizes, self._lengths = (checkpoint, max_rows, kind), (chunk, context)
        self.num_layers, self.has_mtp = spec.num_layers, spec.mtp is not None
        self.cuts = spec.cuts  # the layers that a later stage may begin with
        layers = range(spec.num_layers)
        self.weight_bytes = _tensor_bytes(checkpoint, lambda tensor: tensor.num_bytes)
        self.disk_bytes = _disk_bytes(checkpoint)  # of tables, which take no memory
        cuts = range(spec.num_layers + 1)
        self.link_bytes = 4 * np.array([*map(spec.hidden_width, cuts)])  # for a token, by cut
        repacked_bytes = _tensor_bytes(checkpoint, lambda t: held_bytes(kind, t.type, t.shape))
        repacked_bytes += _between(map(checkpoint.added_bytes, layers))
        self.growth_bytes = repacked_bytes - self.weight_bytes  # part of the working bytes
        self._count_kv(checkpoint, chunk, context or spec.context)
        # A Step's rows as they arrive and as they leave. Those that are carried have a buffer and
        # a copy of it, and one more where they are made.
        passing_bytes = self.link_bytes[:, None] + self.link_bytes[None, :]
        passing_bytes += [[4 * (2 + (cut == 0)) * spec.carried_width(cut)] for cut in cuts]
        self.working_bytes = self.growth_bytes + max_rows * (_row_bytes(spec) + passing_bytes)
        sampling_bytes = (4 * HEAD_ROWS[kind] + 20) * spec.vocab_size  # logits and sampler
        self.working_bytes[:, -1] += sampling_bytes
        self.layer_work = _between(map(spec.layer_work, layers))
        self.head_work = np.zeros_like(self.layer_work)
        self.head_work[:, -1] = spec.vocab_size * spec.hidden_size
        if head := spec.mtp:  # under load it guesses nothing, and only keeps its KV up
            self.working_bytes[:, -1] += _mtp_working_bytes(head, checkpoint.kv_type, max_rows)
            self.layer_work[:-1, -1] += sum(part.cost(head).work for part in head.mixing_parts(0))

    @cached_property
    def experts(self) -> "ExpertNeeds":
        return ExpertNeeds(*self._sizes)

    def without_mtp(self) -> "Needs":
        checkpoint, max_rows, kind = self._sizes
        return Needs(checkpoint.without_mtp(), max_rows, kind, *self._lengths, self.store)

    def total_bytes(self, kv_tokens: int) -> np.ndarray:
        """At most, for that much KV."""
        return self.weight_bytes + self.working_bytes + self.most_kv_bytes(kv_tokens)

    def most_kv_bytes(self, kv_tokens: int) -> np.ndarray:
        return self.least_kv_bytes + self.kv_bytes_per_token * float(kv_tokens)

    def capacity(self, num_blocks: int) -> Capacity:
        """The window blocks and state slots that go with so many ordinary blocks."""
        num_window = max(int(num_blocks * self._window_share), self._least.num_window_blocks)
        num_slots = self._least.num_slots + num_blocks * BLOCK_SIZE // _TOKENS_PER_SLOT
        has_slots = self._least.num_slots > 0
        return Capacity(num_blocks, min(num_window, num_blocks), num_slots * has_slots)

    def kv_bytes(self, capacity: Capacity) -> np.ndarray:
        return np.tensordot(capacity, self._unit_bytes, 1)

    def _count_kv(self, checkpoint: Checkpoint, chunk: int, context: int) -> None:
        spec, layers = checkpoint.spec, range(self.num_layers)
        self._unit_bytes = np.stack(
            [_between(checkpoint.page_bytes(i, pool) for i in layers) for pool in Addressing]
        )
        block_bytes, window_bytes, slot_bytes = self._unit_bytes
        self._window_share, num_window = 0.0, 0
        if spec.window:
            share = max(_WINDOWS_PER_CONTEXT * spec.window / context, _LEAST_WINDOW_SHARE)
            self._window_share, num_window = min(share, 1), most_window_blocks(spec.window, chunk)
        self._least = Capacity(0, num_window, _LEAST_SLOTS * spec.has_slots)
        # At a share of 1, window blocks are as many as the others, and `per_block` has them all.
        num_apart = num_window if self._window_share < 1 else 0
        self.least_kv_bytes = self.kv_bytes(self._least._replace(num_window_blocks=num_apart))
        per_block = block_bytes + window_bytes * self._window_share
        self.kv_bytes_per_token = per_block / BLOCK_SIZE + slot_bytes / _TOKENS_PER_SLOT


class ExpertNeeds:
    """What moves when a GPU stage keeps its routed experts in main memory. Tables as in `Needs`."""

    def __init__(self, checkpoint: Checkpoint, max_rows: int, kind: str) -> None:
        def tensors_of(layer: object, mlp: Mlp) -> list[Tensor]:
            names = (f"{layer}.{p}{n}" for p in mlp.expert_prefixes for n in ("gate", "up", "down"))
            found = (checkpoint.tensors.get(name + end) for name in names for end in ("", ".bias"))
            return [tensor for tensor in found if tensor]

        spec = checkpoint.spec
        by_layer = [tensors_of(layer, mlp) for layer, mlp in enumerate(spec.mlps)]
        if spec.mtp:
            by_layer[-1] += tensors_of(f"{MTP}0", spec.mtp.mlps[0])

        def table(size: Callable[[Tensor], int]) -> np.ndarray:
            return _between(sum(map(size, tensors)) for tensors in by_layer)

        self.weight_bytes = table(lambda tensor: tensor.num_bytes)
        self.card_bytes = table(lambda t: held_bytes(kind, t.type, t.shape))  # which it is spared
        row_bytes = max(_host_row_bytes(spec, mlp) for mlp in spec.mlps)
        self.host_bytes = table(lambda t: held_bytes("cpu", t.type, t.shape))  # with their buffers
        self.host_bytes += (self.weight_bytes > 0) * max_rows * row_bytes
        if head := spec.mtp:
            self.host_bytes[:, -1] += min(max_rows, MAX_ROWS) * _host_row_bytes(head, head.mlps[0])


def tokens_per_read(placement: Placement) -> int:
    """That a device which has not been timed is taken to compute while it reads its weights."""
    return 3 * placement.threads if placement.uses_cores else 150


def guess_rates(spec: ModelSpec, tokens_per_read: float, cuts: Iterable[int] = ()) -> StepSize:
    """A Step's time before any has been timed, in the proportions of its multiplications.

    A device computes `tokens_per_read` tokens in the time that it takes to read its weights.
    At each cut, a token's row is copied out of one stage and into the next.
    """
    weights = sum(cost.work for cost in _costs(spec))
    token = weights + 2 * 4 * sum(map(spec.hidden_width, cuts)) * tokens_per_read
    pair = sum(cost.work_per_key for cost in _costs(spec))
    head = spec.vocab_size * spec.hidden_size
    slots = (state for _, state in spec.states if state.addressing is Addressing.SLOT)
    copy = 2 * sum(state.page_bytes(F32) for state in slots)  # as if each byte were a weight
    experts = sum(mlp.chosen_work(spec) for mlp in spec.mlps)
    reads = (copy * tokens_per_read, experts * tokens_per_read)
    works = (weights * tokens_per_read, token, pair, pair, head, *reads)
    return StepSize(*(1e-11 * work for work in works))


def head_share(spec: ModelSpec) -> float | None:
    """The work of a multi-token head's guess, against that of one of the model's tokens."""
    if spec.mtp is None:
        return None
    logits = spec.vocab_size * spec.hidden_size
    guess, token = (sum(cost.work for cost in _costs(own)) + logits for own in (spec.mtp, spec))
    return guess / token


def expert_share(spec: ModelSpec) -> float:
    """Of a layer's experts, those that one token chooses. It is 1 in a dense model."""
    return min((m.experts.num_chosen / m.experts.count for m in spec.mlps if m.experts), default=1)


def _between(amounts: Iterable[int]) -> np.ndarray:
    sums = np.cumsum([0, *amounts], dtype=np.float64)
    return sums[None, :] - sums[:, None]


def _tensor_bytes(checkpoint: Checkpoint, size: Callable[[Tensor], int]) -> np.ndarray:
    """Of those that are loaded."""
    tensors, on_disk = checkpoint.tensors, checkpoint.spec.tables
    table = _by_reader(
        checkpoint.spec, {n: size(t) for n, t in tensors.items() if n not in on_disk}
    )
    for name in ("head", f"{MTP}embedding"):
        if tensors.get(name) == tensors["embedding"]:
            table[0, -1] -= size(tensors[name])
    return table


def _disk_bytes(checkpoint: Checkpoint) -> np.ndarray:
    spec = checkpoint.spec
    return _by_reader(spec, {name: checkpoint.tensors[name].stored_bytes for name in spec.tables})


def _by_reader(spec: ModelSpec, sizes: Mapping[str, int]) -> np.ndarray:
    """From tensors' sizes by name."""
    layer_bytes = [0] * spec.num_layers
    for name, size in sizes.items():
        layer_bytes[spec.reading_layer(name)] += size
    return _between(layer_bytes)


def _row_bytes(spec: ModelSpec) -> float:
    """The decoder's buffers, for one token of a Step. Layers share those of the same width."""
    buffers: dict[tuple[str, int], int] = {}
    input_widths = {spec.hidden_size}
    for cost in _costs(spec):
        buffers |= cost.buffers
        input_widths.update(cost.input_widths)
    floats = Workspace.own_floats(spec) + sum(buffers.values())
    return 4 * floats + _QUANTISED_INPUT * sum(input_widths)


def _mtp_working_bytes(head: ModelSpec, kv_type: WeightType, max_rows: int) -> float:
    """Its own buffers, the model's hidden rows on their way to it, and its chains' needs."""
    rows = (4 * max_rows + NUM_RECENT) * 4 * head.stream_width
    chain = 4 * head.vocab_size + sum(state.page_bytes(kv_type) for state in head.states_of(0))
    return min(max_rows, MAX_ROWS) * _row_bytes(head) + rows + MAX_CHAINS * chain


def _host_row_bytes(spec: ModelSpec, mlp: Mlp) -> float:
    """The cpu kernels' buffers, and the pinned ones, which torch rounds up to a power of two."""
    if mlp.experts is None:
        return 0
    hidden, chosen = spec.hidden_size, mlp.experts.num_chosen
    floats = chosen * (3 * mlp.size + hidden) + 2 * (2 * hidden + mlp.experts.count)
    routing_bytes = 28 * chosen * spec.num_layers
    return 4 * floats + _QUANTISED_INPUT * (hidden + chosen * mlp.size) + routing_bytes


def _costs(spec: ModelSpec) -> list[Cost]:
    return [cost for layer in range(spec.num_layers) for cost in spec.costs(layer)]
