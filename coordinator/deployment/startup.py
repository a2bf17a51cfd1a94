"""From a model's name and the settings to running engines."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cluster.pipeline import CLOSED, StageFactory
from coordinator.deployment.bring_up import HeadSuspectedError, deploy, load
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.drafting import check_draft_device, deploy_small_model, read_small_model
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.fingerprint import fingerprint
from coordinator.deployment.naming import with_addresses
from coordinator.deployment.role import MAIN, PREFILL
from coordinator.deployment.sites import open_site
from coordinator.deployment.status import describe
from coordinator.deployment.upkeep import Upkeep
from coordinator.deployment.wanted import read_model, split_roles
from coordinator.engine.core import EngineCore
from coordinator.engine.failure_policy import FailurePolicy
from coordinator.engine.meter import Meter
from coordinator.engine.runner import Runner
from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.draft_model import DraftModel
from coordinator.frontend.input_processor import InputProcessor
from coordinator.kv_transfer.prefixes import Prefixes
from coordinator.kv_transfer.router import Router
from coordinator.planning.needs import expert_share, guess_rates, head_share, tokens_per_read
from coordinator.planning.planner import DoesNotFitError
from coordinator.progress import Progress
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.chunks import Limits
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.scheduler import Scheduler
from coordinator.scheduler.speculation.drafters import Guesser, NgramDrafter
from coordinator.scheduler.speculation.edited import EditedDrafter
from coordinator.scheduler.speculation.policy import Drafter, Speculation
from coordinator.scheduler.speculation.timing import DraftSpeed
from coordinator.scheduler.speculation.track_record import TrackRecords
from coordinator.settings import Settings
from coordinator.text.tokenizers.loading import tokenizer_for
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError

logger = logging.getLogger("stageline")


@dataclass(frozen=True)
class Started:
    source: ModelSource
    runner: Runner
    router: Router | None
    drafter: Deployment | None
    inputs: InputProcessor
    prefixes: Prefixes
    fingerprint: Callable[[], str]
    callbacks: Callbacks
    upkeep: Upkeep
    cleanup: contextlib.ExitStack

    @property
    def runners(self) -> list[Runner]:
        return [self.runner, self.router.prefill] if self.router else [self.runner]

    def close(self) -> None:
        """This may be called on one of our own threads, which cannot wait for itself."""
        if threading.current_thread().name.startswith("stageline-"):
            threading.Thread(target=self.cleanup.close).start()
        else:
            self.cleanup.close()


def start(model: str, settings: Settings, make_stage: StageFactory, progress: Progress) -> Started:
    """What headers can refuse is refused before Ray starts. A failure leaves nothing behind."""
    source, checkpoint = read_model(model, settings)
    try:
        return _start(model, source, checkpoint, settings, make_stage, progress)
    except (DoesNotFitError, HeadSuspectedError) as error:
        if checkpoint.spec.mtp is None or settings.speculate:
            raise
        reason = str(error)
    # A head that a plan had room for can still crowd out the other side, or fail to load.
    started = _start(model, source, checkpoint.without_mtp(), settings, make_stage, progress)
    logger.warning("The multi-token head is left out, as the start failed with it: %s", reason)
    return started


def _start(
    model: str,
    source: ModelSource,
    checkpoint: Checkpoint,
    settings: Settings,
    make_stage: StageFactory,
    progress: Progress,
) -> Started:
    tokenizer = tokenizer_for(source, settings.tokenizer, settings.chat_template)
    check_draft_device(settings)
    small = read_small_model(settings, tokenizer)
    with contextlib.ExitStack() as cleanup:
        files = ModelFiles(source, checkpoint)
        site = cleanup.enter_context(open_site(files, settings))
        settings, events = with_addresses(site, settings), Events()
        place = partial(deploy, cleanup, site, files, make_stage, events, Exactness(events))
        roles = split_roles(not site.is_shared, source, checkpoint, settings)
        prefill = None
        if roles.prefill:  # first, so that the other side is planned on what is left
            prefill = place(roles.prefill, PREFILL, settings.prefill_shape is not None)
            load(prefill, files, Progress())
        draft_model = own = None
        if small:
            other = prefill.plan if prefill else None
            own, where = deploy_small_model(cleanup, site, small, roles.main, other, events)
            draft_model = DraftModel(own, checkpoint.spec.vocab_size, where.is_sharing)
            draft_model.start()
            cleanup.callback(draft_model.close)
        main = place(roles.main.after(prefill.plan) if prefill else roles.main, MAIN)
        if settings.exact and not main.exactness.is_kept:
            raise StagelineError(
                "exact=True holds on CPUs or on one kind of GPU, with one dtype, and these stages "
                "have several. Choose like devices with nodes, device and experts_device."
            )
        progress.placed(describe(model, source, main, prefill, own))
        load(main, files, progress)

        spec = checkpoint.spec
        stop_ids = source.stop_token_ids.union(tokenizer.stop_token_ids if tokenizer else ())
        inputs = InputProcessor(
            tokenizer, spec.vocab_size, stop_ids, main.plan, spec.rope_switch, source.generation
        )
        cleanup.callback(inputs.close)  # after the engines, so that no reply sees its grammar fail
        (callbacks := Callbacks()).start()
        cleanup.callback(callbacks.stop)
        drafter = _text_drafter(settings, spec.vocab_size)
        core, router = make_core(main, drafter, draft_model.speed if draft_model else None), None
        if prefill:
            reader = _run(Runner(prefill, make_core(prefill, None), callbacks), cleanup)
            router = Router(core, main, reader)
        runner = _run(Runner(main, core, callbacks, router, draft_model), cleanup)
        identify = partial(fingerprint, files, checkpoint)
        prefixes = Prefixes(model, runner, identify, tokenizer)
        upkeep = Upkeep([runner, router.prefill] if router else [runner])
        if site.is_shared:
            cleanup.callback(upkeep.close)
            upkeep.start()
        parts = (source, runner, router, own, inputs, prefixes, identify, callbacks, upkeep)
        return Started(*parts, cleanup.pop_all())


def make_core(
    deployment: Deployment,
    drafter: Drafter | None,
    draft_speed: Callable[[], DraftSpeed | None] | None = None,
) -> EngineCore:
    """`drafter` guesses from the text. With None there are no drafts of any kind."""
    plan, settings, spec = deployment.plan, deployment.settings, deployment.checkpoint.spec
    per_read = max(tokens_per_read(slot.placement) for slot in plan.slots)
    cuts = [layers.start for _, layers in plan.split[1:]]
    guess, clock = guess_rates(spec, per_read, cuts), deployment.clock
    num_parallel, is_chunk_fixed = deployment.pipeline.num_parallel, settings.chunk is not None
    budget = Budget(guess, num_parallel, is_chunk_fixed, expert_share(spec))
    caching = (settings.prefix_cache, spec.lookback, plan.has_gpus or settings.kv_copies > 1)
    kv = KVManager(deployment.pools, spec.window, plan.chunk, *caching)
    limits = Limits(settings.max_running, plan.chunk, 1 if deployment.is_padded else plan.chunk)
    drafting = None
    if drafter:
        guesser = EditedDrafter(Guesser(drafter, records := TrackRecords()))
        drafting = Speculation(
            guesser, budget, spec.has_slots, records, draft_speed, clock, head_share(spec)
        )
    scheduler = Scheduler(kv, limits, budget, clock, drafting, has_disk=bool(settings.kv_store))
    policy, meter = FailurePolicy(settings.max_recoveries, clock), Meter(len(deployment.stages))
    num_rows = plan.chunk if deployment.is_padded else None
    return EngineCore(scheduler, budget, policy, meter, deployment.role, clock, num_rows)


def _text_drafter(settings: Settings, vocab_size: int) -> Drafter | None:
    if settings.speculate == "off":
        return None
    return NgramDrafter() if vocab_size <= sys.maxunicode else lambda request: ()


def _run(runner: Runner, cleanup: contextlib.ExitStack) -> Runner:
    runner.deployment.begin_epoch(0)
    runner.thread.start()
    cleanup.callback(runner.stop, CLOSED)
    if runner.deployment.settings.kv_store:
        cleanup.callback(runner.finish_storing)
    return runner
