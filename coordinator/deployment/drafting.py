"""Reads, places and loads the draft model that `speculate` names."""

import contextlib
from functools import partial
from typing import NamedTuple

from cluster.pipeline import Site
from coordinator.deployment.bring_up import deploy, load
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.provisioning import plan_for, survey_for
from coordinator.deployment.role import DRAFT
from coordinator.deployment.sites import open_site
from coordinator.deployment.wanted import Wanted, read_model
from coordinator.planning.drafter import DraftPlace, place_drafter
from coordinator.planning.planner import DoesNotFitError, Plan
from coordinator.progress import Progress
from coordinator.settings import Settings
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.loading import tokenizer_for
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError
from stages.kernels.choice import check_device
from stages.stage import Stage
from stages.tensors.weight_types import Q8_0

_SAMPLE_TEXT = "The 12 quick foxes jumped; f(x) -> y.\n"
_SHARED_SETTINGS = ("address", "link_ports", "link_security", "stage_timeout_s", "node_timeout_s")


class SmallModel(NamedTuple):
    source: ModelSource
    checkpoint: Checkpoint


def has_small_model(settings: Settings) -> bool:
    return settings.speculate not in (None, "off", "ngram", "mtp")


def check_draft_device(settings: Settings) -> None:
    """It is always one of this machine's."""
    if not has_small_model(settings):
        return
    for device in set(settings.draft_device.split(",")) - {"auto", "cpu"}:
        try:
            check_device(device)
        except StagelineError as error:
            raise StagelineError(str(error).replace("device=", "draft_device=")) from None


def read_small_model(settings: Settings, tokenizer: Tokenizer | None) -> SmallModel | None:
    """Float weights are rounded to 8 bits, which halves a guess's time and hardly changes it."""
    model = settings.speculate
    if model is None or not has_small_model(settings):
        return None
    try:
        source, checkpoint = read_model(model, Settings(speculate="off"))
        other = tokenizer and tokenizer_for(source, None, None)
    except StagelineError as error:
        raise StagelineError(
            f"speculate is not off, ngram, mtp or a model that loads: {error}"
        ) from None
    if tokenizer and other and tokenizer.encode(_SAMPLE_TEXT) != other.encode(_SAMPLE_TEXT):
        raise StagelineError(
            f"speculate={model!r} has another tokenizer, so its drafts would be wrong. Use a "
            "small model of the same family, or ngram."
        )
    return SmallModel(source, checkpoint.converted(Q8_0))


def deploy_small_model(
    cleanup: contextlib.ExitStack,
    site: Site,
    small: SmallModel,
    main: Wanted,
    prefill: Plan | None,
    events: Events,
) -> tuple[Deployment, DraftPlace]:
    """Before the main pipeline, which is then planned on what is left."""
    nodes = survey_for(site, main.settings)
    plan = plan_for(site, nodes, *main)
    nodes = [prefill.beside(node) if prefill else node for node in nodes if not node.problem]
    place = place_drafter(plan, nodes, small.checkpoint, main.settings)
    is_guest = any(place.node and slot.placement.node.id == place.node.id for slot in plan.slots)
    settings = _settings_for(place, main.settings, site.is_shared)
    files = ModelFiles(small.source)
    try:
        own_site = cleanup.enter_context(open_site(files, settings, is_guest))
        bring_up = partial(deploy, cleanup, own_site, files, Stage, events, Exactness(Events()))
        try:
            deployment = bring_up(Wanted(small.checkpoint, settings), DRAFT)
        except DoesNotFitError:  # the coordinator's machine may not be among the nodes
            settings = settings.replace(kv_tokens=None)
            deployment = bring_up(Wanted(small.checkpoint, settings), DRAFT)
        load(deployment, files, Progress())
    except StagelineError as error:
        raise StagelineError(f"The draft model cannot start: {error}") from None
    if not main.settings.nodes:  # if its node is lost, any other will do
        deployment.settings = settings.replace(nodes=None)
    return deployment, place


def _settings_for(place: DraftPlace, main: Settings, is_on_cluster: bool) -> Settings:
    own = Settings(
        runtime="inline",
        device=place.device,
        threads=place.threads,
        kv_tokens=place.kv_tokens,
        max_running=1,
        prefix_cache=False,  # it keeps a cache, but needs no store
        speculate="off",
    )
    if place.node is None or not is_on_cluster:
        return own
    shared = {name: getattr(main, name) for name in _SHARED_SETTINGS}
    return own.replace(**shared, runtime="ray", nodes=[place.node.address])
