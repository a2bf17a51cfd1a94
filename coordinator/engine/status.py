"""Makes a Status of a deployment, and of the engine that drives it."""

from dataclasses import replace

from coordinator.deployment.deployment import Deployment
from coordinator.engine.runner import Engine
from coordinator.kv_transfer.handoff import Handoff
from coordinator.results import StageStatus, Status
from stages.checkpoints.source import ModelSource
from stages.step import BLOCK_SIZE


def describe(
    model: str, source: ModelSource, deployment: Deployment, prefill: Deployment | None
) -> Status:
    """Before any request."""
    plan = deployment.plan
    sizes = (plan.context, plan.chunk, plan.kv_tokens, plan.kv_tokens)
    is_exact = deployment.exactness.is_kept
    status = Status(model, deployment.site.runtime, is_exact, *sizes, deployment.stages)
    prefill_stages = prefill.stages if prefill else ()
    sampling, revision = dict(source.generation.sampler), source.files.commit
    return replace(status, prefill_stages=prefill_stages, sampling=sampling, revision=revision)


def report(model: str, source: ModelSource, engine: Engine, handoff: Handoff | None) -> Status:
    scheduler, deployment = engine.scheduler, engine.deployment
    with engine.lock:
        engine.drop_cancelled()
        status = replace(
            describe(model, source, deployment, handoff.prefill.deployment if handoff else None),
            kv_tokens=scheduler.memory.blocks.num_blocks * BLOCK_SIZE,
            free_kv_tokens=scheduler.memory.blocks.num_free * BLOCK_SIZE,
            stages=metered_stages(engine),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            steps=engine.meter.num_steps,
            generated_tokens=scheduler.num_generated,
            preemptions=scheduler.num_preemptions,
            drafted_tokens=scheduler.num_drafted,
            accepted_tokens=scheduler.num_accepted,
            epoch=engine.epoch,
            error=engine.error,
            is_ready=engine.is_serving,
            recoveries=engine.recovery.num_recoveries,
            events=tuple(deployment.events.latest.copy()),
        )
        if handoff is None:
            return status
        prefill = handoff.prefill
        return replace(
            status,
            waiting=status.waiting + handoff.num_waiting,
            recoveries=status.recoveries + prefill.recovery.num_recoveries,
            prefill_stages=metered_stages(prefill) if prefill.is_serving else (),
            handoffs=handoff.num_handed,
        )


def metered_stages(engine: Engine) -> tuple[StageStatus, ...]:
    stages, meter = engine.deployment.stages, engine.meter
    if len(stages) != len(meter.busy_s):  # in the middle of a move
        return stages
    return tuple(
        replace(s, busy_s=meter.busy_s[s.index], hop_s=meter.hop_s(s.index)) for s in stages
    )
