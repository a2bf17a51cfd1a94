"""A plan and the pipeline that carries it out: loading it, repairing it and moving it."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from cluster.pipeline import CutError, Health, LoadProgress, Node, Pipeline, Site, StageFactory
from coordinator.events import Events
from coordinator.planning.planner import DoesNotFitError, Plan, size_kv, with_free_memory
from coordinator.planning.replanning import replan
from coordinator.progress import Progress
from coordinator.results import StageStatus
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Capacity, Route, blocks_for

logger = logging.getLogger("stageline")

Pause = Callable[[float], None]  # sleeps for so many seconds, or raises to end the repair


class BeyondRepairError(StagelineError):
    """The pipeline must stop."""


@dataclass(eq=False)
class Deployment:
    site: Site
    checkpoint: Checkpoint
    settings: Settings
    plan: Plan
    pipeline: Pipeline
    make_stage: StageFactory
    events: Events
    title: str = "Stage"
    is_padded: bool = False  # every Step has exactly one chunk of rows
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.drained: set[str] = set()  # addresses
        self.device_names: set[str] = set()  # of all that have ever computed for it
        self.is_exact = True
        self._num_wanted = len(self.plan.split)
        self._types = {tensor.type for tensor in self.checkpoint.tensors.values()}
        self.move: tuple[Plan, Plan] | None = None  # for the next repair: from one to the other
        # No request waits for the prefill side, so it never gives up on a node.
        self._wait_s = self.settings.recovery_wait_s if self.title == "Stage" else math.inf
        self.routes: tuple[Route, ...] = ()
        if self.is_padded:
            self.plan = replace(self.plan, max_rows=self.plan.chunk)
        self._describe()

    @property
    def least_rows(self) -> int:
        return self.plan.chunk if self.is_padded else 1

    @property
    def staging_blocks(self) -> int:
        plan = self.plan
        return blocks_for(self.settings.staging_tokens or min(plan.context, plan.kv_tokens))

    def open_docks(self) -> None:
        if self.settings.prefill_stages:
            docks = zip(self.plan.split, self.pipeline.open_docks(self.staging_blocks))
            self.routes = tuple(Route(layers.stop, *dock) for (_, layers), dock in docks)

    def computes_like(self, other: "Deployment") -> bool:
        """Whether the two give the same bits."""
        devices = [(d.device_names, d.stages[0].kernels, d._types) for d in (self, other)]
        return self.is_exact and devices[0] == devices[1]

    def end_exactness(self, reason: str) -> None:
        if self.is_exact:
            self.is_exact = False
            self.events.add("inexact", f"{reason}, so output is no longer exact.")

    def load(self, progress: LoadProgress) -> None:
        """On GPUs, KV gets what is really free after the weights and a worst-case Step."""
        plan = self.plan
        if not any(slot.kind == "cuda" for slot, _ in plan.split):
            self._load(plan.capacity, progress)
            return
        self._load(Capacity(*(min(1, count) for count in plan.capacity)), progress)
        free_bytes = self.pipeline.rehearse(min(plan.context, plan.kv_tokens))
        context = self.checkpoint.spec.context
        self.plan = size_kv(with_free_memory(plan, free_bytes), self.settings, context)
        for line in set(self.plan.notes).difference(plan.notes):
            logger.warning("%s", line)
        self.pipeline.resize(self._with_scratch(self.plan.capacity))
        self._describe()

    @property
    def cpu_nodes(self) -> set[str]:
        return {slot.seat.node.address for slot, _ in self.plan.split if slot.kind == "cpu"}

    def plan_move(
        self, drained: set[str], crowded: Collection[str] = ()
    ) -> tuple[Plan, Plan] | None:
        """The `move` that keeps off these nodes and fills any vacancies, if one is needed.

        Failing that, one stage leaves a crowded node if an idle one can take it.
        """
        plan = self.plan
        slots = [slot for slot, _ in plan.split]
        addresses = [slot.seat.node.address for slot in slots]
        lost = [i for i, address in enumerate(addresses) if address in drained]
        if lost or len(slots) < self._num_wanted:
            moved = self._replan(plan, lost, drained, set())
            return None if [slot for slot, _ in moved.split] == slots else (plan, moved)
        with contextlib.suppress(DoesNotFitError):
            for index in [i for i, address in enumerate(addresses) if address in crowded][:1]:
                moved = self._replan(plan, [index], drained | {*crowded}, set())
                new = [slot for slot, _ in moved.split if slot not in slots]
                if len(new) == 1 and not new[0].seat.node.is_busy:
                    return plan, moved
        return None

    def repair(self, pause: Pause) -> None:
        """Have a loaded stage in every seat, on fresh links. After an error, call it again."""
        began_s, cut = self.clock(), None
        self._give_up_s: float | None = None
        while True:
            waited_s = self.clock() - began_s
            try:
                if plan := self._next_plan(waited_s, cut, pause):
                    self._seat(plan)
                    break
            except CutError as error:
                if cut is None:
                    self.events.add("link", str(error))
                cut = error
            except DoesNotFitError as error:
                self._wait_for_node(error, waited_s)
                pause(1.5)
            if cut and waited_s > self.settings.node_timeout_s + self._wait_s:
                raise BeyondRepairError(str(cut))
            pause(0.5)
        self._load(self.plan.capacity, Progress())
        self._describe()

    def _next_plan(self, waited_s: float, cut: CutError | None, pause: Pause) -> Plan | None:
        """None while a silent node may still come back."""
        plan, health = self.plan, self.pipeline.examine(lambda: pause(0))
        is_late = waited_s >= self.settings.node_timeout_s
        if Health.NODE_SILENT in health and not is_late:
            return None
        nodes = [slot.seat.node for slot, _ in plan.split]
        gone = {n.id for n, h in zip(nodes, health) if h in (Health.NODE_SILENT, Health.NODE_GONE)}
        move, self.move = self.move, None
        if move and move[0] is plan and not gone:
            return move[1]
        cut_off = [n.id for n in cut.nodes if n in nodes][:1] if cut and is_late else []
        for avoided in (gone.union(cut_off), gone):
            lost = [i for i, n in enumerate(nodes) if n.id in avoided or n.address in self.drained]
            self._lost = sorted({nodes[i].address for i in lost})
            try:
                return self._replan(plan, lost, self.drained, avoided) if lost else plan
            except DoesNotFitError:
                if avoided == gone:  # else the link is tried again
                    raise
        return None

    def _replan(self, plan: Plan, lost: Collection[int], drained: set[str], gone: set[str]) -> Plan:
        has_gpus = any(slot.kind == "cuda" for slot, _ in plan.split)
        used = set() if has_gpus else {slot.seat.node.id for slot, _ in plan.split}

        def is_wanted(node: Node) -> bool:
            is_allowed = node.address in (self.settings.nodes or [node.address])
            is_free = node.address not in drained and node.id not in gone | used
            return is_allowed and is_free and bool(node.cores or node.gpus)

        return replan(plan, lost, self.site.spares(is_wanted), self._num_wanted, self.settings)

    def _wait_for_node(self, error: DoesNotFitError, waited_s: float) -> None:
        problem = f"Without {' and '.join(self._lost)}, {error}"
        limit_s = self._wait_s
        if self._give_up_s is None:
            self._give_up_s = waited_s + limit_s
            how_long = f" up to {limit_s:g} s" * math.isfinite(limit_s)
            self.events.add("waiting", f"{problem}. Waiting{how_long} for a node to join.")
        if waited_s >= self._give_up_s:
            raise BeyondRepairError(
                f"{problem}. No node joined within recovery_wait_s={limit_s:g}. Add one, and "
                "start again."
            )

    def _seat(self, plan: Plan) -> None:
        old = {id(slot): index for index, (slot, _) in enumerate(self.plan.split)}
        if plan is not self.plan:
            places = [f"{r[0]}-{r[-1]} on {slot.seat.node.address}" for slot, r in plan.split]
            self.events.add(
                "move",
                f"{self.title}s move: layers {', '.join(places)}, with KV for "
                f"{plan.kv_tokens:,} tokens.",
            )
        self.plan = plan
        origins = [old.get(id(slot)) for slot, _ in plan.split]
        if not self.pipeline.reseat([slot.seat for slot, _ in plan.split], origins):
            raise StagelineError("Another job took a spare device first")

    def _load(self, capacity: Capacity, progress: LoadProgress) -> None:
        sizes = (self._with_scratch(capacity), self.plan.chunk, self.plan.max_rows)
        ranges = enumerate(layers for _, layers in self.plan.split)
        configs = [StageConfig(i, self.checkpoint, layers, *sizes) for i, layers in ranges]
        self.pipeline.load(configs, self.make_stage, progress)

    def _with_scratch(self, capacity: Capacity) -> Capacity:
        """Padding writes to a block that is in no pool."""
        return Capacity(*(count + (self.is_padded and count > 0) for count in capacity))

    def _describe(self) -> None:
        plan, hosts, is_new = self.plan, self.pipeline.hosts, not self.device_names
        self.device_names |= {slot.device_name for slot, _ in plan.split}
        if len(self.device_names) > 1 or not all(host.is_exact for host in hosts):
            self.is_exact &= not is_new
            self.end_exactness(f"Layers have run on {' and '.join(sorted(self.device_names))}")
        self.stages = tuple(
            StageStatus(
                *(index, slot.seat.node.address, host.pid, layers, host.device, host.kernels),
                *(slot.seat.threads, *plan.memory(index)),
            )
            for index, ((slot, layers), host) in enumerate(zip(plan.split, hosts))
        )
