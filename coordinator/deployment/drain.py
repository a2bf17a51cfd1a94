"""Moves layers off a node, or onto one, in two phases.

First every pipeline's move is planned and prepared on the caller's thread, while requests go on.
Anything may be refused there, and then nothing has changed. Then all the moves are committed, and
each pipeline makes its own with the machinery of a recovery.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

from cluster.pipeline import Node
from coordinator.deployment.deployment import Deployment, Move
from coordinator.deployment.moves import plan_move
from coordinator.deployment.naming import address_of
from coordinator.deployment.role import MAIN
from coordinator.planning.planner import DoesNotFitError, Plan
from stages.errors import StagelineError

OnWait = Callable[[], None]  # called while new stages load, and raises to give the move up


class Runner(Protocol):
    """What drives a deployment's pipeline."""

    @property
    def deployment(self) -> Deployment: ...

    @property
    def error(self) -> str | None:
        """Why it has stopped for good."""

    @property
    def is_serving(self) -> bool: ...

    def renew(self) -> None:
        """End the epoch, repair the deployment, and wait for that. Raises if it has stopped."""


class Goal(NamedTuple):
    subject: str  # the nodes that it is about, for messages
    drained: set[str]  # the addresses that are so afterwards
    leaving: Collection[str] = ()  # others to move off now
    only: Collection[str] | None = None  # the ids of the nodes that may get new stages, or else all
    restored: str | None = None
    may_grow: bool = False  # onto that one, beyond the plan


def move(runners: Sequence[Runner], name: str, is_drained: bool, on_wait: OnWait) -> None:
    """An operator's drain or restore. The first runner is the main pipeline's."""
    main, node = runners[0].deployment, _find(runners[0], name)
    if is_drained:
        leaving = {own.address for own in main.site.roster() if own.is_draining}
        reach(runners, Goal(node, main.drained | {node}, leaving), on_wait)
    else:
        _restore(runners, node, on_wait)


def reach(runners: Sequence[Runner], goal: Goal, on_wait: OnWait) -> bool:
    """Whether any layers have moved. One thread may call this or `move` at a time."""
    # As at the start, the prefill side chooses first. One that has stopped holds no node.
    live = [runner for runner in runners[::-1] if runner is runners[0] or runner.error is None]
    moves = _prepare([runner.deployment for runner in live], goal, on_wait)
    _commit(live, moves, goal.drained)
    return bool(moves)


def _restore(runners: Sequence[Runner], node: str, on_wait: OnWait) -> None:
    main, deployments = runners[0].deployment, [runner.deployment for runner in runners]
    known = {a for d in deployments for a in (*d.settings.nodes, *d.home.addresses)}
    known.update(*(d.plan.addresses for d in deployments))
    was_drained, is_new = node in main.drained, node not in known
    may_grow = is_new and not (was_drained or main.settings.stages or main.settings.layers)
    offered = main.offered
    main.offered = offered | {node} if is_new else offered
    try:
        goal = Goal(node, main.drained - {node}, restored=node, may_grow=may_grow)
        if reach(runners, goal, on_wait):
            return
        _check_fit(main, node)
        if not was_drained and all(own.address != node for own in _answering(main)):
            raise StagelineError(f"Node {node} does not answer. Have it join the cluster first.")
        if may_grow:
            raise StagelineError(
                f"Node {node} can take no layers: it has no free device of this pipeline's kind "
                "with room for one. `stageline doctor` shows what it has."
            )
    except StagelineError:
        main.offered = offered
        raise


