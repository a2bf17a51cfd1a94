"""The pipeline without Ray: the same stage objects, run in turn in this process."""

import contextlib
import os
import queue
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cluster.hang_guard import HangGuard
from cluster.node import inspect_node, open_placement, placements_to_time, time_placement
from cluster.pipeline import (
    Health,
    Host,
    LoadProgress,
    Node,
    Placement,
    StageFactory,
    Standby,
    Timeouts,
)
from stages.caches import close_to_others
from stages.cards import Card
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError
from stages.machine import count_cores, count_gpus, free_memory
from stages.stage import Stage, StageConfig
from stages.step import Capacity, Step
from stages.store.node_store import NodeStore, StoreSettings, Usage

_FLUSH_S = 1


class InlineSite:
    runtime = "inline"
    is_shared = False
    sees_numa_nodes = False  # stages that take turns each have the whole machine

    def __init__(self, uses_gpus: bool) -> None:
        close_to_others()
        self._num_gpus = count_gpus() if uses_gpus else 0

    def survey(self, only: Sequence[str] = (), is_thorough: bool = False) -> list[Node]:
        gpus = tuple(map(Card, range(self._num_gpus)))
        here = Node("local", "local", count_cores(), 0, gpus, len(gpus))
        here = inspect_node(here, (), False)
        return [here if self.sees_numa_nodes else replace(here, numa_nodes=())]

    def measure(
        self, nodes: Sequence[Node], device: str, checkpoint: Checkpoint, kernels: str
    ) -> list[Node]:
        (node,) = nodes
        placements = placements_to_time(node, device, kernels)
        speeds = {each.speed_key: time_placement(each, checkpoint) for each in placements}
        return [replace(node, speeds={**node.speeds, **speeds})]

    def wait_for(self, count: int, device: str, timeout_s: float) -> None:
        """This machine will not grow."""

    def spares(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        return []

    def roster(self, is_doubted: Callable[[Node], bool] | None = None) -> list[Node]:
        return [Node("local", "local", count_cores())]

    def open(
        self,
        placements: Sequence[Placement],
        timeouts: Timeouts,
        title: str,
        must_have_cores: bool = False,
    ) -> "InlinePipeline":
        return InlinePipeline(placements, HangGuard(timeouts, title))

    def close(self) -> None:
        """It holds nothing."""


class InlinePipeline:
    """Its stages cannot be lost without the coordinator, so there is nothing to repair."""

    num_parallel = 1
    can_break = False

    def __init__(self, placements: Sequence[Placement], guard: HangGuard) -> None:
        self._guard = guard
        # Stages on one device share their kernels, and so one thread pool.
        opened = {
            device: open_placement(placement)
            for device, placement in {s.device: s for s in placements}.items()
        }
        self._kernels = [opened[placement.device] for placement in placements]
        self.hosts: Sequence[Host] = [
            Host(os.getpid(), placement.device, kernels.name, kernels.is_exact)
            for placement, kernels in zip(placements, self._kernels)
        ]
        self._stages: list[Stage] = []
        self._store: NodeStore | None = None
        self._sent: deque[Step] = deque()
        # Not an Event, whose lock a finaliser that calls `wake` might find its own thread holding.
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def place(self, placements: Sequence[Placement], origins: Sequence[int | None]) -> bool:
        return True

    def prepare(
        self,
        placements: Sequence[Placement],
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_wait: Callable[[], None],
    ) -> Standby:
        raise StagelineError("Stages of the inline runtime cannot move. Use runtime='ray'.")

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        for config, kernels in [*zip(configs, self._kernels)][len(self._stages) :]:
            self._stages.append(
                make_stage(config, kernels, partial(progress.loading, config.index))
            )

    def top_up(self) -> None:
        """It reserves nothing."""

    def rehearse(self, context: int) -> list[int]:
        for stage, host in zip(self._stages, self.hosts):
            if host.device != "cpu":
                stage.rehearse(context)
        return [free_memory(host.device) for host in self.hosts]

    def resize(self, capacity: Capacity) -> None:
        for stage in self._stages:
            stage.resize(capacity)

    def open_staging(self, max_blocks: int) -> Sequence[object]:
        return [stage.store.open_staging(max_blocks) for stage in self._stages]

    def open_stores(self, settings: StoreSettings, model: str) -> None:
        self._store = store = self._store or NodeStore(settings.open_disk())
        for stage in self._stages:
            store.hold(stage.store.holder.shelf)
            stage.store.join([store], model, takes_notes=settings.folder is not None)

    def retire_stores(self) -> None:
        """Its stages never change."""

    def store_usage(self) -> Usage:
        return self._store.usage() if self._store else Usage()

    def begin_epoch(self, epoch: int) -> None:
        self._sent.clear()
        for stage in self._stages:
            stage.begin_epoch(epoch)

    def send(self, step: Step) -> None:
        if not step.recalls:  # no Step waits behind the one that showed it to be stale
            self._sent.append(step)

    def receive(self, timeout_s: float | None) -> Step | None:
        if not self._sent:
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=timeout_s)
            return None
        step = self._sent.popleft()
        for stage in self._stages:
            step = self._guard.process(stage, step)
        return step

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def guard(self, is_closing: Callable[[], bool], on_hang: Callable[[str], None]) -> None:
        if any(stage.timer.is_asynchronous for stage in self._stages):
            self._guard.start(is_closing, on_hang)

    def examine(self, on_wait: Callable[[], None]) -> list[Health]:
        return [Health.WELL] * len(self.hosts)

    def condemn(self, stage: int) -> None:
        """It shares this process, so a new one would fare no better."""

    def has_lost_owner(self) -> bool:
        return False

    def crash_log(self) -> str:
        return ""

    def close(self) -> None:
        self._guard.close()
        for stage in self._stages:
            stage.store.flush(_FLUSH_S)
            stage.store.close()
        if self._store:
            self._store.flush()
            self._store.close()
        self._stages, self._kernels = [], []
