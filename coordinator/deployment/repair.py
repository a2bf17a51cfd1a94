"""Gets a deployment whole again: it waits for silent nodes, and moves the layers of lost ones."""

import math
from collections.abc import Callable

from cluster.pipeline import CutError, Health
from coordinator.deployment.deployment import Deployment
from coordinator.planning.planner import DoesNotFitError, Plan
from stages.checkpoints.storage.shared_file import WeightsChangedError
from stages.errors import StagelineError

Pause = Callable[[float], None]  # sleeps for so many seconds, or raises to end the repair


class BeyondRepairError(StagelineError):
    """The pipeline must stop."""


def repair(deployment: Deployment, pause: Pause) -> None:
    """Have a loaded stage in every placement, on fresh links. After an error, call it again."""
    try:
        _Placing(deployment, pause).run()
    finally:
        deployment.awaits_node = False
    try:
        deployment.reload()
    except WeightsChangedError as error:
        raise BeyondRepairError(str(error)) from None


class _Placing:
    def __init__(self, deployment: Deployment, pause: Pause) -> None:
        self._deployment, self._pause, settings = deployment, pause, deployment.settings
        self._node_timeout_s = settings.node_timeout_s
        self._wait_s = settings.recovery_wait_s if deployment.role.is_awaited else math.inf
        self._cut: CutError | None = None
        self._lost: list[str] = []  # addresses
        self._give_up_s: float | None = None

    def run(self) -> None:
        deployment = self._deployment
        began_s = deployment.clock()
        while True:
            waited_s = deployment.clock() - began_s
            try:
                if plan := self._next_plan(is_late=waited_s >= self._node_timeout_s):
                    deployment.adopt(plan)
                    return
            except CutError as error:
                if self._cut is None:
                    deployment.events.add("link", str(error))
                self._cut = error
            except DoesNotFitError as error:
                self._wait_for_node(error, waited_s)
            if self._cut and waited_s > self._node_timeout_s + self._wait_s:
                raise BeyondRepairError(str(self._cut))
            self._pause(0.5)

    def _next_plan(self, is_late: bool) -> Plan | None:
        """None while a silent node may still come back."""
        deployment, cut = self._deployment, self._cut
        plan, health = deployment.plan, deployment.examine(lambda: self._pause(0))
        if Health.NODE_SILENT in health and not is_late:
            return None
        nodes = [slot.placement.node for slot in plan.slots]
        gone = {n.id for n, h in zip(nodes, health) if h in (Health.NODE_SILENT, Health.NODE_GONE)}
        if move := deployment.move:
            deployment.move = None
            if move.old is plan and gone.isdisjoint(s.placement.node.id for s in move.new.slots):
                if move.standby:
                    move.standby.commit()
                if move.is_new_home:
                    deployment.home = move.new
                return move.new
            move.discard()
        cut_off = [n.id for n in cut.nodes if n in nodes][:1] if cut and is_late else []
        try:
            return self._without(gone.union(cut_off))
        except DoesNotFitError:
            if gone.issuperset(cut_off):
                raise
        return self._without(gone)  # the link is tried again

    def _without(self, node_ids: set[str]) -> Plan:
        plan, drained = self._deployment.plan, self._deployment.drained
        nodes = [slot.placement.node for slot in plan.slots]
        lost = [i for i, n in enumerate(nodes) if n.id in node_ids or n.address in drained]
        self._lost = sorted({nodes[i].address for i in lost})
        if not lost:
            return plan
        spares = self._deployment.spares(drained, lambda node: node.id not in node_ids)
        return self._deployment.replan(plan, lost, spares)

    def _wait_for_node(self, error: DoesNotFitError, waited_s: float) -> None:
        problem = f"Without {' and '.join(self._lost)}, {error}"
        self._deployment.awaits_node = True
        if self._give_up_s is None:
            self._give_up_s = waited_s + self._wait_s
            how_long = f" up to {self._wait_s:g} s" * math.isfinite(self._wait_s)
            line = f"{problem}. Waiting{how_long} for a node to join."
            self._deployment.events.add("waiting", line)
        if waited_s >= self._give_up_s:
            raise BeyondRepairError(
                f"{problem}. No node joined within recovery_wait_s={self._wait_s:g}. Add one, and "
                "start again."
            )
        self._pause(1.5)
