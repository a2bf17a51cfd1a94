"""From a model's headers, the settings and the nodes to a plan. No weight is read."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cluster.pipeline import Node
from coordinator.planning.host_experts import (
    fewest_cards_first,
    share_of_experts,
    with_host_experts,
)
from coordinator.planning.needs import Needs, StoreNeeds
from coordinator.planning.numa import wants_stage_on_each
from coordinator.planning.room import PoolName, fits, kv_room
from coordinator.planning.shortage import describe_shortage
from coordinator.planning.slots import (
    Place,
    Slot,
    Split,
    cpu_places,
    find_places,
    make_slots,
    over_numa_nodes,
)
from coordinator.planning.split import best_split, layer_ranges
from coordinator.planning.stores import StoreMemory, copy_limits, store_memory, with_copy_limits
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError, describe_bytes
from stages.model.spec import ModelSpec
from stages.step import BLOCK_SIZE, Capacity, blocks_for

USUAL_KV_TOKENS = 32768
_SMALL_CONTEXT = 4096  # GPUs that can hold this much get no help from CPUs
_LEAST_CONTEXT = 256
_GPU_SPARE_BYTES = 256 << 20  # for the graphs and kernels that are built after the rehearsal
_LOCAL_GAIN = 1.8  # the most that memory beside a stage's cores is taken to be worth, in speed


class DoesNotFitError(StagelineError):
    """More memory could mend it."""


@dataclass(frozen=True)
class Plan:
    split: Split
    needs: Needs
    chunk: int
    max_rows: int
    context: int
    num_blocks: int
    notes: tuple[str, ...] = ()  # what the user should hear, one line each

    @property
    def kv_tokens(self) -> int:
        return self.num_blocks * BLOCK_SIZE

    @property
    def longest_sequence(self) -> int:
        """In tokens. No move makes it shorter."""
        return min(self.context, self.kv_tokens)

    @property
    def slots(self) -> list[Slot]:
        return [slot for slot, _ in self.split]

    @property
    def addresses(self) -> set[str]:
        return {slot.placement.node.address for slot in self.slots}

    @property
    def has_gpus(self) -> bool:
        return any(slot.kind == "cuda" for slot in self.slots)

    @property
    def has_mtp(self) -> bool:
        """Whether its last stage holds a multi-token head."""
        return self.needs.has_mtp

    def beside(self, node: Node) -> Node:
        """As busy as these stages make it, which a survey does not show before they hold cores."""
        own = (slot.placement for slot in self.slots if slot.placement.node.id == node.id)
        return replace(node, is_busy=node.is_busy or any(each.uses_cores for each in own))

    def as_held(self, checkpoint: Checkpoint) -> Checkpoint:
        """Without a multi-token head, if this plan has left it out."""
        return checkpoint if self.has_mtp else checkpoint.without_mtp()

    @property
    def capacity(self) -> Capacity:
        return self.needs.capacity(self.num_blocks)

    def memory(self, stage: int) -> tuple[int, int, int]:
        """On its device: bytes of weights, of KV, and of everything else."""
        (slot, layers), needs = self.split[stage], self.needs
        cell = (layers.start, layers.stop)
        kv_bytes = needs.kv_bytes(self.capacity)[cell]
        other_bytes = needs.working_bytes[cell] + slot.process_bytes
        weight_bytes = needs.weight_bytes[cell]
        if slot.host:
            weight_bytes -= needs.experts.weight_bytes[cell]
            other_bytes -= needs.experts.card_bytes[cell] - needs.experts.weight_bytes[cell]
        return int(weight_bytes), int(kv_bytes), int(other_bytes)

    def copy_limit(self, index: int) -> int:
        """The most main memory for copies of this stage's finished pages, if it needs any."""
        return copy_limits(self.needs, self.split)[index]

    def store_memory(self) -> dict[str, StoreMemory]:
        """By node id, what the KV store takes of main memory when it is full."""
        return store_memory(self.needs, self.split, self.needs.kv_bytes(self.capacity))

    def host_memory(self, stage: int) -> tuple[int, int, int]:
        """As `memory`, what a GPU stage takes of main memory for its experts."""
        slot, layers = self.split[stage]
        if slot.host is None:
            return 0, 0, 0
        experts, cell = self.needs.experts, (layers.start, layers.stop)
        other_bytes = experts.host_bytes[cell] - experts.weight_bytes[cell]
        return int(experts.weight_bytes[cell]), 0, int(other_bytes + slot.host.process_bytes)

    def disk_bytes(self, stage: int) -> int:
        """Of the tables that it reads by row, and does not load."""
        layers = self.split[stage][1]
        return int(self.needs.disk_bytes[layers.start, layers.stop])

    def main_memory_bytes(self, stage: int) -> int:
        is_cpu = self.split[stage][0].kind == "cpu"
        return sum(self.memory(stage) if is_cpu else self.host_memory(stage))


