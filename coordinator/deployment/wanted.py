"""What each pipeline is to run: the model as its stages will hold it, and its own settings."""

import logging
from dataclasses import replace
from typing import NamedTuple

from coordinator.deployment.sites import may_use_gpus, uses_ray
from coordinator.planning.numa import WHOLE, Portion
from coordinator.planning.planner import Plan
from coordinator.planning.split import check_cuts
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.formats import open_model
from stages.checkpoints.source import ModelSource
from stages.errors import StagelineError
from stages.machine import count_cores, count_gpus
from stages.tensors.weight_types import BY_SETTING

logger = logging.getLogger("stageline")


def read_model(model: str, settings: Settings) -> tuple[ModelSource, Checkpoint]:
    """With the source comes its checkpoint as the stages will hold it."""
    source = open_model(model, settings.revision, settings.rope_theta, settings.random_weights)
    checkpoint, spec = source.checkpoint, source.checkpoint.spec
    if settings.speculate == "mtp" and source.mtp.checkpoint is None:
        raise StagelineError(
            f"speculate='mtp' cannot be used with {model}: {source.mtp.problem}. Use "
            "speculate='ngram', a small model, or a copy that has a head."
        )
    if settings.speculate in (None, "mtp"):
        checkpoint = source.mtp.checkpoint or checkpoint
    check_cuts(settings.layers, settings.num_stages, spec)
    if settings.context is not None and settings.context > spec.context:
        raise StagelineError(
            f"context={settings.context} is more than the {spec.context} tokens that this model "
            f"was trained for; use {spec.context} or less."
        )
    if settings.prefill_stages:
        check_cuts(settings.prefill_layers, settings.prefill_stages, spec)
    quantised = _converted(checkpoint, settings.replace(dtype=None))
    if settings.quantize is not None and quantised.tensors == checkpoint.tensors:
        logger.warning("quantize=%s changes nothing in this model.", settings.quantize)
    if settings.experts_device == "cpu" and not spec.has_experts:
        logger.warning("experts_device=cpu changes nothing in this model, which has no experts.")
    return source, _converted(checkpoint, settings)


class Wanted(NamedTuple):
    """What one pipeline is planned with."""

    checkpoint: Checkpoint
    settings: Settings
    portion: Portion = WHOLE

    def after(self, plan: Plan) -> "Wanted":
        """Without a multi-token head, if this plan has left it out."""
        return self._replace(checkpoint=plan.as_held(self.checkpoint))


class Roles(NamedTuple):
    main: Wanted
    prefill: Wanted | None


def split_roles(
    is_local: bool, source: ModelSource, checkpoint: Checkpoint, settings: Settings
) -> Roles:
    """On one machine, the two pipelines share out the cores and the NUMA nodes."""
    if not settings.prefill_stages:
        return Roles(Wanted(checkpoint, settings), None)
    both, portions = [settings, settings.prefill_side()], [WHOLE, WHOLE]
    has_host_experts = settings.experts_device == "cpu" and checkpoint.spec.has_experts
    if is_local and (has_host_experts or not any(may_use_gpus(o) and count_gpus() for o in both)):
        count = sum(own.num_stages or 1 for own in both) if uses_ray(settings) else 2
        share, edge = max(1, count_cores() // count), settings.prefill_stages
        if all((own.threads or share) <= share for own in both):
            portions = [Portion(edge, count, count), Portion(0, edge, count)]
        both = [own.replace(threads=own.threads or share) for own in both]
    stored = (checkpoint.spec.mtp and source.mtp.checkpoint) or source.checkpoint
    return Roles(*map(Wanted, (checkpoint, _converted(stored, both[1])), both, portions))


def _converted(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    for name in (settings.quantize, settings.dtype):
        if name not in (None, "auto"):
            checkpoint = checkpoint.converted(BY_SETTING[str(name)])
    return replace(checkpoint, chosen_kv_type=BY_SETTING.get(settings.kv_dtype))
