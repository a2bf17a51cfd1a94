"""From a model's name and the settings to running engines."""

import contextlib
import logging
import sys
import threading
from dataclasses import dataclass
from functools import cache, partial

from cluster.pipeline import CLOSED, Site, StageFactory
from coordinator.deployment.deployment import Deployment, store_settings
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.fingerprint import fingerprint
from coordinator.deployment.provisioning import (
    Wanted,
    open_site,
    provision,
    read_model,
    split_roles,
)
from coordinator.deployment.role import MAIN, PREFILL, Role
from coordinator.deployment.status import describe
from coordinator.engine.core import EngineCore
from coordinator.engine.failure_policy import FailurePolicy
from coordinator.engine.meter import Meter
from coordinator.engine.runner import Runner
from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.draft_model import DraftModel
from coordinator.frontend.input_processor import InputProcessor
from coordinator.kv_transfer.prefixes import Prefixes
from coordinator.kv_transfer.router import Router
from coordinator.planning.needs import expert_share, guess_rates
from coordinator.progress import Progress
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.chunks import Limits
from coordinator.scheduler.drafters import NgramDrafter, given_guesses
from coordinator.scheduler.edited_drafts import EditedDrafter
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.scheduler import Scheduler
from coordinator.scheduler.speculation import Drafter, Speculation
from coordinator.settings import Settings
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tokenizers.loading import tokenizer_for
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError
from stages.stage import Stage

logger = logging.getLogger("stageline")

_SAMPLE_TEXT = "The 12 quick foxes jumped; f(x) -> y.\n"


@dataclass(frozen=True)
class Started:
    source: ModelSource
    runner: Runner
    router: Router | None
    inputs: InputProcessor
    prefixes: Prefixes
    callbacks: Callbacks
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
    tokenizer = tokenizer_for(source, settings.tokenizer, settings.chat_template)
    with contextlib.ExitStack() as cleanup:
        drafter, draft_model = _drafter(settings, checkpoint, tokenizer, cleanup)
        files = ModelFiles(source)
        site = cleanup.enter_context(open_site(files, settings))
        events = Events()
        deploy = partial(_deploy, cleanup, site, files, make_stage, events, Exactness(events))
        roles = split_roles(not site.is_shared, source, checkpoint, settings)
        prefill = None
        if roles.prefill:  # first, so that the other side is planned on what is left
            prefill = deploy(roles.prefill, PREFILL, settings.prefill_shape is not None)
            _load(prefill, files, Progress())
        main = deploy(roles.main, MAIN)
        if settings.exact and not main.exactness.is_kept:
            raise StagelineError(
                "exact=True holds on CPUs or on one kind of GPU, with one dtype, and these stages "
                "have several. Choose like devices with nodes, device and experts_device."
            )
        progress.placed(describe(model, source, main, prefill))
        _load(main, files, progress)

        spec = checkpoint.spec
        stop_ids = source.stop_token_ids.union(tokenizer.stop_token_ids if tokenizer else ())
        inputs = InputProcessor(
            tokenizer, spec.vocab_size, stop_ids, main.plan, spec.rope_switch, source.generation
        )
        cleanup.callback(inputs.close)  # after the engines, so that no reply sees its grammar fail
        (callbacks := Callbacks()).start()
        cleanup.callback(callbacks.stop)
        core, router = make_core(main, drafter), None
        if prefill:
            reader = _run(Runner(prefill, make_core(prefill, None), callbacks), cleanup)
            router = Router(core, main, reader)
        follow = draft_model.follow if draft_model else None
        runner = _run(Runner(main, core, callbacks, router, follow), cleanup)
        prefixes = Prefixes(model, runner, partial(fingerprint, files, checkpoint), tokenizer)
        return Started(source, runner, router, inputs, prefixes, callbacks, cleanup.pop_all())


