"""Moves layers off a node, or back onto it, in two phases.

First every pipeline's move is planned and prepared on the caller's thread, while requests go on.
Anything may be refused there, and then nothing has changed. Then all the moves are committed, and
each pipeline makes its own with the machinery of a recovery.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from coordinator.deployment.deployment import Deployment, Move
from coordinator.planning.planner import DoesNotFitError, Plan
from stages.errors import StagelineError


class Runner(Protocol):
    """What drives a deployment's pipeline."""

    @property
    def deployment(self) -> Deployment: ...

    @property
    def error(self) -> str | None:
        """Why it has stopped for good."""

    def renew(self) -> None:
        """End the epoch, repair the deployment, and wait for that. Raises if it has stopped."""


def move(runners: Sequence[Runner], node: str, is_drained: bool) -> None:
    """The first runner is the main pipeline's. One thread may call this at a time."""
    main = runners[0].deployment
    if runners[0].error is not None:
        raise StagelineError(runners[0].error)
    known = {own.address for own in main.site.roster()} | main.drained
    if not isinstance(node, str) or node not in known:
        raise StagelineError(
            f"There is no node {node!r:.80}; name one of {', '.join(sorted(known))}."
        )
    drained = main.drained | {node} if is_drained else main.drained - {node}
    # As at the start, the prefill side chooses first. One that has stopped holds no node.
    live = [runner for runner in runners[::-1] if runner is runners[0] or runner.error is None]
    moves = _prepare([runner.deployment for runner in live], node, drained)
    _commit(live, moves, drained)


def plan_move(
    deployment: Deployment,
    drained: set[str],
    crowded: Collection[str] = (),
    promised_bytes: Mapping[str, int] | None = None,
) -> Move | None:
    """The move that keeps off these nodes and fills any vacancies, if one is needed.

    Failing that, one stage leaves a crowded node if an idle one can take it. Those that divide
    its NUMA nodes among them leave together.
    """
    plan = deployment.plan
    addresses = [slot.placement.node.address for slot in plan.slots]
    lost = [i for i, address in enumerate(addresses) if address in drained]
    if lost or len(addresses) < deployment.num_wanted:
        moved = deployment.replan(plan, lost, drained, promised_bytes=promised_bytes)
        return None if moved.slots == plan.slots else Move(plan, moved)
    with contextlib.suppress(DoesNotFitError):
        for index in [i for i, address in enumerate(addresses) if address in crowded][:1]:
            avoided = drained | {*crowded}
            beside = [i for i, address in enumerate(addresses) if address == addresses[index]]
            leaving = beside if plan.slots[index].placement.binding else [index]
            moved = deployment.replan(plan, leaving, avoided, promised_bytes=promised_bytes)
            new = [slot.placement.node for slot in moved.slots if slot not in plan.slots]
            is_better = moved.has_mtp == plan.has_mtp and not any(node.is_busy for node in new)
            if 0 < len(new) <= len(leaving) and is_better:
                return Move(plan, moved)
    return None


def _prepare(
    deployments: Sequence[Deployment], node: str, drained: set[str]
) -> dict[Deployment, Move]:
    """Each is planned on what the new stages of the one before have left."""
    before = {deployment: deployment.plan for deployment in deployments}
    planned = {d: _plan(d, deployments, {}, node, drained) for d in deployments}  # each may refuse
    if any(planned.values()):
        deployments[0].check_weights()
    moves: dict[Deployment, Move] = {}
    with contextlib.ExitStack() as undo:
        for deployment, wanted in planned.items():
            if moves:
                wanted = _plan(deployment, deployments, moves, node, drained)
            if wanted:
                moves[deployment] = deployment.prepare(wanted)
                undo.callback(moves[deployment].discard)
        if any(deployment.plan is not plan for deployment, plan in before.items()):
            raise StagelineError(
                f"A recovery moved layers meanwhile, so nothing was done about {node}. Try again."
            )
        undo.pop_all()
    return moves


def _commit(runners: Sequence[Runner], moves: Mapping[Deployment, Move], drained: set[str]) -> None:
    """Every pipeline has its move before any makes it, and each is renewed whatever others do."""
    for deployment in (runner.deployment for runner in runners):
        unmade, deployment.drained = deployment.move, drained
        deployment.move = moves.get(deployment)
        if unmade:  # of a prefill side that has lacked a node since
            unmade.discard()
    with contextlib.ExitStack() as renewals:
        for runner in runners[::-1]:  # a stack calls them last to first
            if runner.deployment in moves:
                renewals.callback(_renew, runner)


def _renew(runner: Runner) -> None:
    try:
        runner.renew()
    except StagelineError:
        if runner.deployment.role.is_awaited:  # else it has stopped, and so has left the node
            raise


def _plan(
    deployment: Deployment,
    deployments: Sequence[Deployment],
    moves: Mapping[Deployment, Move],
    node: str,
    drained: set[str],
) -> Move | None:
    """The other pipelines count as where their moves will put them."""
    others = [moves[d].new if d in moves else d.plan for d in deployments if d is not deployment]
    placements = [slot.placement for plan in others for slot in plan.slots]
    crowded = {placement.node.address for placement in placements if placement.uses_cores}
    growth = sum((_growth_bytes(move.old, move.new) for move in moves.values()), Counter[str]())
    try:
        return plan_move(deployment, drained, () if node in drained else crowded, growth)
    except DoesNotFitError as error:
        remedy = "Add a node first."
        if deployment.settings.nodes:
            name = deployment.role.nodes_setting
            remedy = f"Only the addresses in {name} may be used; start again without it."
        raise StagelineError(f"Without {node}, {error}. {remedy}") from None


def _growth_bytes(old: Plan, new: Plan) -> Counter[str]:
    """By node id, the main memory that stages which stay will take once the move is committed."""
    growth = Counter[str]()
    for index, slot in enumerate(new.slots):
        if slot in old.slots:
            before = old.main_memory_bytes(old.slots.index(slot))
            growth[slot.placement.node.id] += new.main_memory_bytes(index) - before
    stored = new.store_memory()
    for node, own in old.store_memory().items():  # one that shrinks may never have been full
        growth[node] += max(0, sum(stored.get(node, ())) - sum(own))
    return growth
