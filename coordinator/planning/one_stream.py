"""Predicts how fast a single stream decodes, with drafts and without."""

import math
from typing import NamedTuple

from coordinator.planning.drafter import DraftPlace
from coordinator.planning.needs import expert_share, head_share, tokens_per_read
from coordinator.planning.planner import Plan
from coordinator.planning.slots import CPU_SLOWDOWN, Slot
from coordinator.scheduler.speculation.policy import HORIZON
from coordinator.scheduler.speculation.timing import DraftSpeed, Run, best_depth
from coordinator.scheduler.step_size import more_experts
from stages.checkpoints.checkpoint import Checkpoint
from stages.speed import NUM_STREAMS

USUAL_ACCEPTANCE = 0.75


class OneStream(NamedTuple):
    tokens_per_s: float | None  # with no drafts. None where the devices were not timed.
    gain: float | None = None  # from guesses that are right as often as usual, if any are made
    place: DraftPlace | None = None  # of a draft model


def predict(
    plan: Plan,
    checkpoint: Checkpoint,
    count: int,
    small: Checkpoint | None = None,
    place: DraftPlace | None = None,
) -> OneStream:
    """At a short context, and on text that does not repeat itself. `count` Steps run at once."""
    spec, needs, slots = checkpoint.spec, plan.needs, plan.slots
    is_timed = all(slot.placement.speed_key in slot.placement.node.speeds for slot in slots)
    in_experts = sum(mlp.chosen_work(spec) for mlp in spec.mlps) / needs.layer_work[0, -1]

    def stages_s(rows: int) -> float:
        reads = 1 + in_experts * more_experts(rows, expert_share(spec))
        total_s = 0.0
        for slot, layers in plan.split:
            read_s, row_s = _rates(slot, is_timed)
            total_s += needs.layer_work[layers.start, layers.stop] * (reads * read_s + rows * row_s)
            total_s += needs.head_work[layers.start, layers.stop] * (read_s + rows * row_s)
        return float(total_s)

    nodes = [slot.placement.node for slot in slots]
    links_s = is_timed * sum(node.link.delay_s for node in nodes if node.link)
    trip_s = stages_s(1) + links_s
    tokens_per_s = 1 / trip_s if is_timed else None
    if plan.has_mtp and (share := head_share(spec)):
        _, token_s = best_depth(USUAL_ACCEPTANCE, lambda rows: stages_s(rows) + links_s, share)
        return OneStream(tokens_per_s, trip_s / token_s)
    if small is None or place is None:
        return OneStream(tokens_per_s)
    chances = [USUAL_ACCEPTANCE**n for n in range(HORIZON)]
    speed = DraftSpeed(_guess_s(slots[-1], is_timed, checkpoint, small, place), 0, place.is_sharing)
    _, run_s = Run(chances, 1, count, lambda rows: stages_s(rows) / count, speed).soonest()
    return OneStream(tokens_per_s, max(1, sum(chances) * trip_s / (run_s + links_s)), place)


def _rates(slot: Slot, is_timed: bool) -> tuple[float, float]:
    """Seconds to read one weight, and for each row to multiply by it."""
    if not is_timed:
        read_s = CPU_SLOWDOWN if slot.kind == "cpu" else 1
        return read_s, read_s / tokens_per_read(slot.placement)
    single_s, batch_s = slot.speed.single, NUM_STREAMS * slot.speed.batch
    row_s = min(single_s, max(0, batch_s - single_s) / (NUM_STREAMS - 1))
    return single_s - row_s, row_s


def _guess_s(
    slot: Slot, is_timed: bool, main: Checkpoint, small: Checkpoint, place: DraftPlace
) -> float:
    """As if it read its bytes as fast as this stage does."""
    spec = small.spec
    work = sum(map(spec.layer_work, range(spec.num_layers))) + spec.vocab_size * spec.hidden_size
    seconds = sum(_rates(slot, is_timed)) * work * _weight_bytes(small) / _weight_bytes(main)
    if place.device != "cpu":
        return seconds
    return seconds * (
        slot.placement.threads / place.threads if slot.kind == "cpu" else CPU_SLOWDOWN
    )


def _weight_bytes(checkpoint: Checkpoint) -> float:
    """Of one weight, on average."""
    tensors = checkpoint.tensors.values()
    return sum(t.num_bytes for t in tensors) / sum(math.prod(t.shape) for t in tensors)
