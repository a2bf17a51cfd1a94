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
_MOST_KV_TOKENS, _LEAST_KV_TOKENS = 32768, 1024
_STAGES_KV_TOKENS = 4096  # that it leaves them at least, unless the settings ask for a number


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
    needs, most = Needs(checkpoint, max_rows=plan.chunk), min(plan.kv_tokens, _MOST_KV_TOKENS)

    def fits(kv_tokens: int, node: Node, device: str) -> bool:
        kv_bytes = needs.kv_bytes(needs.capacity(blocks_for(kv_tokens)))
        num_bytes = (needs.weight_bytes + needs.working_bytes + kv_bytes)[0, -1]
        return bool(num_bytes <= _room(plan, settings, node, device))

    def kv_tokens_on(node: Node, device: str) -> int:
        kv_tokens = most
        while kv_tokens >= 2 * _LEAST_KV_TOKENS and not fits(kv_tokens, node, device):
            kv_tokens //= 2
        return kv_tokens

    if (device := settings.draft_device) != "auto":
        is_cpu, here = device == "cpu", nodes[0] if len(nodes) == 1 else None
        is_sharing = any(slot.placement.uses_cores == is_cpu for slot in plan.slots)
        is_sharing &= not (is_cpu and here and _spare_cores(plan, here) > 0 and not here.is_busy)
        kv_tokens = most
        if here:  # with no number, it may get any card
            cards = [card.device for card in here.gpus] if device == "cuda" else []
            kv_tokens = min(kv_tokens_on(here, own) for own in cards or [device])
        return DraftPlace(None, device, settings.draft_threads or 1, is_sharing, kv_tokens)

    last = plan.slots[-1].placement
    near_first = sorted(nodes, key=lambda node: node.id != last.node.id)
    node, device, threads, is_sharing = next(
        (own for own in _choices(plan, near_first) if fits(most, *own[:2])),
        (last.node, "cpu", last.threads, last.uses_cores),
    )
    threads = settings.draft_threads or threads
    return DraftPlace(node, device, threads, is_sharing, kv_tokens_on(node, device))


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


def _room(plan: Plan, settings: Settings, node: Node, device: str) -> float:
    """The stages are planned after the draft model is loaded, and must still fit then."""
    card = next((card for card in node.gpus if card.device == device), None)
    free_bytes, kv_bytes = card.free_bytes if card else node.free_bytes, 0
    asked = settings.kv_tokens or settings.context or min(plan.kv_tokens, _STAGES_KV_TOKENS)
    least_kv_bytes = plan.needs.kv_bytes(plan.needs.capacity(blocks_for(asked)))
    for index, (slot, layers) in enumerate(plan.split):
        if slot.placement.node.id != node.id:
            continue
        if slot.placement.device == device:
            weight_bytes, _, other_bytes = plan.memory(index)
            free_bytes -= weight_bytes + other_bytes + (card.context_bytes if card else 0)
            kv_bytes += int(least_kv_bytes[layers.start, layers.stop])
        elif card is None:
            free_bytes -= sum(plan.host_memory(index))
    return min(_SHARE_OF_ROOM * free_bytes, free_bytes - kv_bytes)
