"""The pipeline of Ray actors. Ray places and watches them; Steps travel over links."""

import contextlib
import logging
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import zip_longest

import zmq
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.actor import START_S, Local, Remote, call_all, explain, gather
from cluster.handshake import start_workers
from cluster.member import Member
from cluster.pipeline import Host, LoadProgress, Node, Seat, StageFactory
from cluster.placement import Reservation
from cluster.ring import Network, join_ring
from cluster.watchdog import Watchdog
from stages.checkpoints.shared_file import SharedFile
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Capacity, Step, Timing

logger = logging.getLogger("stageline")


class RayPipeline:
    def __init__(
        self,
        seats: Sequence[Seat],
        reservation: Reservation,
        here: Node,
        network: Network,
        files: Sequence[SharedFile],
        environment: dict[str, str],
    ) -> None:
        self.num_parallel = len(seats)
        self._network, self._files = network, files
        self._member = Member()
        self._coordinator = Local(f"The coordinator on {here.address}", here, self._member)
        self._stages: list[Remote] = []
        self._death: StagelineError | None = None
        with contextlib.ExitStack() as cleanup:
            self._bell, self._ringer = map(cleanup.enter_context, socket.socketpair())
            self._ringer.setblocking(False)
            cleanup.callback(reservation.release)
            cleanup.callback(self._member.leave)
            for index, (seat, group) in enumerate(zip(seats, reservation.groups)):
                name, strategy = (
                    f"Stage {index} on {seat.node.address}",
                    PlacementGroupSchedulingStrategy(group, 0),
                )
                self._stages.append(Remote.launch(name, seat.node, strategy, seat.gpu_share))
                cleanup.callback(self._stages[-1].kill)
            self.hosts: Sequence[Host] = self._take_seats(seats, environment)
            join_ring([self._coordinator, *self._stages], network)  # fail before weights load
            self._clock_offsets_s = [self._clock_offset_s(stage) for stage in self._stages]
            self._cleanup = cleanup.pop_all()

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        stages = self._stages

        def report() -> None:
            for index, (fetched, missing, loaded) in enumerate(call_all(stages, "progress")):
                if missing:
                    progress.fetching(index, fetched, missing)
                progress.loading(index, loaded)

        calls = [stage.call("fetch", c, self._files) for stage, c in zip(stages, configs)]
        # Each round sends one piece to every stage that still lacks any.
        for pieces in zip_longest(*gather(stages, calls, meanwhile=report)):
            takers = [(stage, item) for stage, item in zip(stages, pieces) if item]
            calls = [
                s.call("store", i, piece, self._files[i].read(piece)) for s, (i, piece) in takers
            ]
            gather([stage for stage, _ in takers], calls)
            report()
        gather(stages, [stage.call("load", make_stage) for stage in stages], meanwhile=report)
        report()

    def rehearse(self, context: int) -> list[int]:
        call_all(self._stages, "rehearse", context)
        return call_all(self._stages, "free_memory")

    def resize(self, capacity: Capacity) -> None:
        call_all(self._stages, "resize", capacity)

    def begin_epoch(self, epoch: int) -> None:
        _, *inboxes = join_ring([self._coordinator, *self._stages], self._network)
        for stage, inbox in zip(self._stages, inboxes):
            # The call lasts as long as the epoch, so its failure is the news of a death.
            stage.call("serve", epoch, inbox).add_done_callback(partial(self._on_served, stage))
        assert self._member.links is not None
        self._links = self._member.links
        self._watchdog, self._checked_s = Watchdog(self._stages), time.monotonic()
        self._poller = zmq.Poller()
        self._poller.register(self._links.inbox, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def send(self, step: Step) -> None:
        self._links.send(step)

    def receive(self, timeout_s: float | None) -> Step | None:
        ready = dict(self._poller.poll(None if timeout_s is None else int(timeout_s * 1000) + 1))
        if self._death is not None:
            raise self._death
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        if self._links.inbox not in ready:
            if timeout_s is not None and time.monotonic() - self._checked_s >= 1:
                self._checked_s = time.monotonic()
                self._watchdog.check()
            return None
        self._checked_s = time.monotonic()
        self._watchdog.reset()
        step = self._links.receive()
        timings = [Timing(a - s, b - s) for (a, b), s in zip(step.timings, self._clock_offsets_s)]
        return replace(step, timings=timings)

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full or closed: nobody is left waiting either way
            self._ringer.send(b"!")

    def close(self) -> None:
        self._cleanup.close()

    def _take_seats(self, seats: Sequence[Seat], environment: dict[str, str]) -> list[Host]:
        stages = self._stages
        for stage, (_, problem) in zip(stages, start_workers(stages, environment, START_S)):
            if problem is not None:
                raise StagelineError(f"{stage.name}: {problem}")
        answers = gather(
            stages, [stage.call("take_seat", seat) for stage, seat in zip(stages, seats)]
        )
        for line in dict.fromkeys(line for _, warnings in answers for line in warnings):
            logger.warning("%s", line)
        for stage, (host, _) in zip(stages, answers):
            stage.name += f" (pid {host.pid})"
        return [host for host, _ in answers]

    def _clock_offset_s(self, stage: Remote) -> float:
        """How far that node's clock is ahead, to within half of the quickest round trip."""
        if stage.node.id == self._coordinator.node.id:
            return 0.0
        readings = []
        for _ in range(5):
            sent_s, (theirs_s,), back_s = (
                time.monotonic(),
                call_all([stage], "clock"),
                time.monotonic(),
            )
            readings.append((back_s - sent_s, theirs_s - (sent_s + back_s) / 2))
        return min(readings)[1]

    def _on_served(self, stage: Remote, outcome: Future) -> None:
        if (error := outcome.exception()) and self._death is None:
            self._death = explain(stage.name, error)
            self.wake()
