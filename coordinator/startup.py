"""From a model's name and the settings to a running engine."""

import contextlib
import logging
import threading
from dataclasses import dataclass

from cluster.pipeline import StageFactory
from coordinator.arranging import arrange, open_site, read_model
from coordinator.deployment import Deployment
from coordinator.engine import Engine
from coordinator.events import Events
from coordinator.intake import Intake
from coordinator.memory import Memory
from coordinator.pace import Pace
from coordinator.planning.needs import guess_rates
from coordinator.progress import Progress
from coordinator.reporting import describe
from coordinator.scheduler import Limits, Scheduler
from coordinator.settings import Settings
from coordinator.text.loading import tokenizer_for
from stages.checkpoints.shared_file import download_whole
from stages.errors import StagelineError

logger = logging.getLogger("stageline")


@dataclass(frozen=True)
class Started:
    engine: Engine
    intake: Intake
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
        plan, pipeline = arrange(site, checkpoint, settings, "Stage")
        cleanup.callback(pipeline.close)
        for line in plan.notes:
            logger.warning("%s", line)
        deployment = Deployment(site, checkpoint, settings, plan, pipeline, make_stage, Events())
        if settings.exact and not deployment.is_exact:
            raise StagelineError(
                "exact=True holds on one kind of device, and these stages have several. "
                "Choose like devices with nodes and device."
            )
        if not site.is_shared:  # on a cluster, each node fetches its own part instead
            deployment.checkpoint = download_whole(checkpoint, source.files)
        progress.placed(describe(model, deployment))
        deployment.load(progress)

        engine = make_engine(deployment)
        engine.begin()
        engine.thread.start()
        cleanup.callback(engine.stop, "This Coordinator is closed; make a new one.")
        spec, plan = checkpoint.spec, deployment.plan
        stop_ids = source.stop_token_ids.union(tokenizer.stop_token_ids if tokenizer else ())
        intake = Intake(
            tokenizer, spec.vocab_size, stop_ids, plan.context, plan.kv_tokens, spec.rope_switch
        )
        return Started(engine, intake, cleanup.pop_all())


def make_engine(deployment: Deployment) -> Engine:
    plan, settings, spec = deployment.plan, deployment.settings, deployment.checkpoint.spec
    tokens_per_read = max(150 if s.kind == "cuda" else 3 * s.seat.threads for s, _ in plan.split)
    guess = guess_rates(spec, tokens_per_read)
    pace = Pace(guess, deployment.pipeline.num_parallel, settings.chunk is not None)
    memory = Memory(plan.capacity, spec.window, plan.chunk, settings.prefix_cache)
    scheduler = Scheduler(memory, Limits(settings.max_running, plan.chunk), pace, deployment.clock)
    return Engine(deployment, scheduler, pace)
