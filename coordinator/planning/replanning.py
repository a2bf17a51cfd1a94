"""A new plan for a running pipeline that has lost some of its places, or has been offered more."""

import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from cluster.pipeline import Node
from coordinator.planning.fallbacks import with_head_if_cheap
from coordinator.planning.host_experts import fewest_cards_first, with_host_experts
from coordinator.planning.numa import usable_numa_nodes, wants_stage_on_each
from coordinator.planning.planner import DoesNotFitError, Plan, usual_kv_tokens
from coordinator.planning.room import fits
from coordinator.planning.slots import (
    CPU_SLOWDOWN,
    Place,
    Slot,
    Split,
    cpu_places,
    gpu_places,
    make_slots,
)
from coordinator.planning.split import best_split
from coordinator.planning.stores import least_store_bytes, with_copy_limits
from coordinator.settings import Settings
from stages.errors import describe_bytes
from stages.speed import Speed
from stages.step import BLOCK_SIZE, blocks_for


def replan(
    plan: Plan,
    lost: Collection[int],
    spares: Sequence[Node],
    count: int,
    settings: Settings,
    may_drop_mtp: bool = False,
) -> Plan:
    """Aim for `count` stages. Those that stay keep their slots and their order.

    KV may shrink, but still holds the longest request that has been promised. A multi-token head
    that may be dropped gives way as it does at the start.
    """
    if not (may_drop_mtp and plan.has_mtp):
        return _replan(plan, lost, spares, count, settings)
    plain = _replan(replace(plan, needs=plan.needs.without_mtp()), lost, spares, count, settings)
    return with_head_if_cheap(partial(_replan, plan, lost, spares, count, settings), plain)


def _replan(
    plan: Plan, lost: Collection[int], spares: Sequence[Node], count: int, settings: Settings
) -> Plan:
    least = blocks_for(plan.longest_sequence) * BLOCK_SIZE
    row: list[Slot] = []
    for offered in _offers(plan, lost, spares, count, settings):
        places = iter(offered)
        slots = [next(places, None) if i in lost else s for i, s in enumerate(plan.slots)]
        row = [*places, *filter(None, slots)]
        for kv_tokens in (plan.kv_tokens, least):
            rows = [row] if lost else _insertions(offered, plan.slots)
            splits = filter(None, (_split(plan, own, slots, kv_tokens, settings) for own in rows))
            if split := min(splits, key=partial(_disruption, plan), default=None):
                split = with_copy_limits(plan.needs, split)
                spare = usual_kv_tokens(plan.needs, split)
                num_blocks = max(least, min(spare, plan.kv_tokens)) // BLOCK_SIZE
                return replace(plan, split=split, num_blocks=num_blocks, notes=())
    stored = least_store_bytes(plan.needs, row, plan.needs.most_kv_bytes(least)[0, -1])
    needed = describe_bytes(plan.needs.total_bytes(least)[0, -1] + stored)
    memories = [memory for slot in row for memory in (slot, slot.host) if memory]
    free = describe_bytes(sum({memory.pool: memory.pool_bytes for memory in memories}.values()))
    raise DoesNotFitError(f"the model needs {needed}, and the other devices have {free}")


def _insertions(new: list[Slot], kept: list[Slot]) -> Iterator[list[Slot]]:
    """A row for each place between two nodes, and for each end."""
    ids = [None, *(slot.placement.node.id for slot in kept), None]
    for index in range(len(kept) + 1 if new else 1):
        if ids[index] != ids[index + 1]:
            yield [*kept[:index], *new, *kept[index:]]


def _disruption(plan: Plan, split: Split) -> tuple[int, int]:
    """More stages are better. Then, the layers that one which stays must load during the pause."""
    held = {id(slot): layers for slot, layers in plan.split}
    gains = (len({*layers} - {*held.get(id(slot), layers)}) for slot, layers in split)
    return -len(split), max(gains)


def _split(
    plan: Plan, row: list[Slot], slots: list[Slot | None], kv_tokens: int, settings: Settings
) -> Split | None:
    """If every lost place has been filled, no other layer need move."""
    if not row:
        return None
    if row == slots:
        split = [(slot, layers) for slot, (_, layers) in zip(row, plan.split)]
        is_alike = all(_kind(new) == _kind(old) for new, old in zip(row, plan.slots))
        if is_alike and fits(plan.needs, split, kv_tokens):
            return split
    return best_split(plan.needs, row, kv_tokens, settings.goal, None, may_reorder=False)


def _kind(slot: Slot) -> tuple[str, bool]:
    return slot.kind, slot.placement.has_host_experts


