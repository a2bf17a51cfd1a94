"""The way back to the split that was planned, once its machines are there again."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from cluster.pipeline import Node
from coordinator.planning.planner import Plan
from coordinator.planning.room import fits
from coordinator.planning.slots import Slot
from coordinator.planning.stores import with_copy_limits


def return_to(home: Plan, plan: Plan, lost: Collection[int], spares: Sequence[Node]) -> Plan | None:
    """`home`, on the stages of `plan` that are in their places and on spares at its addresses.

    None unless every place can be had. A multi-token head that has been dropped stays so.
    """
    kept = [slot for index, slot in enumerate(plan.slots) if index not in lost]
    in_use = {slot.placement.node.address for slot in kept}
    free = {node.address: node for node in spares if node.address not in in_use}
    split = []
    for planned, layers in home.split:
        address = planned.placement.node.address
        if address in free:
            beside = [slot for slot in home.slots if slot.placement.node.address == address]
            slot = _again(planned, beside, free[address], may_share=bool(lost))
        else:
            slot = _take(planned, kept)
        if slot is None:
            return None
        split.append((slot, layers))
    if not fits(plan.needs, split, home.kv_tokens):
        return None
    split = with_copy_limits(plan.needs, split)
    return replace(plan, split=split, num_blocks=home.num_blocks, notes=())


def is_same_split(plan: Plan, other: Plan) -> bool:
    def describe(own: Plan) -> list[tuple[object, ...]]:
        return [(*_kind(slot), layers, own.num_blocks) for slot, layers in own.split]

    return describe(plan) == describe(other)


def _kind(slot: Slot) -> tuple[str, str]:
    return slot.placement.node.address, slot.device_name


def _take(planned: Slot, kept: list[Slot]) -> Slot | None:
    """The stage that is most like it leaves the list."""

    def is_elsewhere(index: int) -> bool:
        own, wanted = kept[index].placement, planned.placement
        return (own.device, own.binding) != (wanted.device, wanted.binding)

    alike = [index for index, slot in enumerate(kept) if _kind(slot) == _kind(planned)]
    return kept.pop(min(alike, key=is_elsewhere)) if alike else None


def _again(planned: Slot, beside: Sequence[Slot], node: Node, may_share: bool) -> Slot | None:
    """The same slot on the machine as it is now, if that still has the devices."""
    old, new = planned.placement, replace(planned.placement, node=node)
    slot = replace(planned, placement=new)
    if slot.device_name != planned.device_name:
        return None
    if new.uses_cores:
        threads = sum(own.placement.threads for own in beside if own.placement.uses_cores)
        is_taken = node.is_busy and not (old.node.is_busy or may_share)
        has_changed = [own.id for own in node.numa_nodes] != [own.id for own in old.node.numa_nodes]
        if is_taken or has_changed or node.cores < min(threads, old.node.cores):
            return None
    if slot.host:
        slot = replace(slot, host=slot.host._replace(pool_bytes=node.free_bytes))
    before, now = old.node.free_bytes, node.free_bytes
    if old.card and new.card and not slot.is_in_main_memory:
        before, now = old.card.free_bytes, new.card.free_bytes
    if slot.is_declared:
        num_sharers = sum(own.placement.device == old.device for own in beside)
        return replace(slot, pool_bytes=min(slot.pool_bytes, now / num_sharers))
    return replace(slot, pool_bytes=slot.pool_bytes - max(0, before - now))
