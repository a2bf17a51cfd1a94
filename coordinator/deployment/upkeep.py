"""Looks after the pipelines on a cluster, between their failures.

It watches the nodes. It moves layers off one that Ray is draining, and onto one that a pipeline
lacks, once that has stayed up.
"""

import logging
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.pipeline import Node
from coordinator.deployment import drain
from coordinator.deployment.drain import Goal, OnWait, Runner
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_POLL_S = 2.0
_LEAST_RETRY_S, _MOST_RETRY_S = 5, 3600
_REMEMBER_S = 6 * _MOST_RETRY_S  # a return that is older counts against no node
_FREE_RESTARTS = 3  # an operator may reboot a machine a few times running
_RECHECK_S = 300  # an unfit node may be mended with no restart
_DRAIN_RETRY_S = 15


@dataclass
class _History:
    """Of one run of a node. After a reboot it has another id, and begins afresh."""

    has_served: bool = False
    checked_s: float = -math.inf
    idle_s: float | None = None  # since when it has been up, with no stage
    drained_s: float = -math.inf  # when layers were last to move off it, at Ray's notice


class Upkeep:
    """The first runner is the main pipeline's. Moves are made one at a time."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self.spares: tuple[str, ...] = ()  # addresses, for any thread
        self._runners, self._main = runners, runners[0].deployment
        self._moving, self._closing = threading.Lock(), threading.Event()
        self._histories: dict[str, _History] = {}  # by node id
        self._tries: list[tuple[float, Node]] = []  # when layers were to move onto each
        self._complaint = ""

    def start(self) -> None:
        self._count_spares(self._main.site.roster())
        threading.Thread(target=self._run, name="stageline-upkeep", daemon=True).start()

    def close(self) -> None:
        """A move that is under way ends as its pipeline closes."""
        self._closing.set()

    def drain(self, node: str) -> None:
        self._ask(node, is_drained=True)

    def restore(self, node: str) -> None:
        self._ask(node, is_drained=False)

    def turn(self) -> None:
        nodes = self._look()
        for runner in self._runners:
            runner.deployment.pipeline.top_up()
        if self._runners[0].is_serving and self._moving.acquire(blocking=False):
            try:
                self._leave([node for node in nodes if self._must_leave(node)])
                self._return([node for node in nodes if not node.problem])
            finally:
                self._moving.release()

    def _run(self) -> None:
        while not self._closing.wait(_POLL_S) and self._runners[0].error is None:
            try:
                self.turn()
            except Exception:  # Ray is ending or has lost its head, which the runner will find
                logger.debug("The nodes could not be watched", exc_info=True)

    def _ask(self, node: str, is_drained: bool) -> None:
        """The move before it may have led into a wait for a node, which a restore must end."""
        while is_drained or not self._main.awaits_node:
            if self._moving.acquire(timeout=_POLL_S):
                try:
                    drain.move(self._runners, node, is_drained, self._notice_watch())
                finally:
                    self._moving.release()
                break
        else:
            drain.end_wait(self._runners, node)
        self._count_spares(self._main.site.roster())

    def _notice_watch(self) -> OnWait:
        """Loading may outlast a spot machine's notice, so a new notice gives the move up."""

        def leaving() -> set[str]:
            nodes = self._main.site.roster()
            return {node.address for node in nodes if node.is_draining and self._is_used(node)}

        known, looked_s = leaving(), self._main.clock()

        def check() -> None:
            nonlocal looked_s
            if self._main.clock() >= looked_s + _POLL_S:
                looked_s = self._main.clock()
                if new := " and ".join(sorted(leaving() - known)):
                    raise StagelineError(f"Ray is draining {new}, which goes first. Try again")

        return check

    def _look(self) -> list[Node]:
        """Ray is slow to call a node dead, so one that has lost its stages must answer."""
        site, now_s = self._main.site, self._main.clock()
        served = {key for key, own in self._histories.items() if own.has_served}
        nodes = site.roster(lambda node: node.id in served and not self._is_used(node))
        for key in self._histories.keys() - {node.id for node in nodes}:
            self._histories[key].idle_s = None
            if key not in served:
                del self._histories[key]
        unchecked = set()
        for node in nodes:
            own = self._histories.setdefault(node.id, _History())
            if self._is_used(node):
                own.has_served, own.idle_s = True, None
                continue
            own.idle_s = now_s if own.idle_s is None else own.idle_s
            is_in_doubt = node.problem or not node.versions
            if is_in_doubt and self._main.may_take(node) and now_s > own.checked_s + _RECHECK_S:
                own.checked_s = now_s
                unchecked.add(node.id)
        if unchecked:
            site.spares(lambda node: node.id in unchecked)
            return self._look()
        self._count_spares(nodes)
        return nodes

    def _count_spares(self, nodes: Sequence[Node]) -> None:
        free = (node for node in nodes if not (node.problem or self._is_used(node)))
        fit = (node for node in free if self._main.may_take(node) and self._main.is_idle(node))
        self.spares = tuple(node.address for node in fit)

    def _is_used(self, node: Node) -> bool:
        return any(runner.deployment.uses(node) for runner in self._runners if not runner.error)

    def _must_leave(self, node: Node) -> bool:
        """A recovery may have chosen a spare just as it was drained."""
        return self._is_used(node) and (node.is_draining or node.address in self._main.drained)

    def _leave(self, nodes: Sequence[Node]) -> None:
        """Until it succeeds, since a node to take the layers may be on its way."""
        now_s, histories = self._main.clock(), [self._histories[node.id] for node in nodes]
        if not any(now_s >= own.drained_s + _DRAIN_RETRY_S for own in histories):
            return
        for node, own in zip(nodes, histories):
            if node.is_draining and own.drained_s == -math.inf:
                self._main.events.add("drain", f"Ray is draining {node.address}.")
            own.drained_s = now_s
        leaving = {node.address for node in nodes}
        self._make(Goal(" and ".join(sorted(leaving)), self._main.drained, leaving), lambda: None)

    def _return(self, nodes: Sequence[Node]) -> None:
        now_s, wait_s = self._main.clock(), self._main.settings.node_timeout_s
        live = [runner.deployment for runner in self._runners if runner.is_serving]
        steady, due = set(), []
        self._tries = [own for own in self._tries if now_s < own[0] + _REMEMBER_S]
        for node in nodes:
            since_s = self._histories[node.id].idle_s
            if since_s is not None and now_s < since_s + wait_s:
                continue
            steady.add(node.id)
            if now_s >= self._retry_s(node) and any(own.wants(node) for own in live):
                self._tries.append((now_s, node))
                due.append(node.address)
        if due:
            goal = Goal(" and ".join(due), self._main.drained, only=steady)
            self._make(goal, self._notice_watch())

    def _retry_s(self, node: Node) -> float:
        """When it is due. One that keeps losing its layers, or cannot load them, is ever later."""
        tries = [(at_s, own) for at_s, own in self._tries if own.address == node.address]
        count = max(sum(own.id == node.id for _, own in tries), len(tries) - _FREE_RESTARTS)
        if not count:
            return -math.inf
        factor = 1 << 2 * min(count, 5)  # four times as long for each
        wait_s = max(self._main.settings.node_timeout_s, _LEAST_RETRY_S) * factor
        last_s = max(tries[-1][0], self._histories[node.id].idle_s or -math.inf)
        return last_s + min(wait_s, _MOST_RETRY_S)

    def _make(self, goal: Goal, on_wait: OnWait) -> None:
        try:
            drain.reach(self._runners, goal, on_wait)
            self._complaint = ""
        except StagelineError as error:
            if self._runners[0].error or self._closing.is_set():
                raise
            line = f"No layers could move {'off' if goal.leaving else 'to'} {goal.subject}. {error}"
            if line != self._complaint:
                self._complaint = line
                self._main.events.add("drain", line)
        self._count_spares(self._main.site.roster())
