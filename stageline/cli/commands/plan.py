"""stageline plan"""

import json
from collections.abc import Iterator
from typing import Annotated

import typer

from coordinator.deployment.preview import preview_plans
from coordinator.planning.one_stream import USUAL_ACCEPTANCE, OneStream
from coordinator.planning.planner import Plan
from coordinator.planning.stores import nodes_of
from coordinator.settings import Settings
from stageline.cli.options import Model, with_flags
from stageline.cli.plan_table import plan_text
from stageline.terminal import plural, show


@with_flags()
def plan(
    model: Model,
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
    settings: Settings,
) -> None:
    """Show how a model would be split, from its headers alone.

    It plans for this machine, for the cluster at --address, or for the devices in --memory.
    """
    made, prefill, one_stream = preview_plans(model, settings)
    if as_json:
        second = {"prefill": _plan_fields(prefill)} if prefill else {}
        show(json.dumps(_plan_fields(made) | second | _stream_fields(one_stream)) + "\n")
        return
    if prefill:
        show(f"The prefill side:\n{plan_text(prefill)}\nThe decode side:\n")
    show(plan_text(made) + "".join(f"{line}\n" for line in _stream_lines(one_stream)))


def _stream_fields(one_stream: OneStream) -> dict[str, object]:
    rate, gain, place = one_stream
    fields: dict[str, object] = {"one_stream": {"tokens_per_s": rate, "gain_from_drafts": gain}}
    if place:
        node = place.node.address if place.node else "local"
        fields["draft"] = {"node": node, "device": place.device, "threads": place.threads}
    return fields


def _stream_lines(one_stream: OneStream) -> Iterator[str]:
    rate, gain, place = one_stream
    if place:
        where = place.node.address if place.node else "this machine"
        device = plural(place.threads, "thread") if place.device == "cpu" else place.device
        beside = ", while a stage there is idle" * place.is_sharing
        yield f"The draft model runs on {where}, with {device}{beside}."
    if rate:
        yield f"One stream gets about {float(f'{rate:.3g}'):,g} tokens/s with no drafts."
    if gain:
        yield (
            f"Guesses that are right {USUAL_ACCEPTANCE:.0%} of the time would make one stream "
            f"about {gain:.1f}x as fast."
        )


def _plan_fields(made: Plan) -> dict[str, object]:
    stages = [
        {
            "node": slot.placement.node.address,
            "device": slot.kind,
            "threads": slot.placement.threads,
        }
        | {"layers": [layers.start, layers.stop]}
        | dict(zip(("weight_bytes", "kv_bytes", "working_bytes"), made.memory(index)))
        | ({"experts_device": "cpu"} if slot.placement.has_host_experts else {})
        | (slot.placement.binding._asdict() if slot.placement.binding else {})
        | ({"host_bytes": sum(made.host_memory(index))} if slot.host else {})
        | ({"disk_bytes": made.disk_bytes(index)} if made.disk_bytes(index) else {})
        for index, (slot, layers) in enumerate(made.split)
    ]
    sizes = {"context": made.context, "kv_tokens": made.kv_tokens}
    nodes, stored = nodes_of(made.slots), made.store_memory().items()
    stores = [{"node": nodes[node].address, **own._asdict()} for node, own in stored]
    return {"stages": stages, "stores": stores, **sizes, "mtp": made.has_mtp, "notes": made.notes}
