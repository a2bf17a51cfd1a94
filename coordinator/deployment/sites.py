"""Chooses the runtime that the settings call for, and opens its site."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from cluster.inline import InlineSite
from cluster.pipeline import NoClusterError, Site
from cluster.threaded import ThreadedSite
from coordinator.settings import Settings
from stages.checkpoints.storage.model_files import ModelFiles
from stages.kernels.choice import check_device
from stages.machine import count_gpus

logger = logging.getLogger("stageline")


@contextlib.contextmanager
def open_site(files: ModelFiles, settings: Settings, is_guest: bool = False) -> Iterator[Site]:
    """A guest's stages leave a cluster's cores for another pipeline to reserve."""
    site: Site
    roles = [settings, settings.prefill_side()] if settings.prefill_stages else [settings]
    uses_gpus = any(map(may_use_gpus, roles))
    if not _may_span_nodes(settings):
        uses_gpus = uses_gpus and count_gpus() > 0  # Ray also counts those that torch cannot use
        for device in {device for own in roles for device in own.devices} - {"auto", "cpu"}:
            check_device(device)
    if uses_ray(settings):
        # Imported here, because the inline runtime works without Ray and ZeroMQ.
        from cluster.ray_runtime.site import RaySite
        from cluster.transport.ring import Network

        ports = settings.link_ports and range(settings.link_ports[0], settings.link_ports[1] + 1)
        network = Network(settings.link_security != "off", ports or None)
        count = sum(own.num_stages or 1 for own in roles)
        options = (network, uses_gpus, is_guest, files.model_name)
        join = partial(RaySite, ray_address(settings), count, files.shared, *options)
        site = _when_up(join, settings.wait_s)
    elif settings.runtime == "auto" and settings.kernels in ("auto", "cpu"):
        site = ThreadedSite(uses_gpus)
    else:
        site = InlineSite(uses_gpus)
    with contextlib.closing(site):
        yield site


def _when_up(join: Callable[[], Site], wait_s: float) -> Site:
    deadline_s, has_said = time.monotonic() + wait_s, False
    while True:
        try:
            return join()
        except NoClusterError as error:
            if time.monotonic() >= deadline_s:
                raise
            if not has_said:
                logger.warning("Waiting up to %g s for the cluster. %s", wait_s, error)
            has_said = True
        time.sleep(1)


def may_use_gpus(settings: Settings) -> bool:
    return settings.kernels != "cpu" and set(settings.devices) != {"cpu"}


def ray_address(settings: Settings) -> str | None:
    address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
    if settings.address is None and address.startswith("http"):  # meant for `ray job submit`
        return None
    return None if address == "local" else address


def uses_ray(settings: Settings) -> bool:
    if settings.runtime != "auto":
        return settings.runtime == "ray"
    if settings.address or settings.nodes or settings.prefill_stages:
        return True
    return (settings.num_stages or (count_gpus() if may_use_gpus(settings) else 1)) > 1


def _may_span_nodes(settings: Settings) -> bool:
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return uses_ray(settings) and (ray_address(settings) is not None or is_connected)
