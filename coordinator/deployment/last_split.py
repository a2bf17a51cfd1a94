"""A service starts again with the split that it had.

It starts as its machines boot, which is the worst moment to time them.
"""

import contextlib
import hashlib
import json
from dataclasses import replace

from coordinator.planning.planner import DoesNotFitError, Plan, size_kv
from coordinator.planning.split import layer_ranges
from coordinator.planning.stores import with_copy_limits
from coordinator.settings import Settings
from stages.caches import SPEEDS, recall, remember


def keep_split(plan: Plan, settings: Settings) -> None:
    if _is_service(settings):
        remember(SPEEDS, _key(plan, settings), [_counts(plan), plan.context])


def with_last_split(plan: Plan, settings: Settings, trained_context: int) -> Plan:
    """If the same model last ran on the same devices with another, and that still fits."""
    if settings.layers or not _is_service(settings):
        return plan
    match recall(SPEEDS, _key(plan, settings)):
        case [counts, int(context)] if counts != _counts(plan) and _is_split_for(plan, counts):
            last, now = (",".join(map(str, own)) for own in (counts, _counts(plan)))
        case _:
            return plan
    split = with_copy_limits(plan.needs, [*zip(plan.slots, layer_ranges(counts))])
    with contextlib.suppress(DoesNotFitError):
        kept = size_kv(replace(plan, split=split), settings, trained_context)
        if kept.context >= min(context, plan.context):
            outdated = size_kv(plan, settings, trained_context).notes
            notes = [line for line in plan.notes if line not in outdated]
            note = (
                f"The stages have {last} layers, as at the last start. Timed now, they would have "
                f"{now}; start once with that as the layers setting to change it."
            )
            return replace(kept, notes=(*notes, *kept.notes, note))
    note = f"The stages have {now} layers, since the last start's {last} no longer fit."
    return replace(plan, notes=(*plan.notes, note))


def _is_service(settings: Settings) -> bool:
    """It waits for machines that it names."""
    return bool(settings.nodes and settings.wait_s)


def _counts(plan: Plan) -> list[int]:
    return [len(layers) for _, layers in plan.split]


def _key(plan: Plan, settings: Settings) -> str:
    places = [(s.placement.node.address, s.device_name, s.placement.threads) for s in plan.slots]
    described = [places, plan.needs.weight_bytes[0].tolist(), settings.goal]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()


def _is_split_for(plan: Plan, counts: object) -> bool:
    """The file may hold anything."""
    if not (isinstance(counts, list) and all(isinstance(n, int) and n > 0 for n in counts)):
        return False
    has_shape = (len(counts), sum(counts)) == (len(plan.split), plan.needs.num_layers)
    return has_shape and all(own.start in plan.needs.cuts for own in layer_ranges(counts)[1:])
