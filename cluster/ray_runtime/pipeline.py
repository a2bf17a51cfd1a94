"""The pipeline of Ray actors. Ray places and watches them; Steps travel over links."""

import contextlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import zmq

from cluster.calls import Callee, Local
from cluster.pipeline import (
    CLOSED,
    BrokenError,
    Health,
    Host,
    LoadProgress,
    Node,
    Placement,
    StageFactory,
    Timeouts,
)
from cluster.ray_runtime.actor import Remote
from cluster.ray_runtime.crash_log import crash_log
from cluster.ray_runtime.keepers import Keepers
from cluster.ray_runtime.owner import is_owner_gone
from cluster.ray_runtime.standby import RayStandby
from cluster.ray_runtime.watchdog import CHECK_S, Watchdog
from cluster.ray_runtime.worker_group import WorkerGroup
from cluster.transport.links import LinkSetup
from cluster.transport.member import Member
from cluster.transport.ring import Network, join_ring
from stages.errors import StagelineError, first_line
from stages.stage import StageConfig
from stages.step import Capacity, Step, Timing
from stages.store.node_store import StoreSettings, Usage


class RayPipeline:
    can_break = True

    def __init__(
        self, workers: WorkerGroup, here: Node, network: Network, timeouts: Timeouts
    ) -> None:
        self._workers, self._network, self._watchdog = workers, network, Watchdog(timeouts)
        self._timeouts, self._member = timeouts, Member()
        self._preparing, self._is_closed = threading.RLock(), False
        self._coordinator = Local(f"The coordinator on {here.address}", here, self._member)
        self._cleanup = contextlib.ExitStack()
        self._bell, self._ringer = map(self._cleanup.enter_context, socket.socketpair())
        self._ringer.setblocking(False)
        self._cleanup.callback(self._member.leave)
        self._cleanup.callback(workers.close)
        self._keepers = Keepers(workers, network, timeouts.stage_s)
        self._cleanup.callback(self._keepers.close)
        self._cleanup.callback(self._keepers.flush)
        self._nodes: list[Node] = []  # of the placements
        self._silent: set[str] = set()  # the ids of those that did not answer, when last examined

    @property
    def hosts(self) -> Sequence[Host]:
        return self._workers.hosts

    @property
    def num_parallel(self) -> int:
        return len(self._workers.hosts)

    def place(self, placements: Sequence[Placement], origins: Sequence[int | None]) -> bool:
        self._nodes = [placement.node for placement in placements]
        self._keepers.launch(self._nodes, self._silent)
        if not self._workers.place(placements, origins):
            return False
        self._join()  # a bad link shows before weights load, and the last epoch ends
        return True

    def prepare(
        self,
        placements: Sequence[Placement],
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_wait: Callable[[], None],
    ) -> RayStandby:
        def check() -> None:
            self._check_open()
            on_wait()

        with self._preparing, contextlib.ExitStack() as undo:
            check()
            standby = RayStandby(self._workers, self._keepers, self._timeouts, check)
            undo.callback(standby.close)
            standby.start(placements, configs, make_stage, self._coordinator.node, self._network)
            self._cleanup.push(undo.pop_all())
            return standby

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        gained: Counter[str] = Counter()
        for node, old, new in zip(self._nodes, self._workers.configs, configs):
            if old and old != new:
                gained[node.id] += _weight_bytes(new) - _weight_bytes(old)
        self._keepers.make_room(gained)
        self._workers.load(configs, make_stage, progress, self._keepers.left_on)

    def open_stores(self, settings: StoreSettings, model: str) -> None:
        self._keepers.join(settings, model)

    def retire_stores(self) -> None:
        self._keepers.retire()

    def store_usage(self) -> Usage:
        return self._keepers.usage()

    def top_up(self) -> None:
        self._workers.top_up()

    def rehearse(self, context: int) -> list[int]:
        self._workers.call_all("rehearse", context)
        return self._workers.call_all("free_memory")

    def resize(self, capacity: Capacity) -> None:
        self._workers.resize(capacity)

    def open_staging(self, max_blocks: int) -> Sequence[object]:
        """On a cluster they listen on TCP, since a prefill stage may move to any node."""
        network, stages, is_local = self._network, self._workers.stages, not self._workers.is_shared
        keys = [None if is_local or not network.is_secure else zmq.curve_keypair() for _ in stages]
        calls = []
        for stage, own in zip(stages, keys):
            host = None if is_local else stage.node.address
            setup = LinkSetup(host, network.ports, own, own and network.kv_sender_keys[0])
            calls.append(stage.call("open_staging", setup, max_blocks))
        return self._workers.gather(stages, calls)

    def begin_epoch(self, epoch: int) -> None:
        self._stages = self._workers.stages
        self._clock_offsets_s = [self._clock_offset_s(stage) for stage in self._stages]
        for stage, inbox in zip(self._stages, self._inboxes):
            # The call lasts as long as the epoch, so its failure is the news of a death.
            serving = stage.call("serve", epoch, inbox, self._network.kv_sender_keys)
            serving.add_done_callback(partial(self._on_served, stage))
        assert self._member.links is not None
        self._links = self._member.links
        self._watchdog.reset()
        self._poller = zmq.Poller()
        self._poller.register(self._links.inbox, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def send(self, step: Step) -> None:
        self._links.send(step)

    def receive(self, timeout_s: float | None) -> Step | None:
        ready = dict(self._poller.poll(int(min(timeout_s or CHECK_S, CHECK_S) * 1000) + 1))
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._links.inbox not in ready:
            if loss := next(filter(None, (stage.loss for stage in self._stages)), None):
                raise BrokenError(loss)
            self._watchdog.check_ring(self._stages)
            return None
        self._watchdog.reset()
        step = self._links.receive()
        if not any(self._clock_offsets_s):
            return step
        timings = [Timing(a - s, b - s) for (a, b), s in zip(step.timings, self._clock_offsets_s)]
        return replace(step, timings=timings)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full or closed: nobody is left waiting either way
            self._ringer.send(b"!")

    def guard(self, is_closing: Callable[[], bool], on_hang: Callable[[str], None]) -> None:
        """The driving thread never waits for a device."""

    def examine(self, on_wait: Callable[[], None]) -> list[Health]:
        self._workers.on_wait = on_wait
        health = self._workers.examine()
        is_cut = (own in (Health.NODE_SILENT, Health.NODE_GONE) for own in health)
        self._silent = {node.id for node, is_own in zip(self._nodes, is_cut) if is_own}
        return health

    def condemn(self, stage: int) -> None:
        self._stages[stage].loss = "condemned"

    def has_lost_owner(self) -> bool:
        return is_owner_gone()

    def crash_log(self) -> str:
        return crash_log(*self._workers.last_log) if self._workers.last_log else ""

    def close(self) -> None:
        self._is_closed = True
        with self._preparing:  # it gives up at its next wait, and must not outlive Ray
            self._cleanup.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise StagelineError(CLOSED)

    def _join(self) -> None:
        members: list[Callee] = [self._coordinator, *self._workers.stages]
        _, *self._inboxes = join_ring(members, self._network, self._workers.gather)

    def _clock_offset_s(self, stage: Remote) -> float:
        """How far that node's clock is ahead, to within half of the quickest round trip."""
        if stage.node.id == self._coordinator.node.id:
            return 0.0
        readings = []
        for _ in range(5):
            sent_s = time.monotonic()
            (theirs_s,), back_s = self._workers.call_all("clock", stages=[stage]), time.monotonic()
            readings.append((back_s - sent_s, theirs_s - (sent_s + back_s) / 2))
        return min(readings)[1]

    def _on_served(self, stage: Remote, outcome: Future) -> None:
        if error := outcome.exception():
            stage.loss = stage.loss or first_line(stage.explain(error))
            self.wake()


def _weight_bytes(config: StageConfig) -> int:
    tensors, on_disk = config.checkpoint.tensors_of(config.layers), config.checkpoint.spec.tables
    return sum(tensor.num_bytes for name, tensor in tensors.items() if name not in on_disk)