def end_wait(runners: Sequence[Runner], name: str) -> None:
    """A restore while a repair waits for a node. It takes this one by itself.

    So nothing is prepared, and another move may be under way.
    """
    main, node = runners[0].deployment, _find(runners[0], name)
    plan, drained = main.plan, main.drained - {node}
    main.offered = main.offered | {node}
    for runner in runners:
        runner.deployment.drained = drained
    usable = {own.id for own in _answering(main) if own.address not in drained}
    lost = [i for i, slot in enumerate(plan.slots) if slot.placement.node.id not in usable]
    try:
        main.replan(plan, lost, main.spares(drained))
    except DoesNotFitError as error:
        if main.plan is plan:  # else the repair was quicker
            _check_fit(main, node)
            raise StagelineError(
                f"The pipeline may now use {node}, but still waits: {error}. Add another node."
            ) from None
    runners[0].renew()


def _check_fit(main: Deployment, node: str) -> None:
    for own in main.site.roster():
        if own.address == node and own.problem:
            raise StagelineError(f"Node {node} can take no layers: {own.problem}")


def _answering(deployment: Deployment) -> list[Node]:
    return deployment.site.roster(lambda _: True)


def _check_answers(deployment: Deployment, plan: Plan, goal: Goal) -> None:
    """A node that has just been lost is still in the plan, and is no place for more layers."""
    live = {node.id for node in _answering(deployment)}
    for node in (slot.placement.node for slot in plan.slots):
        if node.id not in live:
            raise StagelineError(
                f"Node {node.address} does not answer, so nothing was done about {goal.subject}. "
                "Try again after the recovery."
            )


def _find(runner: Runner, name: str) -> str:
    """A drained node may be down, and can be restored all the same."""
    if runner.error is not None:
        raise StagelineError(runner.error)
    main = runner.deployment
    nodes = main.site.roster()
    nodes += [slot.placement.node for slot in main.home.slots]
    known = {node.address for node in nodes} | main.drained
    if isinstance(name, str) and (node := name if name in known else address_of(name, nodes)):
        return node
    raise StagelineError(f"There is no node {name!r:.80}; name one of {', '.join(sorted(known))}.")


def _prepare(
    deployments: Sequence[Deployment], goal: Goal, on_wait: OnWait
) -> dict[Deployment, Move]:
    """Each is planned on what the new stages of the one before have left."""
    before = {deployment: deployment.plan for deployment in deployments}
    planned = {d: _plan(d, deployments, {}, goal) for d in deployments}  # each may refuse
    if any(planned.values()):
        deployments[0].check_weights()
    moves: dict[Deployment, Move] = {}
    with contextlib.ExitStack() as undo:
        for deployment, wanted in planned.items():
            if moves:
                wanted = _plan(deployment, deployments, moves, goal)
            if wanted:
                moves[deployment] = deployment.prepare(wanted, on_wait)
                undo.callback(moves[deployment].discard)
        if any(deployment.plan is not plan for deployment, plan in before.items()):
            raise StagelineError(
                f"A recovery moved layers meanwhile, so nothing was done about {goal.subject}. "
                "Try again."
            )
        for deployment, own in moves.items():
            if deployment.role.is_awaited:
                _check_answers(deployment, own.new, goal)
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
    goal: Goal,
) -> Move | None:
    """The other pipelines count as where their moves will put them."""
    others = [moves[d].new if d in moves else d.plan for d in deployments if d is not deployment]
    placements = [slot.placement for plan in others for slot in plan.slots]
    crowded = {own.node.address for own in placements if own.uses_cores and goal.restored}
    growth = sum((_growth_bytes(move.old, move.new) for move in moves.values()), Counter[str]())
    newcomer = goal.restored if goal.may_grow and deployment.role is MAIN else None
    avoided = goal.drained.union(goal.leaving)
    try:
        return plan_move(deployment, avoided, crowded, growth, goal.only, newcomer)
    except DoesNotFitError as error:
        remedy = "Add a node first."
        if deployment.settings.nodes:
            remedy = f"Only those in {deployment.role.nodes_setting} are used; "
            remedy += "restore another first." if deployment.role is MAIN else "start without it."
        raise StagelineError(f"Without {goal.subject}, {error}. {remedy}") from None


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
