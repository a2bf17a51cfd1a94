"""Moves layers off a node, or back onto it, with the machinery of a recovery."""

from collections.abc import Sequence

from coordinator.engine import Engine
from coordinator.planning.planner import DoesNotFitError, Plan
from stages.errors import StagelineError


def move(engines: Sequence[Engine], node: str, is_drained: bool) -> None:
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
    has_moved = False
    for engine, planned in zip(engines[::-1], moves[::-1]):
        deployment = engine.deployment
        planned = _plan(engine, engines, node, drained) if has_moved else planned
        deployment.drained, deployment.move = drained, planned
        if planned:
            engine.renew()
            has_moved = True


def _plan(
    engine: Engine, engines: Sequence[Engine], node: str, drained: set[str]
) -> tuple[Plan, Plan] | None:
    deployment = engine.deployment
    others = {a for other in engines if other is not engine for a in other.deployment.cpu_nodes}
    if engine.error:  # a prefill side that has stopped holds no node
        return None
    try:
        return deployment.plan_move(drained, () if node in drained else others)
    except DoesNotFitError as error:
        remedy = "Add a node first."
        if deployment.settings.nodes:
            name = "nodes" if engine is engines[0] else "prefill_nodes"
            remedy = f"Only the addresses in {name} may be used; start again without it."
        raise StagelineError(f"Without {node}, {error}. {remedy}") from None
