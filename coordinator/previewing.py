"""Plans and checks that start no stage: for the live machines, or for ones that are only named."""

from itertools import cycle

from cluster.pipeline import Node
from coordinator.arranging import open_site, plan_for, plan_on, read_model
from coordinator.planning.planner import Plan, make_plan
from coordinator.settings import Settings
from stages.checkpoints.files import locate
from stages.errors import StagelineError


def preview_plan(model: str, settings: Settings) -> Plan:
    """With a memory list and no address, each entry is an imagined device, all equally fast."""
    settings = _allow_bare_config(model, settings)
    source, checkpoint = read_model(model, settings)
    if not settings.memory or settings.address:
        with open_site(source, settings) as site:
            return plan_on(site, checkpoint, settings)
    count = settings.num_stages or 1
    nodes, names = [], [f"machine-{i}" for i in range(count)]
    for name, size, device in zip(names, cycle(settings.memory), cycle(settings.devices)):
        is_cpu = device == "cpu" or settings.kernels == "cpu"
        gpu_node = Node(name, name, 0, gpus=(size,), total_gpus=1)
        nodes.append(Node(name, name, settings.threads or 1, size) if is_cpu else gpu_node)
    placed = settings.replace(nodes=names, device=None, runtime=None)
    return make_plan(checkpoint, placed, nodes, "ray", shares_gpus=False)


def examine(model: str, settings: Settings) -> tuple[list[Node], Plan | StagelineError]:
    """Every node, even one that is unfit, and the plan or the reason why there is none."""
    settings = _allow_bare_config(model, settings).replace(runtime="ray")
    source, checkpoint = read_model(model, settings)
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
