"""Moves layers off a node, or back onto it, with the machinery of a recovery."""

import contextlib
from collections.abc import Collection, Sequence

from coordinator.deployment.deployment import Deployment, Move
from coordinator.engine.runner import Runner
from coordinator.planning.planner import DoesNotFitError
from stages.errors import StagelineError


def move(engines: Sequence[Runner], node: str, is_drained: bool) -> None:
    """The plans are made on the caller's thread, so that a refusal disturbs no request."""
    first = engines[0].deployment
    if engines[0].error is not None:
        raise StagelineError(engines[0].error)
    known = first.site.addresses() | first.drained
    if not isinstance(node, str) or node not in known:
        raise StagelineError(
            f"There is no node {node!r:.80}; name one of {', '.join(sorted(known))}."
        )
    drained = first.drained | {node} if is_drained else first.drained - {node}
    moves = [_plan(engine, engines, node, drained) for engine in engines]  # each may refuse
    if any(moves):
        first.check_weights()
    has_moved = False
    for engine, planned in zip(engines[::-1], moves[::-1]):
        deployment = engine.deployment
        planned = _plan(engine, engines, node, drained) if has_moved else planned
        deployment.drained, deployment.move = drained, planned
        if planned:
            engine.renew()
            has_moved = True


def plan_move(
    deployment: Deployment, drained: set[str], crowded: Collection[str] = ()
) -> Move | None:
    """The move that keeps off these nodes and fills any vacancies, if one is needed.

    Failing that, one stage leaves a crowded node if an idle one can take it.
    """
    plan = deployment.plan
    addresses = [slot.placement.node.address for slot in plan.slots]
    lost = [i for i, address in enumerate(addresses) if address in drained]
    if lost or len(addresses) < deployment.num_wanted:
        moved = deployment.replan(plan, lost, drained)
        return None if moved.slots == plan.slots else Move(plan, moved)
    with contextlib.suppress(DoesNotFitError):
        for index in [i for i, address in enumerate(addresses) if address in crowded][:1]:
            moved = deployment.replan(plan, [index], drained | {*crowded})
            new = [slot for slot in moved.slots if slot not in plan.slots]
            if len(new) == 1 and not new[0].placement.node.is_busy:
                return Move(plan, moved)
    return None


def _plan(engine: Runner, engines: Sequence[Runner], node: str, drained: set[str]) -> Move | None:
    if engine.error:  # a prefill side that has stopped holds no node
        return None
    deployment = engine.deployment
    others = [s for other in engines if other is not engine for s in other.deployment.plan.slots]
    crowded = {slot.placement.node.address for slot in others if slot.kind == "cpu"}
    try:
        return plan_move(deployment, drained, () if node in drained else crowded)
    except DoesNotFitError as error:
        remedy = "Add a node first."
        if deployment.settings.nodes:
            name = deployment.role.nodes_setting
            remedy = f"Only the addresses in {name} may be used; start again without it."
        raise StagelineError(f"Without {node}, {error}. {remedy}") from None
