"""Plans and checks that start no stage: for the live machines, or for ones that are only named."""

from dataclasses import replace

from cluster.pipeline import Node
from coordinator.arranging import open_site, plan_for, plan_on, read_model
from coordinator.planning.planner import Plan, make_plan
from coordinator.settings import Settings
from stages.checkpoints.files import locate
from stages.errors import StagelineError


def preview_plan(model: str, settings: Settings) -> Plan:
    """With a memory list and no address, each entry is an imagined device, all equally fast."""
    settings = _allow_bare_config(model, settings)
    source, checkpoint = read_model(model, settings, is_lazy=True)
    if not settings.memory or settings.address:
        with open_site(source, settings) as site:
            return plan_on(site, checkpoint, settings)
    sizes = (
        settings.memory
        if len(settings.memory) > 1
        else settings.memory * (settings.num_stages or 1)
    )
    nodes = [
        Node(str(i), f"machine-{i}", settings.threads or 1, size) for i, size in enumerate(sizes)
    ]
    if settings.devices != ("cpu",):
        nodes = [replace(node, cores=0, gpus=(node.free_bytes,), total_gpus=1) for node in nodes]
    return make_plan(checkpoint, settings.replace(nodes=None, device=None), nodes, "ray", False)


def examine(model: str, settings: Settings) -> tuple[list[Node], Plan | StagelineError]:
    """Every node, even one that is unfit, and the plan or the reason why there is none."""
    settings = _allow_bare_config(model, settings).replace(runtime="ray")
    source, checkpoint = read_model(model, settings, is_lazy=True)
    with open_site(source, settings) as site:
        nodes = site.survey(settings.nodes, is_thorough=True)
        try:
            return nodes, plan_for(site, nodes, checkpoint, settings)
        except StagelineError as error:
            return nodes, error


def _allow_bare_config(model: str, settings: Settings) -> Settings:
    """A config.json with no weights beside it is enough to plan with."""
    files, _, _ = locate(model, settings.revision)
    has_weights = any(name.endswith((".safetensors", ".gguf", ".bin")) for name in files.names)
    if has_weights or settings.random_weights or not any(n.endswith(".json") for n in files.names):
        return settings
    return settings.replace(random_weights="auto")
