"""Surveys a site's machines, plans on what they have, and takes the devices."""

import random
import time
from collections.abc import Sequence
from dataclasses import replace

from cluster.pipeline import Node, Pipeline, Site, Timeouts
from coordinator.deployment.last_split import keep_split, with_last_split
from coordinator.deployment.role import Role
from coordinator.deployment.wanted import Wanted
from coordinator.planning.fallbacks import first_that_fits
from coordinator.planning.numa import WHOLE, Portion, narrowed
from coordinator.planning.planner import Plan
from coordinator.planning.slots import default_kind
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError

_CONTENTION_S = 8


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
    plan = first_that_fits(checkpoint, settings, nodes, site.runtime, shares_gpus, measure)
    return with_last_split(plan, settings, checkpoint.spec.context)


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
            keep_split(plan, settings)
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
