"""Finds the machines, surveys them, and plans on what they have."""

import contextlib
import logging
import os
import random
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cluster.inline import InlineSite
from cluster.pipeline import NoClusterError, Node, Pipeline, Site, Timeouts
from cluster.threaded import ThreadedSite
from coordinator.deployment.role import Role
from coordinator.planning.fallbacks import first_that_fits
from coordinator.planning.numa import WHOLE, Portion, narrowed
from coordinator.planning.planner import Plan
from coordinator.planning.slots import default_kind
from coordinator.planning.split import check_cuts
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.formats import open_model
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.model_files import ModelFiles
from stages.errors import StagelineError
from stages.kernels.choice import check_device
from stages.machine import count_cores, count_gpus
from stages.tensors.weight_types import BY_SETTING

logger = logging.getLogger("stageline")

_CONTENTION_S = 8


def read_model(model: str, settings: Settings) -> tuple[ModelSource, Checkpoint]:
    """With the source comes its checkpoint as the stages will hold it."""
    source = open_model(model, settings.revision, settings.rope_theta, settings.random_weights)
    checkpoint, spec = source.checkpoint, source.checkpoint.spec
    if settings.speculate == "mtp" and source.mtp.checkpoint is None:
        raise StagelineError(
            f"speculate='mtp' cannot be used with {model}: {source.mtp.problem}. Use "
            "speculate='ngram', a small model, or a copy that has a head."
        )
    if settings.speculate in (None, "mtp"):
        checkpoint = source.mtp.checkpoint or checkpoint
    check_cuts(settings.layers, settings.num_stages, spec)
    if settings.context is not None and settings.context > spec.context:
        raise StagelineError(
            f"context={settings.context} is more than the {spec.context} tokens that this model "
            f"was trained for; use {spec.context} or less."
        )
    if settings.prefill_stages:
        check_cuts(settings.prefill_layers, settings.prefill_stages, spec)
    quantised = _converted(checkpoint, settings.replace(dtype=None))
    if settings.quantize is not None and quantised.tensors == checkpoint.tensors:
        logger.warning("quantize=%s changes nothing in this model.", settings.quantize)
    if settings.experts_device == "cpu" and not spec.has_experts:
        logger.warning("experts_device=cpu changes nothing in this model, which has no experts.")
    return source, _converted(checkpoint, settings)


class Wanted(NamedTuple):
    """What one pipeline is planned with."""

    checkpoint: Checkpoint
    settings: Settings
    portion: Portion = WHOLE

    def after(self, plan: Plan) -> "Wanted":
        """Without a multi-token head, if this plan has left it out."""
        return self._replace(checkpoint=plan.as_held(self.checkpoint))


class Roles(NamedTuple):
    main: Wanted
    prefill: Wanted | None