def make_plan(
    checkpoint: Checkpoint,
    settings: Settings,
    nodes: Sequence[Node],
    runtime: str,
    shares_gpus: bool,
    adds_cpus: bool = False,
) -> Plan:
    """With `adds_cpus`, the nodes' CPUs may take the layers that their GPUs cannot hold."""
    places = find_places(nodes, settings, shares_gpus)
    if is_spread := wants_stage_on_each(settings) and not _has_cards(places, settings):
        rows = [make_slots(some, settings, runtime) for some in over_numa_nodes(places)]
    else:
        rows = _rows(checkpoint.spec, places, cpu_places(nodes) * adds_cpus, settings, runtime)
    slots = rows[-1]
    is_parallel = runtime == "ray" and (settings.num_stages or len(slots)) > 1
    chunk = settings.chunk or min(_chunk(slot, is_parallel) for slot in slots)
    max_rows = chunk + settings.max_running
    kind = "cuda" if any(slot.kind == "cuda" for slot in slots) else "cpu"  # the larger needs
    store = StoreNeeds.of(settings, runtime)
    needs = Needs(checkpoint, max_rows, kind, chunk, settings.context, store)

    asked = settings.kv_tokens or settings.context
    sizes = [USUAL_KV_TOKENS, _SMALL_CONTEXT, _LEAST_CONTEXT]
    if can_add_cpus(nodes, settings) and not adds_cpus:
        sizes.pop()
    for kv_tokens in [asked] if asked else [min(size, checkpoint.spec.context) for size in sizes]:
        tokens = blocks_for(kv_tokens) * BLOCK_SIZE
        splits = filter(None, (_split(needs, row, settings, tokens) for row in rows))
        if split := _most_local(needs, [*splits]) if is_spread else next(splits, None):
            break
    else:
        raise _does_not_fit(checkpoint, needs, slots, settings, kv_tokens)
    if is_spread and len(split) < len(rows[0]):
        split = _with_idle_numa_nodes(needs, split, settings, runtime, tokens) or split
    split = with_copy_limits(needs, split)
    plan = size_kv(Plan(split, needs, chunk, max_rows, 0, 0), settings, checkpoint.spec.context)
    notes = _link_notes(plan, settings) + _numa_notes(plan) + _copy_notes(plan)
    if adds_cpus and (on_cpus := sum(len(layers) for slot, layers in split if slot.kind == "cpu")):
        notes.append(
            f"The GPUs cannot hold the model, so {on_cpus} layers run on CPUs, more slowly."
        )
    return replace(plan, notes=(*notes, *plan.notes))


