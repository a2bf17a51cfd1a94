"""The pipeline of Ray actors. Ray places and watches them; Steps travel over links."""

import contextlib
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
import zmq

from cluster.actor import explain, start_actor
from cluster.links import Links
from cluster.origins import check_actor_origins
from cluster.pipeline import Host, Seat, StageFactory
from cluster.placement import Reservation, make_bundle
from cluster.ray_session import private_folder, ray_session
from stages.errors import StagelineError
from stages.stage import StageConfig
from stages.step import Step

_START_S = 120


class RayPipeline:
    def __init__(self, num_stages: int, seat: Seat, address: str | None) -> None:
        self.num_parallel = num_stages
        self.hosts: Sequence[Host] = []
        self._actors: list[Any] = []
        self._links: Links | None = None
        self._death: StagelineError | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            self._start(num_stages, seat, address)
        except BaseException:
            self.close()
            raise

    def _start(self, num_stages: int, seat: Seat, address: str | None) -> None:
        self._folder = private_folder()
        self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
        self._bell, self._ringer = map(self._cleanup.enter_context, socket.socketpair())
        self._ringer.setblocking(False)
        self._cleanup.callback(self._close_links)
        session = self._cleanup.enter_context(ray_session(address, num_stages))
        self._reservation = Reservation()
        self._cleanup.callback(self._release)

        # In a Ray of our own there is no one to keep cores from.
        is_ours = session is not None and session.address is None
        bundle = make_bundle(num_stages, seat, reserves_cores=not is_ours)
        self._reservation.reserve(num_stages, bundle)
        for group in self._reservation.groups:
            self._actors.append(start_actor(group, bundle.get("GPU", 0)))
        all_origins = self._gather([actor.origins.remote() for actor in self._actors], _START_S)
        for index, origins in enumerate(all_origins):
            check_actor_origins(f"Stage {index}", origins)
        self._gather([actor.start.remote() for actor in self._actors], _START_S)
        environment = session.actor_environment if session else {}
        node = ray.util.get_node_ip_address()
        self.hosts = self._gather(self._call_all("take_seat", seat, node, environment), _START_S)

    def load(
        self,
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_progress: Callable[[int, int], None],
    ) -> None:
        def report() -> None:
            for index, loaded_bytes in enumerate(self._gather(self._call_all("progress"))):
                on_progress(index, loaded_bytes)

        calls = [a.call.remote("load", c, make_stage) for a, c in zip(self._actors, configs)]
        self._gather(calls, meanwhile=report)
        report()

    def begin_epoch(self, epoch: int) -> None:
        self._close_links()
        self._links = Links(self._folder, f"{epoch}-back")
        inboxes = self._gather(self._call_all("listen", epoch, self._folder))
        self._links.connect(inboxes[0])
        for index, address in enumerate([*inboxes[1:], self._links.address]):
            # The call lasts as long as the epoch, so its failure is the news of a death.
            serving = self._actors[index].call.remote("serve", address)
            serving.future().add_done_callback(partial(self._on_served, index))
        self._poller = zmq.Poller()
        self._poller.register(self._links.inbox, zmq.POLLIN)
        self._poller.register(self._bell.fileno(), zmq.POLLIN)

    def send(self, step: Step) -> None:
        assert self._links is not None
        self._links.send(step)

    def receive(self, timeout_s: float | None) -> Step | None:
        assert self._links is not None
        ready = dict(self._poller.poll(None if timeout_s is None else int(timeout_s * 1000) + 1))
        if self._death is not None:
            raise self._death
        if self._bell.fileno() in ready:
            self._bell.recv(4096)
        return self._links.receive() if self._links.inbox in ready else None

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full or closed: nobody is left waiting either way
            self._ringer.send(b"!")

    def close(self) -> None:
        self._cleanup.close()

    def _on_served(self, index: int, outcome: Future) -> None:
        if (error := outcome.exception()) and self._death is None:
            self._death = explain(self._name(index), error)
            self.wake()

    def _call_all(self, method: str, *args: Any) -> list[Any]:
        return [actor.call.remote(method, *args) for actor in self._actors]

    def _gather(
        self,
        calls: list[Any],
        timeout_s: float | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Wait for one call to each stage. The first failure ends the wait."""
        results: dict[Any, Any] = {}
        began_s = time.monotonic()
        while pending := [call for call in calls if call not in results]:
            if timeout_s is not None and time.monotonic() - began_s > timeout_s:
                raise StagelineError(
                    f"{self._name(calls.index(pending[0]))} did not start within {timeout_s} s. "
                    "Check `ray status` and the machine's free memory."
                )
            for call in ray.wait(pending, timeout=0.1)[0]:
                try:
                    results[call] = ray.get(call)
                except ray.exceptions.RayError as error:
                    raise explain(self._name(calls.index(call)), error) from None
            meanwhile()
        return [results[call] for call in calls]

    def _name(self, index: int) -> str:
        if not self.hosts:
            return f"Stage {index}"
        return f"Stage {index} (pid {self.hosts[index].pid} on {self.hosts[index].node})"

    def _close_links(self) -> None:
        if self._links is not None:
            self._links.close_sockets()
            self._links.terminate()
            self._links = None

    def _release(self) -> None:
        # Any Ray call would start a new Ray if the caller has already ended theirs.
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # handles from a session that has ended
                while self._actors:
                    ray.kill(self._actors.pop())
                self._reservation.release()
