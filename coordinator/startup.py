"""From a model's name and the settings to a running engine."""

import contextlib
import os
import time
from dataclasses import dataclass

from cluster.inline import InlinePipeline
from cluster.pipeline import Pipeline, StageFactory
from coordinator.block_pool import BlockPool
from coordinator.engine import Engine
from coordinator.intake import Intake
from coordinator.kv_size import size_kv
from coordinator.planner import Plan, make_plan, token_cost
from coordinator.results import StageStatus, Status
from coordinator.scheduler import Limits, Scheduler
from coordinator.settings import Settings
from coordinator.text.loading import tokenizer_for
from stages.checkpoints.formats import open_model
from stages.stage import StageConfig
from stages.step import BLOCK_SIZE


class Progress:
    """Hears how start-up is going, on the thread that starts. Override what you want to show."""

    def placed(self, status: Status) -> None:
        """The stages have their places, and are about to load."""

    def loading(self, stage: int, loaded_bytes: int) -> None:
        """A stage has loaded this much of its `weight_bytes`."""


@dataclass(frozen=True)
class Started:
    engine: Engine
    intake: Intake
    status: Status  # before any request
    cleanup: contextlib.ExitStack


def start(model: str, settings: Settings, make_stage: StageFactory, progress: Progress) -> Started:
    """Whatever can be refused is refused before Ray starts. A failure leaves nothing behind."""
    source = open_model(model, settings.revision, settings.rope_theta, settings.random_weights)
    plan = make_plan(source.checkpoint, settings)
    tokenizer = tokenizer_for(source, settings.tokenizer, settings.chat_template)
    with contextlib.ExitStack() as cleanup:
        pipeline = _open_pipeline(plan, settings.address)
        cleanup.callback(pipeline.close)
        num_blocks, context = size_kv(plan, pipeline.hosts, settings)
        status = _describe(model, plan, pipeline, num_blocks * BLOCK_SIZE, context)
        progress.placed(status)
        configs = [
            StageConfig(index, plan.checkpoint, layers, num_blocks, plan.max_rows)
            for index, layers in enumerate(plan.layers)
        ]
        pipeline.load(configs, make_stage, progress.loading)

        limits = Limits(
            num_parallel=pipeline.num_parallel,
            # One more than the stages, so that the first has a prompt chunk waiting.
            max_in_flight=pipeline.num_parallel + (pipeline.num_parallel > 1),
            max_running=settings.max_running,
            chunk=plan.chunk,
            budget=plan.budget,
            prefix_cache=settings.prefix_cache,
        )
        spec = plan.checkpoint.spec
        scheduler = Scheduler(BlockPool(num_blocks), limits, token_cost(spec), time.monotonic)
        engine = Engine(pipeline, scheduler)
        engine.start()
        cleanup.callback(engine.stop, "This Coordinator is closed; make a new one.")
        stop_ids = source.stop_token_ids.union(tokenizer.stop_token_ids if tokenizer else ())
        intake = Intake(
            tokenizer, spec.vocab_size, stop_ids, context, status.kv_tokens, spec.rope_switch
        )
        return Started(engine, intake, status, cleanup.pop_all())


def _open_pipeline(plan: Plan, address: str | None) -> Pipeline:
    if plan.runtime == "inline":
        return InlinePipeline(len(plan.layers), plan.seat)
    from cluster.ray_pipeline import RayPipeline  # the inline runtime works without Ray

    address = address or os.environ.get("RAY_ADDRESS") or "local"
    return RayPipeline(len(plan.layers), plan.seat, None if address == "local" else address)


def _describe(model: str, plan: Plan, pipeline: Pipeline, kv_tokens: int, context: int) -> Status:
    stages = tuple(
        StageStatus(
            index=index,
            node=host.node,
            pid=host.pid,
            layers=layers,
            device=host.device,
            kernels=plan.seat.kernels,
            threads=plan.seat.threads,
            weight_bytes=plan.checkpoint.weight_bytes(layers),
            kv_bytes=plan.checkpoint.kv_bytes_per_token(layers) * kv_tokens,
        )
        for index, (layers, host) in enumerate(zip(plan.layers, pipeline.hosts))
    )
    exact = all(host.is_exact for host in pipeline.hosts)
    return Status(model, plan.runtime, exact, context, plan.chunk, kv_tokens, kv_tokens, stages)
