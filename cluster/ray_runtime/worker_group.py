"""A pipeline's actors: placing them, loading them, and finding out which are lost."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.calls import Callee, gather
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
from cluster.ray_runtime.actor import START_S, Remote
from cluster.ray_runtime.handshake import start_workers
from cluster.ray_runtime.reservation import Reservation, node_health
from cluster.ray_runtime.watchdog import Watchdog
from stages.checkpoints.storage.shared_file import SharedFile
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Capacity

logger = logging.getLogger("stageline")

_LOADING_PATIENCE = 15  # stage timeouts: loading a large library holds up a whole process
_MOST_FAILED_STARTS = 2  # then the node is given up


@dataclass(eq=False)
class _Post:
    """A placement, and whatever has been made for it so far."""

    placement: Placement
    group: Any = None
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
    ) -> None:
        self.on_wait: Callable[[], None] = lambda: None
        self._files, self._environment, self._timeouts = files, environment, timeouts
        self.last_log: tuple[Node, str] | None = None  # of the stage that was lost last
        self.is_shared, self._title = is_shared, title
        self._reservation = Reservation(is_shared)
        self._posts: list[_Post] = []
        self._watchdog = Watchdog(timeouts)

    @property
    def stages(self) -> list[Remote]:
        return [post.remote for post in self._posts if post.remote]

    @property
    def hosts(self) -> list[Host]:
        return [post.host for post in self._posts if post.host]

    def place(self, placements: Sequence[Placement], origins: Sequence[int | None]) -> bool:
        old = self._posts
        self._posts = [
            _Post(placement) if i is None else old[i] for placement, i in zip(placements, origins)
        ]
        for post in old:
            if post not in self._posts or not post.host or (post.remote and post.remote.loss):
                self._dismiss(post, keeps_group=post in self._posts)
        if unplaced := [post for post in self._posts if post.group is None]:
            groups = self._reservation.reserve([post.placement for post in unplaced])
            for post, group in zip_longest(unplaced, groups):
                post.group, post.num_failed_starts = group, _MOST_FAILED_STARTS * (group is None)
            if not groups:
                return False
        fresh = [post for post in self._posts if post.remote is None]
        for post in fresh:
            strategy = PlacementGroupSchedulingStrategy(post.group, 0)
            post.remote = Remote.launch("", post.placement.node, strategy, post.placement.gpu_share)
        self._name_stages()
        self._start(fresh)
        self._name_stages()
        return True

    def examine(self) -> list[Health]:
        asked = {
            post: post.remote.call("idle_s")
            for post in self._posts
            if post.remote and post.host and not post.remote.loss
        }
        deadline_s = time.monotonic() + self._timeouts.stage_s / 2
        while wait(asked.values(), 0.1).not_done and time.monotonic() < deadline_s:
            self.on_wait()
        return [self._health(post, asked.get(post)) for post in self._posts]

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        changed = {p: c for p, c in zip(self._posts, configs) if p.loaded != c and p.remote}
        stages = [post.remote for post in changed if post.remote]

        def report() -> None:
            for config, done in zip(changed.values(), self.call_all("progress", stages=stages)):
                fetched, missing, loaded = done
                if missing:
                    progress.fetching(config.index, fetched, missing)
                progress.loading(config.index, loaded)

        for post in changed:
            post.loaded = None
        calls = [stage.call("fetch", c, self._files) for stage, c in zip(stages, changed.values())]
        # Each round sends one piece to every stage that still lacks any.
        for pieces in zip_longest(*self.gather(stages, calls, report)):
            takers = [(stage, item) for stage, item in zip(stages, pieces) if item]
            calls = [
                s.call("store", i, piece, self._files[i].read(piece)) for s, (i, piece) in takers
            ]
            self.gather([stage for stage, _ in takers], calls)
            report()
        self.gather(stages, [stage.call("load", make_stage) for stage in stages], report)
        report()
        for stage, paths in zip(stages, self.call_all("differing_files", stages=stages)):
            for path in paths:
                logger.warning("%s has another %s, so it uses the coordinator's.", stage.name, path)
        for post, config in changed.items():
            post.loaded = config

    def resize(self, capacity: Capacity) -> None:
        self.call_all("resize", capacity)
        for post in self._posts:
            post.loaded = post.loaded and replace(post.loaded, capacity=capacity)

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

    def _start(self, posts: Sequence[_Post]) -> None:
        stages = [post.remote for post in posts if post.remote]
        try:
            checks = start_workers(stages, self._environment, START_S, self._watch)
            for stage, (_, problem) in zip(stages, checks):
                if problem is not None:
                    raise StagelineError(f"{stage.name}: {problem}")
            calls = [
                stage.call("take_placement", post.placement) for stage, post in zip(stages, posts)
            ]
            answers = self.gather(stages, calls)
        except StagelineError as error:
            for post in posts:
                post.num_failed_starts += not isinstance(error, BrokenError)
            raise
        for line in dict.fromkeys(line for _, warnings in answers for line in warnings):
            logger.warning("%s", line)
        for post, (host, _) in zip(posts, answers):
            post.host, post.num_failed_starts = host, 0

    def _watch(self) -> None:
        self.on_wait()
        if not self._watchdog.is_due():
            return
        for post in self._posts:
            assert post.remote is not None
            silent_s = (
                self._watchdog.silent_s(post.remote) if post.host else self._watchdog.waited_s
            )
            if post.host and silent_s > _LOADING_PATIENCE * self._timeouts.stage_s:
                raise BrokenError(f"{post.remote.name} has not answered for {silent_s:g} s")
            self._watchdog.check_step(post.remote)  # fresh links wait for the Step under way
            if (
                silent_s > self._timeouts.stage_s
                and node_health(post.placement.node) != Health.WELL
            ):
                raise BrokenError(f"{post.remote.name} cannot be reached", is_crash=False)

    def _health(self, post: _Post, pulse: Future | None) -> Health:
        if pulse and pulse.done() and pulse.exception() is None:
            return Health.WELL
        if post.num_failed_starts >= _MOST_FAILED_STARTS:
            return Health.NODE_GONE
        if (health := node_health(post.placement.node)) != Health.WELL:
            return health
        if post.remote and post.host:
            post.remote.loss, self.last_log = "lost", (post.placement.node, post.host.log)
        return Health.STAGE_LOST

    def _dismiss(self, post: _Post, keeps_group: bool) -> None:
        if post.remote:
            post.remote.kill()
        post.remote = post.host = post.loaded = None
        if post.group is not None and not keeps_group:
            self._reservation.release(post.group)

    def _name_stages(self) -> None:
        for index, post in enumerate(self._posts):
            assert post.remote is not None
            pid = f" (pid {post.host.pid})" if post.host else ""
            post.remote.name = f"{self._title} {index} on {post.placement.node.address}{pid}"
