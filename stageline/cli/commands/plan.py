"""stageline plan and stageline doctor"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Annotated

import typer

from cluster.pipeline import Node
from coordinator.deployment.preview import UNKNOWN_BYTES, examine, preview_plans
from coordinator.planning.one_stream import USUAL_ACCEPTANCE, OneStream
from coordinator.planning.planner import Plan
from coordinator.planning.room import NO_LIMIT, kv_room
from coordinator.planning.stores import nodes_of
from coordinator.settings import Settings
from stageline.cli.options import Model, with_flags
from stageline.terminal import describe_numa_nodes, plural, show, table
from stages.errors import StagelineError, describe_bytes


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
        show(f"The prefill side:\n{_plan_text(prefill)}\nThe decode side:\n")
    show(_plan_text(made) + "".join(f"{line}\n" for line in _stream_lines(one_stream)))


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


@with_flags()
def doctor(model: Model, *, settings: Settings) -> None:
    """Check each node: its devices, memory, versions, link and way to the weights."""
    nodes, outcome = examine(model, settings)
    header = ["node", "devices", "free memory", "weights from", "link", "versions"]
    show(table([header, *(row for node in nodes for row in _node_rows(node))]) + "\n")
    if isinstance(outcome, StagelineError):
        raise outcome
    for node in nodes:
        if node.problem and not any(node.problem in note for note in outcome.notes):
            show(f"Node {node.address} takes no stage, but: {node.problem}\n")
    show(_plan_text(outcome))


def _node_rows(node: Node) -> Iterator[list[str]]:
    devices = plural(node.cores, "core")
    if node.free_bytes:  # else it could not be surveyed
        devices += f" ({node.instructions or 'no cpu kernels'})"
    if node.total_gpus:
        names = Counter(card.name for card in node.gpus if card.name)
        devices += f", {len(node.gpus)} of {node.total_gpus} GPUs free"
        devices += "".join(f", {count} x {name}" for name, count in names.items())
    devices += ", draining" * node.is_draining
    sizes = (node.free_bytes, *(card.free_bytes for card in node.gpus))
    memory = " + ".join(map(describe_bytes, sizes)) if node.free_bytes else "?"
    link = "-"
    if node.link:
        link = f"{node.link.delay_s * 1e3:.2f} ms, {describe_bytes(node.link.bytes_per_s)}/s"
    yield [node.address, devices, memory, node.route or "-", link, node.versions]
    for numa in node.numa_nodes:
        cores = f"NUMA node {numa.id}: {plural(numa.cores, 'core')}"
        yield ["", cores, describe_bytes(numa.free_bytes), "", "", ""]


def _plan_text(made: Plan) -> str:
    rows = [["stage", "node", "device", "layers", "weights", "KV", "working", "total", "available"]]
    for index, (slot, layers) in enumerate(made.split):
        if slot.kind == "cpu":
            device = f"cpu, {plural(slot.placement.threads, 'thread')}"
            if binding := slot.placement.binding:
                device += f" on {describe_numa_nodes(binding.numa_nodes)}"
        else:  # an imagined card has no name
            card = slot.placement.card
            device = f"{card.device}, {card.name}" if card and card.name else "cuda"
        sizes = (*made.memory(index), sum(made.memory(index)), slot.pool_bytes)
        row = [str(index), slot.placement.node.address, device, f"{layers[0]}-{layers[-1]}"]
        rows.append([*row, *map(describe_bytes, sizes)])
        rows[-1][-1] += " (shared)" * (slot.num_sharers > 1)
        if slot.numa_bytes is not None and slot.numa_bytes < slot.pool_bytes:
            rows[-1][-1] = f"{describe_bytes(slot.numa_bytes)} of {rows[-1][-1]}"
        if host := slot.host:
            held = (*made.host_memory(index), sum(made.host_memory(index)))
            free = describe_bytes(host.pool_bytes) + " (shared)" * (host.num_sharers > 1)
            device = f"cpu, {plural(slot.placement.threads, 'thread')}"
            if host.pool_bytes == UNKNOWN_BYTES:
                device, free = "cpu", "?"
            rows.append(["", "", device, "experts", *map(describe_bytes, held), free])
    room, limiting = min(kv_room(made.needs, made.split).values())
    summary = f"Context {made.context:,}, with KV for {made.kv_tokens:,} tokens."
    if room != NO_LIMIT:
        summary += f" Stage {limiting} is the tightest, and has room for {int(room):,}."
    on_disk = [
        f"Stage {index} also reads {describe_bytes(size)} of tables by row, which stay on its disk."
        for index in range(len(made.split))
        if (size := made.disk_bytes(index))
    ]
    if made.has_mtp:
        summary += " The last stage's figures include the multi-token head."
    lines = (summary, *on_disk, *_store_lines(made), *made.notes)
    return table(rows) + "".join(f"{line}\n" for line in lines)


def _store_lines(made: Plan) -> Iterator[str]:
    """Nodes with the same figures share a line."""
    nodes = nodes_of(made.slots)
    purposes = ("its stages' finished pages", "another node's pages", "the keeper")
    alike: dict[str, list[str]] = {}
    for node, own in made.store_memory().items():
        parts = [f"{describe_bytes(size)} for {use}" for size, use in zip(own, purposes) if size]
        if parts:
            alike.setdefault(", ".join(parts), []).append(nodes[node].address)
    for parts_text, addresses in alike.items():
        where = "each node" if len(addresses) == len(nodes) > 1 else ", ".join(addresses)
        yield f"The KV store also takes main memory on {where}: {parts_text}."
    if made.needs.store.has_shelves and any(n.free_bytes == UNKNOWN_BYTES for n in nodes.values()):
        yield "A node with less gives a quarter of its free main memory to its own pages."
