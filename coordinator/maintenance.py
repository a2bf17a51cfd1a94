"""Moves layers off a node, or back onto it, with the machinery of a recovery."""

from collections.abc import Sequence

from coordinator.engine import Engine
from coordinator.planning.planner import DoesNotFitError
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
    try:
        moves = [engine.deployment.plan_move(drained) for engine in engines]
    except DoesNotFitError as error:
        raise StagelineError(f"Without {node}, {error}. Add a node first.") from None
    for engine, planned in zip(engines, moves):
        engine.deployment.drained, engine.deployment.move = drained, planned
        if planned:
            engine.renew()
