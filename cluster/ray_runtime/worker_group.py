"""A pipeline's actors: placing them, loading them, and finding out which are lost."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.calls import Callee, gather
from cluster.keeper import Belongings
from cluster.pipeline import (
    BrokenError,
    Health,
    Host,
    LoadProgress,
    Node,
    Placement,
    StageFactory,
    Timeouts,
)
from cluster.ray_runtime import private_api
from cluster.ray_runtime.actor import START_S, Remote
from cluster.ray_runtime.handshake import start_workers
from cluster.ray_runtime.nodes import node_health
from cluster.ray_runtime.owner import actor_name
from cluster.ray_runtime.reservation import Reservation
from cluster.ray_runtime.watchdog import Watchdog
from cluster.ray_runtime.weight_delivery import delivery_rounds
from stages.checkpoints.storage.shared_file import SharedFile
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Capacity

logger = logging.getLogger("stageline")

_MOST_FAILED_STARTS = 2  # then the node is given up


@dataclass(eq=False)
class PlacedWorker:
    """A placement, and whatever has been made for it so far."""

    placement: Placement
    group: Any = None  # Ray's placement group
    device: str = ""  # that the group holds: the placement's, or a card just like it
    remote: Remote | None = None
    host: Host | None = None  # once its actor is ready to load
    loaded: StageConfig | None = None
    num_failed_starts: int = 0


class WorkerGroup:
    def __init__(
        self,
        is_shared: bool,
        files: Sequence[SharedFile],
        environment: dict[str, str],
        timeouts: Timeouts,
        title: str,
        model: str = "",
        is_guest: bool = False,
    ) -> None:
        """A guest holds no cores, as it runs on those of another pipeline."""
        self.must_have_cores = False  # if another job takes them first, `place` fails
        self.model, self._is_guest, self._label = model, is_guest, title.lower()
        self.on_wait: Callable[[], None] = lambda: None
        self.files, self.environment, self._timeouts = files, environment, timeouts
        self.last_log: tuple[Node, str] | None = None  # of the stage that was lost last
        self.is_shared, self._title = is_shared, title
        self._reservation = Reservation(is_shared and not is_guest)
        self._workers: list[PlacedWorker] = []
        self._watchdog = Watchdog(timeouts)

    @property
    def stages(self) -> list[Remote]:
        return [worker.remote for worker in self._workers if worker.remote]

    @property
    def hosts(self) -> list[Host]:
        return [worker.host for worker in self._workers if worker.host]

    @property
    def configs(self) -> list[StageConfig | None]:
        """What each stage has loaded."""
        return [worker.loaded for worker in self._workers]

    def worker_in(self, placement: Placement) -> PlacedWorker | None:
        """Equal placements may hold different workers, so it goes by identity."""
        return next((worker for worker in self._workers if worker.placement is placement), None)

    def make_sibling(self) -> "WorkerGroup":
        """An empty group, whose workers this one can `take_over`."""
        shared = (self.is_shared, self.files, self.environment, self._timeouts)
        sibling = WorkerGroup(*shared, self._title, self.model, self._is_guest)
        sibling._title = f"New {self._label}"
        return sibling

    def take_over(self, sibling: "WorkerGroup") -> None:
        """Its workers come last, until `place` puts them in order."""
        self._workers, sibling._workers = [*self._workers, *sibling._workers], []
        self._reservation.take_over(sibling._reservation)

    def place(
        self,
        placements: Sequence[Placement],
        origins: Sequence[int | None],
        indices: Sequence[int] = (),
    ) -> bool:
        """Messages call the stages by these indices, or else count from 0."""
        old, indices = self._workers, indices or range(len(placements))
        self._workers = [
            (self.worker_in(placement) or PlacedWorker(placement)) if i is None else old[i]
            for placement, i in zip(placements, origins)
        ]
        for worker in old:
            if (
                worker not in self._workers
                or not worker.host
                or (worker.remote and worker.remote.loss)
            ):
                self._dismiss(worker, keeps_group=worker in self._workers)
        if unplaced := [worker for worker in self._workers if worker.group is None]:
            wanted = [worker.placement for worker in unplaced]
            places = self._reservation.reserve(wanted, self.must_have_cores)
            for worker in unplaced:
                worker.num_failed_starts = 0 if places else _MOST_FAILED_STARTS
            if not places:
                return False
            for worker, place in zip(unplaced, places):
                worker.group, worker.device = place
        fresh = [worker for worker in self._workers if worker.remote is None]
        for worker in fresh:
            strategy = PlacementGroupSchedulingStrategy(worker.group, 0)
            label = actor_name(self.model, f"{self._label} {indices[self._workers.index(worker)]}")
            own = worker.placement
            worker.remote = Remote.launch("", own.node, strategy, own.gpu_share, label)
        self._name_stages(indices)
        self._start(fresh)
        self._name_stages(indices)
        return True

    def top_up(self) -> None:
        self._reservation.top_up()

    def examine(self) -> list[Health]:
        asked = {
            worker: worker.remote.call("pulse")
            for worker in self._workers
            if worker.remote and worker.host and not worker.remote.loss
        }
        deadline_s = time.monotonic() + self._timeouts.stage_s / 2
        while wait(asked.values(), 0.1).not_done and time.monotonic() < deadline_s:
            self.on_wait()
        return [self._health(worker, asked.get(worker)) for worker in self._workers]

    def load(
        self,
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        progress: LoadProgress,
        left_on: Callable[[Node], Belongings] = lambda node: Belongings(),
    ) -> None:
        changed = {w: c for w, c in zip(self._workers, configs) if w.loaded != c and w.remote}
        stages = [worker.remote for worker in changed if worker.remote]

        def report() -> None:
            # Not `call_all`, which would start the watchdog's count again at every report.
            answers = gather(stages, [s.call("progress") for s in stages], meanwhile=self._watch)
            for config, done in zip(changed.values(), answers):
                fetched, missing, loaded = done
                if missing:
                    progress.fetching(config.index, fetched, missing)
                progress.loading(config.index, loaded)

        for worker in changed:
            worker.loaded = None
        calls = [stage.call("fetch", c, self.files) for stage, c in zip(stages, changed.values())]
        missing = self.gather(stages, calls, report)
        for takers, calls in delivery_rounds(stages, missing, self.files, "store"):
            self.gather(takers, calls)
            report()
        calls = [stage.call("load", make_stage, left_on(stage.node)) for stage in stages]
        self.gather(stages, calls, report)
        report()
        for stage, paths in zip(stages, self.call_all("differing_files", stages=stages)):
            for path in paths:
                logger.warning("%s has another %s, so it uses the coordinator's.", stage.name, path)
        for worker, config in changed.items():
            worker.loaded = config

    def resize(self, capacity: Capacity) -> None:
        self.call_all("resize", capacity)
        for worker in self._workers:
            worker.loaded = worker.loaded and replace(worker.loaded, capacity=capacity)

    def call_all(
        self, method: str, *args: Any, stages: Sequence[Remote] | None = None
    ) -> list[Any]:
        stages = self.stages if stages is None else stages
        return self.gather(stages, [stage.call(method, *args) for stage in stages])

    def gather(
        self,
        callees: Sequence[Callee],
        calls: Sequence[Future],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """It waits as long as the stages show signs of life."""

        def watch() -> None:
            self._watch()
            meanwhile()

        self._watchdog.reset()
        return gather(callees, calls, meanwhile=watch)

    def close(self) -> None:
        for stage in self.stages:
            stage.kill()
        self._reservation.release_all()

    def _start(self, workers: Sequence[PlacedWorker]) -> None:
        stages = [worker.remote for worker in workers if worker.remote]
        try:
            checks = start_workers(stages, self.environment, START_S, self._watch)
            for stage, (_, problem) in zip(stages, checks):
                if problem is not None:
                    raise StagelineError(f"{stage.name}: {problem}")
            calls = [
                stage.call("take_placement", replace(worker.placement, device=worker.device))
                for stage, worker in zip(stages, workers)
            ]
            answers = self.gather(stages, calls)
        except StagelineError as error:
            for worker in workers:
                worker.num_failed_starts += not isinstance(error, BrokenError)
            raise
        for line in dict.fromkeys(line for _, warnings in answers for line in warnings):
            logger.warning("%s", line)
        for worker, (host, _) in zip(workers, answers):
            worker.host, worker.num_failed_starts = host, 0

    def _watch(self) -> None:
        self.on_wait()
        if not self._watchdog.is_due():
            return
        for worker in self._workers:
            assert worker.remote is not None
            self._watchdog.check_loading(worker.remote, has_started=worker.host is not None)

    def _health(self, worker: PlacedWorker, pulse: Future | None) -> Health:
        if pulse and pulse.done() and pulse.exception() is None:
            return Health.WELL
        if worker.num_failed_starts >= _MOST_FAILED_STARTS:
            return Health.NODE_GONE
        if (health := node_health(worker.placement.node)) != Health.WELL:
            return health
        if worker.placement.node.id in private_api.draining_nodes():  # no new stage starts there
            return Health.NODE_GONE
        if worker.remote and worker.host:
            worker.remote.loss, self.last_log = "lost", (worker.placement.node, worker.host.log)
        return Health.STAGE_LOST

    def _dismiss(self, worker: PlacedWorker, keeps_group: bool) -> None:
        if worker.remote:
            worker.remote.kill()
        worker.remote = worker.host = worker.loaded = None
        if worker.group is not None and not keeps_group:
            self._reservation.release(worker.group)

    def _name_stages(self, indices: Sequence[int]) -> None:
        for index, worker in zip(indices, self._workers):
            assert worker.remote is not None
            pid = f" (pid {worker.host.pid})" if worker.host else ""
            worker.remote.name = f"{self._title} {index} on {worker.placement.node.address}{pid}"