def _offers(
    plan: Plan, lost: Collection[int], spares: Sequence[Node], count: int, settings: Settings
) -> Iterator[list[Slot]]:
    """New slots, from the fewest to the most.

    One for each vacancy, then all, then all with their experts in main memory, then CPUs too.
    """
    slots = plan.slots
    model, kept = slots[min(lost, default=0)], [s for i, s in enumerate(slots) if i not in lost]
    taken = {slot.placement.node.id for slot in kept if slot.placement.uses_cores}
    cpus = cpu_places([node for node in spares if node.id not in taken])
    plain = settings.replace(memory=None, nodes=None, device=None, layers=None, stages=None)
    num_vacant = max(0, count - len(kept))
    rows = [gpu_places(spares) if model.kind == "cuda" else cpus]
    if model.host:  # a second stage on a node would take the first one's cores
        apart = [place for place in rows[0] if place[0].id not in taken]
        apart.sort(key=lambda place: -place[1].free_bytes if place[1] else 0)
        rows = [*([*fewest_cards_first(apart, num_vacant)] or [[]]), *rows]

    for places in rows:
        like = _spare_slots(places, model.placement.has_host_experts, kept, plain)
        like = _like(like, model)
        if settings.exact:
            like = [slot for slot in like if slot.device_name == model.device_name]
        like.sort(key=lambda slot: (slot.device_name != model.device_name, -slot.pool_bytes))
        idle = [slot for slot in like if slot.kind == "cuda" or not slot.placement.node.is_busy]
        ranked = idle + [slot for slot in like if slot not in idle and lost]
        yield _on_numa_nodes(ranked, model, settings, plain, num_vacant)
        yield _on_numa_nodes(like, model, settings, plain, plan.needs.num_layers + len(like))
    if model.kind == "cpu":
        return

    # So that the cores take only the layers that nothing else holds.
    slow = Speed(*(seconds * CPU_SLOWDOWN for seconds in model.speed))
    may_move_experts = settings.experts_device == "auto" and not (settings.exact or model.host)
    if may_move_experts and plan.needs.experts.weight_bytes.any():
        moved = _spare_slots(gpu_places(spares), True, kept, plain)
        yield [replace(slot, speed=slow) for slot in _like(moved, model)]
    if settings.may_mix_devices:
        used = {slot.placement.node.id for slot in like if slot.host}
        cpus = [place for place in cpus if not any(card.is_unified for card in place[0].gpus)]
        cpus = [place for place in cpus if place[0].id not in used]
        yield like + [replace(slot, speed=slow) for slot in make_slots(cpus, plain, "ray")]


def _spare_slots(
    places: Sequence[Place], has_host_experts: bool, kept: Sequence[Slot], settings: Settings
) -> list[Slot]:
    """A spare counts on the same main memory as a stage that stays on its node, and may grow."""
    slots = make_slots(places, settings, "ray")
    if not has_host_experts:
        return slots
    in_use = {
        slot.placement.node.id: slot.host or slot
        for slot in kept
        if slot.host or (slot.kind == "cpu" and not slot.is_declared)
    }
    slots = with_host_experts(slots, settings, "ray")
    for index, slot in enumerate(slots):
        if slot.host and (memory := in_use.get(slot.placement.node.id)):
            host = slot.host._replace(pool=memory.pool, pool_bytes=memory.pool_bytes)
            slots[index] = replace(slot, host=host._replace(num_sharers=host.num_sharers + 1))
    return slots


def _on_numa_nodes(
    slots: Sequence[Slot], model: Slot, settings: Settings, plain: Settings, most: int
) -> list[Slot]:
    """So many slots, from the first on. A machine with several NUMA nodes may give several."""
    found: list[Slot] = []
    for slot in slots:
        node = slot.placement.node
        count = min(len(usable_numa_nodes(node)), most - len(found))
        if not wants_stage_on_each(settings):  # none gets fewer cores than the lost one had
            count = min(count, node.cores // model.placement.threads)
        if slot.kind == "cpu" and count > 1:
            found += _like(make_slots([(node, None)] * count, plain, "ray"), model)
        else:
            found.append(slot)
    return found[:most]


def _like(slots: Sequence[Slot], model: Slot) -> list[Slot]:
    """A spare is not timed. It is taken to be as fast as the stage that it stands in for."""
    fresh, alike = uuid.uuid4(), []  # so that their pools are unlike any in use
    for index, slot in enumerate(slots):
        threads = slot.placement.threads
        speed = Speed(*(seconds * model.placement.threads / threads for seconds in model.speed))
        owner = index if model.is_declared else slot.pool[0]
        slot = replace(slot, speed=speed, pool=(f"{fresh} {owner}", slot.pool[1]))
        if model.is_declared:
            budget = min(slot.pool_bytes / slot.num_sharers, model.pool_bytes)
            slot = replace(slot, pool_bytes=budget, num_sharers=1, is_declared=True)
        alike.append(slot)
    return alike
