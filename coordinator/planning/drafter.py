"""Where a draft model runs: on a device that no stage has, or else beside the last stage.

After a wrong guess the last stage is idle for longest, and that is when guesses are needed most.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cluster.pipeline import Node
from coordinator.planning.needs import Needs
from coordinator.planning.planner import Plan
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.step import blocks_for

_MOST_THREADS = 8  # a small model gains little from more
_SHARE_OF_ROOM = 0.5  # of what the stages' weights leave, so that their KV keeps the rest
_MOST_KV_TOKENS = 32768


class DraftPlace(NamedTuple):
    node: Node | None  # None is the coordinator's process, wherever that is
    device: str
    threads: int
    is_sharing: bool  # a stage computes on the same cores or card
    kv_tokens: int


def place_drafter(
    plan: Plan, nodes: Sequence[Node], checkpoint: Checkpoint, settings: Settings
) -> DraftPlace:
    """`plan` is the main pipeline's on these nodes, and `checkpoint` the draft model's."""
    kv_tokens = min(plan.kv_tokens, _MOST_KV_TOKENS)
    last = plan.slots[-1].placement
    if settings.draft_device != "auto":
        is_cpu = settings.draft_device == "cpu"
        is_sharing = any(slot.placement.uses_cores == is_cpu for slot in plan.slots)
        is_sharing &= not (is_cpu and len(nodes) == 1 and _spare_cores(plan, nodes[0]) > 0)
        return DraftPlace(
            None, settings.draft_device, settings.draft_threads or 1, is_sharing, kv_tokens
        )

    needs = Needs(checkpoint, max_rows=plan.chunk)
    kv_bytes = needs.kv_bytes(needs.capacity(blocks_for(kv_tokens)))
    num_bytes = (needs.weight_bytes + needs.working_bytes + kv_bytes)[0, -1]
    near_first = sorted(nodes, key=lambda node: node.id != last.node.id)
    node, device, threads, is_sharing = next(
        (own for own in _choices(plan, near_first) if num_bytes <= _room(plan, *own[:2])),
        (last.node, "cpu", last.threads, last.uses_cores),
    )
    return DraftPlace(node, device, settings.draft_threads or threads, is_sharing, kv_tokens)


def _choices(plan: Plan, nodes: Sequence[Node]) -> Iterator[tuple[Node, str, int, bool]]:
    """The best first."""
    taken = {(slot.placement.node.id, slot.placement.device) for slot in plan.slots}
    for node in nodes if plan.has_gpus else ():
        cards = (card for card in node.gpus if (node.id, card.device) not in taken)
        yield from ((node, card.device, 1, False) for card in cards)
    for slot in reversed(plan.slots):
        if slot.kind == "cuda":
            yield slot.placement.node, slot.placement.device, 1, True
    for node in nodes:
        if (cores := _spare_cores(plan, node)) > 0 and not (node.is_busy or node.problem):
            yield node, "cpu", min(cores, _MOST_THREADS), False
    for slot in reversed(plan.slots):
        yield slot.placement.node, "cpu", slot.placement.threads, slot.placement.uses_cores


def _spare_cores(plan: Plan, node: Node) -> int:
    own = (slot.placement for slot in plan.slots if slot.placement.node.id == node.id)
    return node.cores - sum(placement.threads for placement in own)


def _room(plan: Plan, node: Node, device: str) -> float:
    free_bytes = next((c.free_bytes for c in node.gpus if c.device == device), node.free_bytes)
    for index, slot in enumerate(plan.slots):
        if slot.placement.node.id == node.id and slot.placement.device == device:
            weight_bytes, _, other_bytes = plan.memory(index)
            free_bytes -= weight_bytes + other_bytes
    return _SHARE_OF_ROOM * free_bytes
