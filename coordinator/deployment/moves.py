"""Chooses the move that one pipeline makes for a drain, a restore, or a return to its plan."""

import contextlib
from collections.abc import Collection, Mapping, Sequence

from cluster.pipeline import Node
from coordinator.deployment.deployment import Deployment, Move
from coordinator.planning.numa import usable_numa_nodes
from coordinator.planning.planner import DoesNotFitError, Plan
from coordinator.planning.replanning import replan
from coordinator.planning.returning import is_same_split, return_to


def plan_move(
    deployment: Deployment,
    drained: set[str],
    crowded: Collection[str] = (),
    promised_bytes: Mapping[str, int] | None = None,
    only: Collection[str] | None = None,
    newcomer: str | None = None,
) -> Move | None:
    """The first of these that applies, onto any node or `only` those with these ids.

    Keep off the drained addresses. Return to the plan, or fill its vacancies. Leave a node that is
    `crowded` by another pipeline, or by its own stages. Grow onto the `newcomer`.
    """
    plan, home = deployment.plan, deployment.home
    lost = [i for i, slot in enumerate(plan.slots) if slot.placement.node.address in drained]
    is_short, is_away = len(plan.split) < len(home.split), not is_same_split(plan, home)
    is_crowded = not plan.addresses.isdisjoint(crowded)
    if not (lost or is_away or is_crowded or deployment.lacks_nodes or newcomer):
        return None
    spares = deployment.spares(drained, lambda n: only is None or n.id in only, promised_bytes)
    if lost or is_short:
        moved = deployment.replan(plan, lost, spares)
        return None if moved.slots == plan.slots else Move(plan, moved)
    if is_away and (planned := return_to(home, plan, (), spares)):
        return Move(plan, planned)
    idle = [node for node in spares if deployment.is_idle(node) and node.address not in crowded]
    with contextlib.suppress(DoesNotFitError):
        if better := _apart(deployment, crowded, idle) or _grown(deployment, newcomer, idle):
            return Move(plan, better, is_new_home=True)
    return None


def _apart(deployment: Deployment, crowded: Collection[str], idle: Sequence[Node]) -> Plan | None:
    """One stage leaves another pipeline's node, or all that divide its NUMA nodes among them."""
    plan = deployment.plan
    addresses = [slot.placement.node.address for slot in plan.slots]
    leaving = [i for i, address in enumerate(addresses) if address in crowded][:1]
    if leaving and plan.slots[leaving[0]].placement.binding:
        leaving = [i for i, address in enumerate(addresses) if address == addresses[leaving[0]]]
    if not leaving and deployment.lacks_nodes:
        leaving = [i for i, address in enumerate(addresses) if address in addresses[:i]]
        leaving = leaving[::-1][: len(idle)]
    if not (leaving and idle):
        return None
    moved = replan(plan, leaving, idle, len(plan.split), deployment.settings)
    new = [slot.placement.node for slot in moved.slots if slot not in plan.slots]
    return moved if 0 < len(new) <= len(leaving) and not any(n.is_busy for n in new) else None


def _grown(deployment: Deployment, address: str | None, idle: Sequence[Node]) -> Plan | None:
    plan, node = deployment.plan, next((own for own in idle if own.address == address), None)
    if node is None:
        return None
    num_places = len(node.gpus) if plan.has_gpus else max(1, len(usable_numa_nodes(node)))
    moved = replan(plan, (), [node], len(plan.split) + num_places, deployment.settings)
    return moved if moved.addresses > plan.addresses else None
