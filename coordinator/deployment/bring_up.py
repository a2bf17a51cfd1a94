"""Gets one pipeline planned, placed and loaded."""

import contextlib
import logging
from collections.abc import Iterator
from functools import cache, partial

from cluster.pipeline import Site, StageFactory
from coordinator.deployment.deployment import Deployment, store_settings
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.fingerprint import fingerprint
from coordinator.deployment.provisioning import provision
from coordinator.deployment.role import MAIN, Role
from coordinator.deployment.wanted import Wanted
from coordinator.progress import Progress
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError

logger = logging.getLogger("stageline")


class HeadSuspectedError(StagelineError):
    """Weights could not be fetched or loaded, with a multi-token head that nobody asked for."""


def deploy(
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
    settings = wanted.settings
    if not site.is_shared:  # a bad folder shows before the weights load
        store_settings(settings).open_disk()
    plan, pipeline = provision(site, wanted, role)
    cleanup.callback(pipeline.close)
    checkpoint = plan.as_held(wanted.checkpoint)
    for line in plan.notes:
        logger.warning("%s", line if role is MAIN else f"{role.title}: {line}")
    if not site.is_shared:  # on a cluster, each node fetches its own part instead
        with _suspecting_head(checkpoint, settings):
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


def load(deployment: Deployment, files: ModelFiles, progress: Progress) -> None:
    with _suspecting_head(deployment.checkpoint, deployment.settings):
        if deployment.site.is_shared:
            files.hash_now()
            deployment.load(progress)
            return
        with files.hashing():
            deployment.load(progress)


@contextlib.contextmanager
def _suspecting_head(checkpoint: Checkpoint, settings: Settings) -> Iterator[None]:
    """A stage that runs out of memory cannot say why, so only another try can tell."""
    try:
        yield
    except StagelineError as error:
        if checkpoint.spec.mtp is None or settings.speculate == "mtp":
            raise
        raise HeadSuspectedError(str(error)) from error
