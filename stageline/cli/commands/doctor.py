"""stageline doctor"""

from collections import Counter
from collections.abc import Iterator

from cluster.pipeline import Node
from coordinator.deployment.preview import examine
from coordinator.settings import Settings
from stageline.cli.options import Model, with_flags
from stageline.cli.plan_table import plan_text
from stageline.terminal import plural, show, table
from stages.errors import StagelineError, describe_bytes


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
    show(plan_text(outcome))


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