def make_core(deployment: Deployment, drafter: Drafter | None) -> EngineCore:
    plan, settings, spec = deployment.plan, deployment.settings, deployment.checkpoint.spec
    placements = [slot.placement for slot in plan.slots]
    tokens_per_read = max(3 * each.threads if each.uses_cores else 150 for each in placements)
    cuts = [layers.start for _, layers in plan.split[1:]]
    guess, clock = guess_rates(spec, tokens_per_read, cuts), deployment.clock
    num_parallel, is_chunk_fixed = deployment.pipeline.num_parallel, settings.chunk is not None
    budget = Budget(guess, num_parallel, is_chunk_fixed, expert_share(spec))
    caching = (settings.prefix_cache, spec.lookback, plan.has_gpus or settings.kv_copies > 1)
    kv = KVManager(deployment.pools, spec.window, plan.chunk, *caching)
    limits = Limits(settings.max_running, plan.chunk, 1 if deployment.is_padded else plan.chunk)
    drafting = Speculation(EditedDrafter(drafter), budget, spec.has_slots) if drafter else None
    scheduler = Scheduler(kv, limits, budget, clock, drafting, has_disk=bool(settings.kv_store))
    policy, meter = FailurePolicy(settings.max_recoveries, clock), Meter(len(deployment.stages))
    num_rows = plan.chunk if deployment.is_padded else None
    return EngineCore(scheduler, budget, policy, meter, deployment.role, clock, num_rows)


def _drafter(
    settings: Settings,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    cleanup: contextlib.ExitStack,
) -> tuple[Drafter | None, DraftModel | None]:
    model, spec = settings.speculate or "ngram", checkpoint.spec
    if model == "off":
        return None, None
    if model == "ngram":
        return NgramDrafter() if spec.vocab_size <= sys.maxunicode else None, None
    own = Settings(
        runtime="inline",
        device=settings.draft_device,
        threads=settings.draft_threads,
        speculate="off",
    )
    try:
        small = start(model, own, Stage, Progress())
    except StagelineError as error:
        raise StagelineError(
            f"speculate is not off, ngram or a model that loads: {error}"
        ) from None
    cleanup.callback(small.close)
    other = small.inputs.tokenizer
    if tokenizer and other and tokenizer.encode(_SAMPLE_TEXT) != other.encode(_SAMPLE_TEXT):
        raise StagelineError(
            f"speculate={model!r} has another tokenizer, so its drafts would be wrong. Use a "
            "small model of the same family, or ngram."
        )
    return given_guesses, DraftModel(small.runner, small.inputs, spec.vocab_size)


def _deploy(
    cleanup: contextlib.ExitStack,
    site: Site,
    files: ModelFiles,
    make_stage: StageFactory,
    events: Events,
    exactness: Exactness,
    wanted: Wanted,
    role: Role,
    is_padded: bool = False,
) -> Deployment:
    checkpoint, settings, _ = wanted
    if not site.is_shared:  # a bad folder shows before the weights load
        store_settings(settings).open_disk()
    plan, pipeline = provision(site, wanted, role)
    cleanup.callback(pipeline.close)
    for line in plan.notes:
        logger.warning("%s", line if role is MAIN else f"On the prefill side: {line}")
    if not site.is_shared:  # on a cluster, each node fetches its own part instead
        checkpoint = files.download_whole(checkpoint)
    parts = (plan, pipeline, make_stage, events, exactness, role, is_padded)
    known = cache(partial(fingerprint, files, checkpoint))
    return Deployment(
        site,
        checkpoint,
        settings,
        *parts,
        check_weights=files.check_available,
        fingerprint=known,
        model_name=files.model_name,
    )


def _load(deployment: Deployment, files: ModelFiles, progress: Progress) -> None:
    if deployment.site.is_shared:
        files.hash_now()
        deployment.load(progress)
        return
    with files.hashing():
        deployment.load(progress)


def _run(runner: Runner, cleanup: contextlib.ExitStack) -> Runner:
    runner.deployment.begin_epoch(0)
    runner.thread.start()
    cleanup.callback(runner.stop, CLOSED)
    if runner.deployment.settings.kv_store:
        cleanup.callback(runner.finish_storing)
    return runner
