"""Makes a Status of a deployment, and of the engine that drives it."""

from dataclasses import replace

from coordinator.deployment import Deployment
from coordinator.engine import Engine
from coordinator.results import StageStatus, Status
from stages.step import BLOCK_SIZE


def describe(model: str, deployment: Deployment) -> Status:
    """Before any request."""
    plan = deployment.plan
    sizes = (plan.context, plan.chunk, plan.kv_tokens, plan.kv_tokens)
    return Status(model, deployment.site.runtime, deployment.is_exact, *sizes, deployment.stages)


def report(model: str, engine: Engine) -> Status:
    scheduler, deployment = engine.scheduler, engine.deployment
    with engine.lock:
        engine.drop_cancelled()
        return replace(
            describe(model, deployment),
            kv_tokens=scheduler.memory.blocks.num_blocks * BLOCK_SIZE,
            free_kv_tokens=scheduler.memory.blocks.num_free * BLOCK_SIZE,
            stages=metered_stages(engine),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            steps=engine.meter.num_steps,
            generated_tokens=scheduler.num_generated,
            preemptions=scheduler.num_preemptions,
            epoch=engine.epoch,
            error=engine.error,
            is_ready=engine.is_ready and engine.error is None,
            recoveries=engine.recovery.num_recoveries,
            events=tuple(deployment.events.latest.copy()),
        )


def metered_stages(engine: Engine) -> tuple[StageStatus, ...]:
    stages, meter = engine.deployment.stages, engine.meter
    if len(stages) != len(meter.busy_s):  # in the middle of a move
        return stages
    return tuple(
        replace(s, busy_s=meter.busy_s[s.index], hop_s=meter.hop_s(s.index)) for s in stages
    )
