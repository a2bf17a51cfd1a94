"""Makes a Status of a deployment, and of its engine's latest snapshot."""

from dataclasses import fields, replace

from coordinator.deployment.deployment import Deployment
from coordinator.deployment.upkeep import Upkeep
from coordinator.engine.core import State
from coordinator.engine.runner import Runner
from coordinator.engine.snapshot import Snapshot
from coordinator.kv_transfer.router import Router
from coordinator.results import StageStatus, Status
from stages.checkpoints.source import ModelSource
from stages.store.messages import Tier

_FROM_SNAPSHOT = {field.name for field in fields(Status)}.intersection(Snapshot._fields) - {
    "hit_tokens"
}


def describe(
    model: str,
    source: ModelSource,
    deployment: Deployment,
    prefill: Deployment | None,
    drafter: Deployment | None,
) -> Status:
    """Before any request."""
    plan = deployment.plan
    sizes = (plan.context, plan.chunk, plan.kv_tokens, plan.kv_tokens)
    is_exact = deployment.exactness.is_kept
    status = Status(model, deployment.site.runtime, is_exact, *sizes, deployment.stages)
    status = replace(status, draft_stages=drafter.stages if drafter else ())
    prefill_stages = prefill.stages if prefill else ()
    sampling, revision = dict(source.generation.sampler), source.files.commit
    return replace(status, prefill_stages=prefill_stages, sampling=sampling, revision=revision)


def report(
    model: str,
    source: ModelSource,
    runner: Runner,
    router: Router | None,
    drafter: Deployment | None,
    upkeep: Upkeep,
) -> Status:
    deployment, now = runner.deployment, runner.current()
    status = replace(
        describe(model, source, deployment, None, drafter),
        stages=_metered_stages(deployment, now),
        is_ready=now.state is State.SERVING,
        events=tuple(deployment.events.latest.copy()),
        hit_tokens={tier.name.lower(): count for tier, count in zip(Tier, now.hit_tokens)},
        stored_bytes=_stored_bytes(deployment),
        is_below_plan=deployment.is_below_plan,
        spares=upkeep.spares,
        drained=tuple(sorted(deployment.drained)),
        **{name: getattr(now, name) for name in _FROM_SNAPSHOT},
    )
    if router is None:
        return status
    other = router.prefill.snapshot
    is_up = other.state is State.SERVING
    return replace(
        status,
        recoveries=status.recoveries + other.recoveries,
        prefill_stages=_metered_stages(router.prefill.deployment, other) if is_up else (),
        handoffs=router.num_handed,
        is_below_plan=status.is_below_plan or not is_up or router.prefill.deployment.is_below_plan,
    )


def _metered_stages(deployment: Deployment, now: Snapshot) -> tuple[StageStatus, ...]:
    stages = deployment.stages
    if len(stages) != len(now.busy_s):  # in the middle of a move
        return stages
    return tuple(replace(s, busy_s=now.busy_s[s.index], hop_s=now.hops_s[s.index]) for s in stages)


def _stored_bytes(deployment: Deployment) -> dict[str, int]:
    """A CPU stage's pool is the first tier itself, so by default there is nobody to ask."""
    settings = deployment.settings
    has_any = settings.kv_store or settings.kv_copies > 1 or deployment.plan.has_gpus
    return dict(zip(("memory", "disk"), deployment.pipeline.store_usage() if has_any else (0, 0)))
