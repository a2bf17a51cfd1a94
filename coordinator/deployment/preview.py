"""Plans and checks that start no stage: for the live machines, or for ones that are only named."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from cluster.pipeline import Node
from coordinator.deployment.drafting import (
    SmallModel,
    check_draft_device,
    has_small_model,
    read_small_model,
)
from coordinator.deployment.naming import with_addresses
from coordinator.deployment.provisioning import plan_for, plan_on, survey_for
from coordinator.deployment.sites import open_site
from coordinator.deployment.wanted import Wanted, read_model, split_roles
from coordinator.planning.drafter import place_drafter
from coordinator.planning.fallbacks import first_that_fits
from coordinator.planning.one_stream import OneStream, predict
from coordinator.planning.planner import Plan
from coordinator.planning.stores import nodes_of
from coordinator.settings import Settings
from coordinator.text.tokenizers.loading import tokenizer_for
from stages.cards import Card
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.files import locate
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError

UNKNOWN_BYTES = 1 << 62  # the main memory beside an imagined card, which is taken to be enough


class Preview(NamedTuple):
    main: Plan
    prefill: Plan | None
    one_stream: OneStream


def preview_plans(model: str, settings: Settings) -> Preview:
    """With a memory list and no address, each entry is an imagined device, all equally fast."""
    settings = _allow_bare_config(model, settings)
    source, checkpoint = read_model(model, settings)
    small, second = None, None
    if has_small_model(settings):
        tokenizer = tokenizer_for(source, settings.tokenizer, settings.chat_template)
        small = read_small_model(settings, tokenizer)
    if settings.memory and not settings.address:
        main, prefill = split_roles(False, source, checkpoint, settings)
        size = settings.prefill_memory or settings.memory[:1]
        if prefill:
            second = _imagine(prefill.checkpoint, prefill.settings.replace(memory=size), "prefill")
            main = main.after(second)
        made = _imagine(main.checkpoint, main.settings, "machine")
        nodes = [*nodes_of(made.slots).values()]
        return Preview(made, second, _one_stream(made, nodes, main, small, "ray"))
    check_draft_device(settings)
    with open_site(ModelFiles(source), settings) as site:
        settings = with_addresses(site, settings)
        main, prefill = split_roles(not site.is_shared, source, checkpoint, settings)
        if prefill is None:
            nodes = survey_for(site, main.settings)
        else:
            main = main.after(second := plan_on(site, *prefill))
            nodes = [_left_by(second, node) for node in site.survey(settings.nodes)]
        made = plan_for(site, nodes, *main)
        if small and not any(slot.placement.node.speeds for slot in made.slots):
            nodes = site.measure(nodes, made.slots[0].kind, main.checkpoint, settings.kernels)
            made = plan_for(site, nodes, *main)
        return Preview(made, second, _one_stream(made, nodes, main, small, site.runtime))


def _one_stream(
    plan: Plan, nodes: Sequence[Node], main: Wanted, small: SmallModel | None, runtime: str
) -> OneStream:
    is_parallel = runtime == "ray" or any(slot.placement.binding for slot in plan.slots)
    count = len(plan.slots) if is_parallel else 1
    if small is None:
        return predict(plan, main.checkpoint, count)
    fit = [node for node in nodes if not node.problem]
    place = place_drafter(plan, fit, small.checkpoint, main.settings)
    return predict(plan, main.checkpoint, count, small.checkpoint, place)


def _imagine(checkpoint: Checkpoint, settings: Settings, title: str) -> Plan:
    nodes, names = [], [f"{title}-{i}" for i in range(settings.num_stages or 1)]
    for name, size, device in zip(names, cycle(settings.memory), cycle(settings.devices)):
        is_cpu = device == "cpu" or settings.kernels == "cpu"
        gpu_node = Node(name, name, 0, UNKNOWN_BYTES, (Card(0, size),), total_gpus=1)
        nodes.append(Node(name, name, settings.threads or 1, size) if is_cpu else gpu_node)
    placed = settings.replace(nodes=names, device=None, runtime=None)
    return first_that_fits(checkpoint, placed, nodes, "ray", shares_gpus=False)


def _left_by(plan: Plan, node: Node) -> Node:
    """The node as it will be once the plan's stages have started."""
    slots = {i: slot for i, (slot, _) in enumerate(plan.split) if slot.placement.node.id == node.id}
    used = sum(map(plan.main_memory_bytes, slots)) + sum(plan.store_memory().get(node.id, ()))
    held = {slot.placement.device for slot in slots.values() if slot.placement.gpu_share}
    gpus = tuple(card for card in node.gpus if card.device not in held)
    return replace(plan.beside(node), free_bytes=node.free_bytes - used, gpus=gpus)


def examine(model: str, settings: Settings) -> tuple[list[Node], Plan | StagelineError]:
    """Every node, even one that is unfit, and the plan or the reason why there is none."""
    settings = _allow_bare_config(model, settings).replace(runtime="ray")
    source, checkpoint = read_model(model, settings)
    with open_site(ModelFiles(source), settings) as site:
        settings = with_addresses(site, settings)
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
