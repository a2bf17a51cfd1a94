"""From a model's name and the settings to a running engine."""

import contextlib
import logging
import threading
import time
from dataclasses import dataclass

from cluster.pipeline import Pipeline, StageFactory
from coordinator.arranging import arrange, open_site, read_model
from coordinator.engine import Engine
from coordinator.intake import Intake
from coordinator.memory import Memory
from coordinator.pace import Pace
from coordinator.planning.needs import guess_rates
from coordinator.planning.planner import Plan, size_kv, with_free_memory
from coordinator.results import StageStatus, Status
from coordinator.scheduler import Limits, Scheduler
from coordinator.settings import Settings
from coordinator.text.loading import tokenizer_for
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.shared_file import download_whole
from stages.errors import StagelineError
from stages.model.spec import ModelSpec
from stages.stage import StageConfig
from stages.step import Capacity

logger = logging.getLogger("stageline")


class Progress:
    """Hears how start-up is going, on the thread that starts. Override what you want to show."""

    def placed(self, status: Status) -> None:
        """The stages have their places, and are about to load."""

    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None:
        """A stage's node has received this much of the weights that it lacked."""

    def loading(self, stage: int, loaded_bytes: int) -> None:
        """A stage has loaded this much of its `weight_bytes`."""


@dataclass(frozen=True)
class Started:
    engine: Engine
    intake: Intake
    status: Status  # before any request
    cleanup: contextlib.ExitStack

    def close(self) -> None:
        """This may be called on the engine's thread, which cannot wait for itself."""
        if threading.current_thread() is self.engine.thread:
            threading.Thread(target=self.cleanup.close).start()
        else:
            self.cleanup.close()


def start(model: str, settings: Settings, make_stage: StageFactory, progress: Progress) -> Started:
    """What headers can refuse is refused before Ray starts. A failure leaves nothing behind."""
    source, checkpoint = read_model(model, settings)
    tokenizer = tokenizer_for(source, settings.tokenizer, settings.chat_template)
    with contextlib.ExitStack() as cleanup:
        site = cleanup.enter_context(open_site(source, settings))
        plan, pipeline = arrange(site, checkpoint, settings)
        cleanup.callback(pipeline.close)
        for line in plan.notes:
            logger.warning("%s", line)
        status = _describe(model, site.runtime, plan, pipeline)
        if settings.exact and not status.exact:
            raise StagelineError(
                "exact=True holds on one kind of device, and these stages have several. "
                "Choose like devices with nodes and device."
            )
        if not site.is_shared:  # on a cluster, each node fetches its own part instead
            checkpoint = download_whole(checkpoint, source.files)
        progress.placed(status)
        plan = _load(pipeline, plan, checkpoint, settings, make_stage, progress)

        spec = checkpoint.spec
        engine = Engine(pipeline, _scheduler(spec, plan, settings, pipeline.num_parallel))
        engine.start()
        cleanup.callback(engine.stop, "This Coordinator is closed; make a new one.")
        stop_ids = source.stop_token_ids.union(tokenizer.stop_token_ids if tokenizer else ())
        intake = Intake(
            tokenizer, spec.vocab_size, stop_ids, plan.context, plan.kv_tokens, spec.rope_switch
        )
        status = _describe(model, site.runtime, plan, pipeline)
        return Started(engine, intake, status, cleanup.pop_all())


def _load(
    pipeline: Pipeline,
    plan: Plan,
    checkpoint: Checkpoint,
    settings: Settings,
    make_stage: StageFactory,
    progress: Progress,
) -> Plan:
    """On GPUs, KV gets what is really free after the weights and a worst-case Step."""
    has_gpu = any(slot.kind == "cuda" for slot, _ in plan.split)
    capacity = Capacity(*(min(1, count) for count in plan.capacity)) if has_gpu else plan.capacity
    configs = [
        StageConfig(index, checkpoint, layers, capacity, plan.chunk, plan.max_rows)
        for index, (_, layers) in enumerate(plan.split)
    ]
    pipeline.load(configs, make_stage, progress)
    if not has_gpu:
        return plan
    measured = with_free_memory(plan, pipeline.rehearse(min(plan.context, plan.kv_tokens)))
    final = size_kv(measured, settings, checkpoint.spec.context)
    for line in set(final.notes).difference(plan.notes):
        logger.warning("%s", line)
    pipeline.resize(final.capacity)
    return final


def _scheduler(spec: ModelSpec, plan: Plan, settings: Settings, num_parallel: int) -> Scheduler:
    tokens_per_read = max(150 if s.kind == "cuda" else 3 * s.seat.threads for s, _ in plan.split)
    pace = Pace(guess_rates(spec, tokens_per_read), num_parallel, settings.chunk is not None)
    memory = Memory(plan.capacity, spec.window, plan.chunk, settings.prefix_cache)
    return Scheduler(memory, Limits(settings.max_running, plan.chunk), pace, time.monotonic)


def _describe(model: str, runtime: str, plan: Plan, pipeline: Pipeline) -> Status:
    stages, kinds = [], set()
    for index, ((slot, layers), host) in enumerate(zip(plan.split, pipeline.hosts)):
        seat, (weight_bytes, kv_bytes, working_bytes) = slot.seat, plan.memory(index)
        kinds.add(seat.node.gpu_name if slot.kind == "cuda" else seat.node.processor)
        stages.append(
            StageStatus(
                index=index,
                node=seat.node.address,
                pid=host.pid,
                layers=layers,
                device=host.device,
                kernels=host.kernels,
                threads=seat.threads,
                weight_bytes=weight_bytes,
                kv_bytes=kv_bytes,
                working_bytes=working_bytes,
            )
        )
    exact = len(kinds) == 1 and all(host.is_exact for host in pipeline.hosts)
    sizes = (plan.context, plan.chunk, plan.kv_tokens, plan.kv_tokens)
    return Status(model, runtime, exact, *sizes, tuple(stages))
