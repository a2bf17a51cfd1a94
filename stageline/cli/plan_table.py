"""A plan as a table of its stages, with notes below."""

from collections.abc import Iterator

from coordinator.deployment.preview import UNKNOWN_BYTES
from coordinator.planning.planner import Plan
from coordinator.planning.room import NO_LIMIT, kv_room
from coordinator.planning.stores import nodes_of
from stageline.terminal import describe_numa_nodes, plural, table
from stages.errors import describe_bytes


def plan_text(made: Plan) -> str:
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
