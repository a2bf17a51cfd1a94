"""Gets a move ready beside a pipeline that still serves."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from cluster.calls import Callee, Local, gather
from cluster.pipeline import Health, Node, Placement, StageFactory, Timeouts
from cluster.ray_runtime.actor import START_S, Remote
from cluster.ray_runtime.keepers import Keepers
from cluster.ray_runtime.nodes import node_health
from cluster.ray_runtime.remote_keeper import RemoteKeeper
from cluster.ray_runtime.watchdog import Watchdog
from cluster.ray_runtime.weight_delivery import delivery_rounds
from cluster.ray_runtime.worker_group import WorkerGroup
from cluster.transport.member import Member
from cluster.transport.ring import Network, join_ring
from stages.errors import StagelineError
from stages.stage import StageConfig


class RayStandby:
    """The new stages are a worker group of their own, until the serving one takes them over.

    Their nodes' keepers start now too, or the pause would last as long as starting a process.
    """

    def __init__(
        self,
        serving: WorkerGroup,
        keepers: Keepers,
        timeouts: Timeouts,
        on_wait: Callable[[], None],
    ) -> None:
        self._serving, self._new = serving, serving.make_sibling()
        self._new.on_wait = self._on_wait = on_wait
        self._keepers, self._new_keepers = keepers, list[RemoteKeeper]()
        self._watchdog = Watchdog(timeouts)
        self._lock = threading.Lock()  # one thread may commit while another closes
        self._is_closed = False

    def start(
        self,
        placements: Sequence[Placement],
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        here: Node,
        network: Network,
    ) -> None:
        new, growing = {}, {}
        for placement, config in zip(placements, configs):
            if (worker := self._serving.worker_in(placement)) is None:
                new[config.index] = placement
            elif (stage := worker.remote) and (loaded := worker.loaded):  # else a recovery loads it
                gains_layers = not set(config.layers) <= set(loaded.layers)
                if gains_layers and node_health(placement.node) == Health.WELL:
                    growing[stage] = config
        if new:
            self._new_keepers = self._keepers.launch_ahead([own.node for own in new.values()])
            if not self._new.place([*new.values()], [None] * len(new), [*new]):
                raise StagelineError("Another job took a spare device first.")
            self._check_links(here, network)
            self._new.load([configs[index] for index in new], make_stage, _Unshown())
        self._fetch_ahead(growing)
        starts, deadline_s = [own.started for own in self._new_keepers], time.monotonic() + START_S
        while wait(starts, 0.1).not_done and time.monotonic() < deadline_s:
            self._on_wait()

    def commit(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._serving.take_over(self._new)
                keepers, self._new_keepers = self._new_keepers, []
                self._keepers.take_over(keepers)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._new.close()
            while self._new_keepers:
                self._new_keepers.pop().remote.kill()

    def _check_links(self, here: Node, network: Network) -> None:
        member = Member()
        ring: list[Callee] = [Local(f"The coordinator on {here.address}", here, member)]
        try:
            join_ring([*ring, *self._new.stages], network, self._new.gather)
        finally:
            member.leave()

    def _fetch_ahead(self, growing: dict[Remote, StageConfig]) -> None:
        """They have no room for more layers beside their KV, but their nodes can get the bytes."""
        stages, files = [*growing], self._serving.files
        calls = [stage.call("fetch_ahead", config, files) for stage, config in growing.items()]
        missing = self._gather(stages, calls)
        for takers, calls in delivery_rounds(stages, missing, files, "store_ahead"):
            self._gather(takers, calls)

    def _gather(self, stages: Sequence[Remote], calls: Sequence[Future]) -> list[Any]:
        self._on_wait()
        self._watchdog.reset()
        return gather(stages, calls, meanwhile=partial(self._watch, stages))

    def _watch(self, stages: Sequence[Remote]) -> None:
        self._on_wait()
        if self._watchdog.is_due():
            for stage in stages:
                self._watchdog.check_loading(stage, has_started=True)


class _Unshown:
    """Progress that nobody watches."""

    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None:
        pass

    def loading(self, stage: int, loaded_bytes: int) -> None:
        pass