def split_roles(
    is_local: bool, source: ModelSource, checkpoint: Checkpoint, settings: Settings
) -> Roles:
    """On one machine, the two pipelines share out the cores and the NUMA nodes."""
    if not settings.prefill_stages:
        return Roles(Wanted(checkpoint, settings), None)
    both, portions = [settings, settings.prefill_side()], [WHOLE, WHOLE]
    has_host_experts = settings.experts_device == "cpu" and checkpoint.spec.has_experts
    if is_local and (has_host_experts or not any(_uses_gpus(o) and count_gpus() for o in both)):
        count = sum(own.num_stages or 1 for own in both) if _uses_ray(settings) else 2
        share, edge = max(1, count_cores() // count), settings.prefill_stages
        if all((own.threads or share) <= share for own in both):
            portions = [Portion(edge, count, count), Portion(0, edge, count)]
        both = [own.replace(threads=own.threads or share) for own in both]
    stored = (checkpoint.spec.mtp and source.mtp.checkpoint) or source.checkpoint
    return Roles(*map(Wanted, (checkpoint, _converted(stored, both[1])), both, portions))


def _converted(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    for name in (settings.quantize, settings.dtype):
        if name not in (None, "auto"):
            checkpoint = checkpoint.converted(BY_SETTING[str(name)])
    return replace(checkpoint, chosen_kv_type=BY_SETTING.get(settings.kv_dtype))


def _uses_ray(settings: Settings) -> bool:
    if settings.runtime != "auto":
        return settings.runtime == "ray"
    if settings.address or settings.nodes or settings.prefill_stages:
        return True
    return (settings.num_stages or (count_gpus() if _uses_gpus(settings) else 1)) > 1


def _may_span_nodes(settings: Settings) -> bool:
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return _uses_ray(settings) and (ray_address(settings) is not None or is_connected)


@contextlib.contextmanager
def open_site(files: ModelFiles, settings: Settings, is_guest: bool = False) -> Iterator[Site]:
    """A guest's stages leave a cluster's cores for another pipeline to reserve."""
    site: Site
    roles = [settings, settings.prefill_side()] if settings.prefill_stages else [settings]
    uses_gpus = any(map(_uses_gpus, roles))
    if not _may_span_nodes(settings):
        uses_gpus = uses_gpus and count_gpus() > 0  # Ray also counts those that torch cannot use
        for device in {device for own in roles for device in own.devices} - {"auto", "cpu"}:
            check_device(device)
    if _uses_ray(settings):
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


def plan_on(
    site: Site, checkpoint: Checkpoint, settings: Settings, portion: Portion = WHOLE
) -> Plan:
    return plan_for(site, survey_for(site, settings), checkpoint, settings, portion)


def survey_for(site: Site, settings: Settings) -> list[Node]:
    """With wait_s, first give an autoscaler that long to bring what is missing."""
    nodes, count = site.survey(settings.nodes), settings.num_stages or 1
    kind = default_kind(nodes, settings)
    supply = _supply([node for node in nodes if not node.problem], kind)
    if not settings.wait_s or settings.nodes or supply >= count:
        return nodes
    site.wait_for(count, kind, settings.wait_s)
    return site.survey()


def plan_for(
    site: Site,
    nodes: Sequence[Node],
    checkpoint: Checkpoint,
    settings: Settings,
    portion: Portion = WHOLE,
) -> Plan:
    """An unfit node is left out, unless it is named or the stages would be short of devices."""
    unfit = [node for node in nodes if node.problem and (node.cores or node.gpus)]
    problems = " ".join(f"Node {node.address}: {node.problem}" for node in unfit)
    kind, fit = default_kind(nodes, settings), [node for node in nodes if node not in unfit]
    supply, count = _supply(fit, kind), settings.num_stages or 1
    is_short = supply < min(count, _supply(nodes, kind))
    if unfit and (settings.nodes or is_short or not all(own.may_be_left_out for own in unfit)):
        raise StagelineError(problems)
    try:
        plan = _plan(site, fit, checkpoint, settings, portion)
    except StagelineError as error:
        if unfit:
            raise type(error)(f"{problems} On the other nodes: {error}") from None
        raise
    notes = [f"Node {node.address} is left out: {node.problem}" for node in unfit]
    if settings.wait_s and not settings.nodes and site.is_shared and supply < count:
        what, later = ("GPUs", "") if kind == "cuda" else ("nodes", " They spread as nodes join.")
        there = f"there are {supply} of the {count} {what}"
        notes.append(f"After wait_s={settings.wait_s:g} {there}, so stages share.{later}")
    return replace(plan, notes=(*notes, *plan.notes))


def _supply(nodes: Sequence[Node], kind: str) -> int:
    """How many stages could each have a device of that kind."""
    return sum(len(node.gpus) if kind == "cuda" else node.cores > 0 for node in nodes)


def _plan(
    site: Site, nodes: Sequence[Node], checkpoint: Checkpoint, settings: Settings, portion: Portion
) -> Plan:
    shares_gpus = not site.is_shared if settings.share_gpus is None else settings.share_gpus

    def measure(nodes: Sequence[Node], kind: str) -> list[Node]:
        is_for_experts = (kind, settings.kernels) == ("cpu", "cuda")
        return site.measure(nodes, kind, checkpoint, "auto" if is_for_experts else settings.kernels)

    nodes = [narrowed(node, portion) for node in nodes]
    return first_that_fits(checkpoint, settings, nodes, site.runtime, shares_gpus, measure)


def provision(site: Site, wanted: Wanted, role: Role) -> tuple[Plan, Pipeline]:
    """Plan and take the devices. If another job gets one first, plan again on what is left.

    The last try shares the cores that it cannot have.
    """
    settings = wanted.settings
    deadline_s, timeouts = None, Timeouts(settings.stage_timeout_s, settings.step_timeout_s)
    while True:
        plan = plan_on(site, *wanted)
        is_last = deadline_s is not None and time.monotonic() > deadline_s
        placements = [slot.placement for slot in plan.slots]
        if pipeline := site.open(placements, timeouts, role.stage_title, not is_last):
            return plan, pipeline
        deadline_s = deadline_s or time.monotonic() + _CONTENTION_S + settings.wait_s
        if is_last:
            places = ", ".join(
                f"{slot.kind} on {slot.placement.node.address}" for slot in plan.slots
            )
            raise StagelineError(
                f"Ray cannot reserve {places}, because other jobs hold them. End those, or set "
                "wait_s to wait longer."
            )
        time.sleep(random.uniform(0.1, 1))  # so that two rivals do not collide again


def _uses_gpus(settings: Settings) -> bool:
    return settings.kernels != "cpu" and set(settings.devices) != {"cpu"}


def ray_address(settings: Settings) -> str | None:
    address = settings.address or os.environ.get("RAY_ADDRESS") or "local"
    if settings.address is None and address.startswith("http"):  # meant for `ray job submit`
        return None
    return None if address == "local" else address