def _rows(
    spec: ModelSpec, places: list[Place], cpus: list[Place], settings: Settings, runtime: str
) -> list[list[Slot]]:
    """The slots to choose among. Each row is for when those before it are too small."""
    if not (_has_cards(places, settings) and spec.has_experts and settings.experts_device == "cpu"):
        return [make_slots(places + cpus, settings, runtime)]
    choices = [places] if cpus else fewest_cards_first(places, settings.num_stages or 1)
    rows = (make_slots(some + cpus, settings, runtime) for some in choices)
    return [with_host_experts(row, settings, runtime, share_of_experts(spec)) for row in rows]


def _has_cards(places: Sequence[Place], settings: Settings) -> bool:
    return any(card for _, card in places) or settings.kernels == "cuda"


def can_add_cpus(nodes: Sequence[Node], settings: Settings) -> bool:
    return settings.may_mix_devices and not settings.num_stages and any(node.gpus for node in nodes)


def size_kv(plan: Plan, settings: Settings, trained_context: int) -> Plan:
    """Settle the context and the number of blocks, from the room that the split leaves."""
    most, limiting = min(kv_room(plan.needs, plan.split).values())
    most = max(0, int(most)) // BLOCK_SIZE * BLOCK_SIZE
    name = "kv_tokens" if settings.kv_tokens else "context"
    if (asked := settings.kv_tokens or settings.context or BLOCK_SIZE) > most:
        raise DoesNotFitError(
            f"{name}={asked} does not fit on stage {limiting}; use {name}={most} or less."
        )
    context = settings.context or trained_context
    if settings.kv_tokens is not None:
        return replace(plan, context=context, num_blocks=blocks_for(settings.kv_tokens), notes=())
    spare = usual_kv_tokens(plan.needs, plan.split)
    notes = []
    if settings.context is None and context > spare:
        context = min(context, most, max(spare // BLOCK_SIZE * BLOCK_SIZE, _LEAST_CONTEXT))
    if settings.context is None and context < trained_context:
        notes.append(
            f"The context is {context} tokens, not the model's {trained_context}, to fit on stage "
            f"{limiting}. The context setting can ask for more."
        )
    # The prefix cache fills whatever it is given, and a CPU's memory has other users.
    has_cpu = any(slot.kind == "cpu" for slot in plan.slots)
    wanted = USUAL_KV_TOKENS if has_cpu else context * settings.max_running
    num_blocks = max(blocks_for(context), min(spare, wanted) // BLOCK_SIZE)
    return replace(plan, context=context, num_blocks=num_blocks, notes=tuple(notes))


def with_free_memory(plan: Plan, free_bytes: Sequence[int]) -> Plan:
    """The plan with each GPU's memory corrected, from what is free once its stages have run."""
    held: dict[object, int] = {}
    for stage, (slot, _) in enumerate(plan.split):
        weight_bytes, _, other_bytes = plan.memory(stage)
        held[slot.pool] = held.get(slot.pool, 0) + weight_bytes + other_bytes
    split = []
    for (slot, layers), free in zip(plan.split, free_bytes):
        if slot.kind == "cuda" and not slot.is_declared:
            slot = replace(slot, pool_bytes=free + held[slot.pool] - _GPU_SPARE_BYTES)
        split.append((slot, layers))
    return replace(plan, split=split)


def _chunk(slot: Slot, is_parallel: bool) -> int:
    """The most that buffers are made for. Within it, `Budget` sizes each chunk."""
    if slot.host:
        return 512  # the cores set the pace, but each expert sees only a few of the tokens
    if slot.kind == "cuda":
        return 1024 if is_parallel else 2048
    return 256


def usual_kv_tokens(needs: Needs, split: Split) -> int:
    """How much of the room KV takes by default."""

    def share(pool: PoolName, slot: Slot) -> float:
        return 1 if slot.is_declared else 0.5 if pool[1] is None else 0.9

    rooms = kv_room(needs, split).items()
    return int(min(room * share(pool, split[stage][0]) for pool, (room, stage) in rooms))


def _split(needs: Needs, slots: Sequence[Slot], settings: Settings, kv_tokens: int) -> Split | None:
    if settings.layers is None:
        may_reorder = not (settings.is_by_hand or settings.memory)
        return best_split(needs, slots, kv_tokens, settings.goal, settings.num_stages, may_reorder)
    split = list(zip(slots, layer_ranges(settings.layers)))
    return split if fits(needs, split, kv_tokens) else None


def _most_local(needs: Needs, splits: Sequence[Split]) -> Split | None:
    """The first, unless its layers divide so unevenly that many cores would wait for a few."""
    slowest_s = [_slowest_token_s(needs, split) for split in splits]
    good = (own for own, s in zip(splits, slowest_s) if s <= _LOCAL_GAIN * min(slowest_s))
    return next(good, None)


def _slowest_token_s(needs: Needs, split: Split) -> float:
    """Of a prompt, on any stage."""
    return float(max(needs.layer_work[r.start, r.stop] * slot.speed.prefill for slot, r in split))


def _with_idle_numa_nodes(
    needs: Needs, split: Split, settings: Settings, runtime: str, kv_tokens: int
) -> Split | None:
    """Those that got no layer go to their machine's other stages."""
    placements = [slot.placement for slot, _ in split]
    if not any(each.binding for each in placements):
        return None
    slots = make_slots([(each.node, None) for each in placements], settings, runtime)
    return best_split(needs, slots, kv_tokens, settings.goal, len(slots), may_reorder=True)


def _does_not_fit(
    checkpoint: Checkpoint, needs: Needs, slots: Sequence[Slot], settings: Settings, kv_tokens: int
) -> DoesNotFitError:
    def fails(num_blocks: int) -> bool:
        return _split(needs, slots, settings, num_blocks * BLOCK_SIZE) is None

    if most := BLOCK_SIZE * bisect_left(
        range(1, min(blocks_for(kv_tokens), 1 << 40)), True, key=fails
    ):
        name = "kv_tokens" if settings.kv_tokens else "context"
        copies = " with kv_copies=2" * (settings.kv_copies > 1)
        return DoesNotFitError(
            f"{name}={kv_tokens} needs more memory than is free{copies}; use {name}={most} or less."
        )
    kv_tokens = min(kv_tokens, _LEAST_CONTEXT)
    return DoesNotFitError(describe_shortage(checkpoint, needs, slots, settings, kv_tokens))


def _numa_notes(plan: Plan) -> list[str]:
    return [
        f"Stage {index} needs {describe_bytes(needed)}, and has {describe_bytes(slot.numa_bytes)} "
        "free beside its cores. The rest will lie on other NUMA nodes, which is slower."
        for index, slot in enumerate(plan.slots)
        if slot.numa_bytes is not None and (needed := sum(plan.memory(index))) > slot.numa_bytes
    ]


def _copy_notes(plan: Plan) -> list[str]:
    if plan.needs.store.num_copies == 1 or len(plan.store_memory()) > 1:
        return []
    return [
        "kv_copies=2 changes nothing here: every stage is on one node, so no other can hold the "
        "copy. Spread the stages over two nodes, or set kv_store to keep KV on disk."
    ]


def _link_notes(plan: Plan, settings: Settings) -> list[str]:
    token_s = _slowest_token_s(plan.needs, plan.split)
    for (before, _), (after, layers) in zip(plan.split, plan.split[1:]):
        first, second = before.placement.node, after.placement.node
        if first.id != second.id and first.link and second.link and second.speeds:
            bytes_per_s = min(first.link.bytes_per_s, second.link.bytes_per_s)
            rate = bytes_per_s / plan.needs.link_bytes[layers.start]
            if rate * token_s < 1:
                hint = " On a trusted network, link_security='off' is faster."
                return [
                    f"The link from {first.address} to {second.address} holds prefill back, to "
                    f"about {rate:,.0f} tokens/s.{hint * (settings.link_security != 'off')}"
                ]
    return []
