"""What runs inside an actor."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import zmq

from cluster.activity import Activity, Pulse
from cluster.keeper import Belongings
from cluster.node import (
    captured_warnings,
    claim_device,
    inspect_node,
    open_placement,
    stderr_path,
    time_placement,
)
from cluster.pipeline import Host, Placement, StageFactory
from cluster.sharing import Sharing
from cluster.transport.inbox import Inbox
from cluster.transport.links import Links, LinkSetup
from cluster.transport.member import Member
from cluster.transport.store_links import Endpoint, StagingLinks, StoreServer
from stages.binding import Binding, bind_process, bind_thread
from stages.caches import close_to_others
from stages.checkpoints.storage.shared_file import SharedFile, Wanted
from stages.checkpoints.storage.stage_files import StageFiles
from stages.errors import StagelineError
from stages.kernels.timer import Lap
from stages.machine import free_memory
from stages.stage import Stage, StageConfig
from stages.step import Capacity, Step


class Worker(Member):
    """Each method runs on a thread of the actor, so control calls are answered during `serve`."""

    inspect_node = staticmethod(inspect_node)
    time_placement = staticmethod(time_placement)
    _stage: Stage  # once it has loaded

    def __init__(self) -> None:
        super().__init__()
        close_to_others()
        self._fetched_bytes = self._missing_bytes = self._loaded_bytes = 0
        self._activity = Activity()
        self._staging_server: StoreServer | None = None
        self._binding: Binding | None = None
        self._sharing = Sharing()

    def take_placement(self, placement: Placement) -> tuple[Host, list[str]]:
        """With the host come the warnings for the coordinator to show."""
        self._binding = bind_process(placement.binding)
        self._device = claim_device(placement)
        with captured_warnings() as warnings:
            self._kernels = open_placement(replace(placement, device=self._device))
        kernels, device, log = self._kernels, placement.device, stderr_path()
        host = Host(os.getpid(), device, kernels.name, kernels.is_exact, log, self._binding)
        return host, warnings

    def fetch(self, config: StageConfig, files: Sequence[SharedFile]) -> list[tuple[int, Wanted]]:
        """Get this stage's bytes from the Hub. Returns those that the coordinator must `store`."""
        with self._lock:
            self._config, self._fetched_bytes = config, 0
            self._files = StageFiles(config.checkpoint, config.layers, files)
            self._missing_bytes = sum(w.piece[1] - w.piece[0] for _, w in self._files.missing)
            self._files.fetch_from_hub(self._note_fetched)
            return self._files.missing

    def differing_files(self) -> list[str]:
        """This node's own copies that the last `fetch` passed over."""
        return self._files.differing

    def store(self, index: int, wanted: Wanted, data: bytes | None) -> None:
        self._note_fetched(self._files.store(index, wanted, data))

    def fetch_ahead(
        self, config: StageConfig, files: Sequence[SharedFile]
    ) -> list[tuple[int, Wanted]]:
        """As `fetch`, but it only fills the node's cache, so it may run beside any other call."""
        self._files_ahead = ahead = StageFiles(config.checkpoint, config.layers, files)
        ahead.fetch_from_hub(lambda count: None)
        return ahead.missing

    def store_ahead(self, index: int, wanted: Wanted, data: bytes | None) -> None:
        self._files_ahead.store(index, wanted, data)

    def load(self, make_stage: StageFactory, left: Belongings) -> None:
        """`left` is what the node's keeper has, perhaps of a stage that has ended."""
        bind_thread(self._binding)
        with self._lock, self._activity.calling():
            config = replace(self._config, checkpoint=self._files.checkpoint())
            with self._sharing.loading(self._kernels, config.layers, left):
                self._load(config, make_stage)
            self._sharing.share(self._stage.store.holder.shelf, left)

    def _load(self, config: StageConfig, make_stage: StageFactory) -> None:
        if hasattr(self, "_stage"):
            self._stage.reload(config, self._note_loaded)
        else:
            self._stage = make_stage(config, self._kernels, self._note_loaded)
        try:
            self._files.check_unchanged()
        except StagelineError:
            self._stage.store.close()
            del self._stage  # or the next try would keep its layers
            self._sharing.forget_weights()
            raise

    def join_stores(
        self, endpoints: Sequence[Endpoint], keys: tuple, model: str, takes_notes: bool
    ) -> Belongings:
        """Returns what the node's keeper should hold."""
        with self._lock:
            return self._sharing.join(self._stage.store, endpoints, keys, model, takes_notes)

    def flush_store(self, timeout_s: float) -> None:
        self._stage.store.flush(timeout_s)

    def progress(self) -> tuple[int, int, int]:
        return self._fetched_bytes, self._missing_bytes, self._loaded_bytes

    def rehearse(self, context: int) -> None:
        if self._device != "cpu":
            with self._activity.calling():
                self._stage.rehearse(context)

    def free_memory(self) -> int:
        return free_memory(self._device)

    def resize(self, capacity: Capacity) -> None:
        bind_thread(self._binding)
        with self._activity.calling():
            self._stage.resize(capacity)
            self._sharing.share(self._stage.store.holder.shelf, Belongings())

    def open_staging(self, setup: LinkSetup, max_blocks: int) -> Endpoint:
        """Begin with an empty staging area."""
        with self._lock:
            if self._staging_server is not None:
                self._staging_server.close()
            self._staging_server = StoreServer(setup, self._stage.store.open_staging(max_blocks))
            return self._staging_server.start()

    def serve(self, epoch: int, address: str, kv_sender_keys: tuple[bytes, bytes]) -> None:
        """Pass Steps on from the inbox at this address, until the next `listen`.

        While idle it blocks and uses no CPU.
        """
        with self._lock:
            links = self.links
            if links is None or links.address != address:
                return
            self._served = links
        bind_thread(self._binding)
        self._stage.begin_epoch(epoch)
        staging_links = StagingLinks(kv_sender_keys)
        self._stage.store.dial = staging_links.dial
        try:
            self._pass_steps_on(links)
        except zmq.ContextTerminated:
            pass
        finally:
            staging_links.close()
            links.close_sockets()

    def pulse(self) -> Pulse:
        """A broken stage gives none, and so the next repair replaces it."""
        if hasattr(self, "_stage") and self._stage.is_broken:
            raise StagelineError("Its device or one of its files has failed.")
        return self._activity.pulse()

    def _pass_steps_on(self, links: Links) -> None:
        """If a Step leaves the device at work, another thread waits, and the next one starts."""

        def finish(step: Step, lap: Lap | None, is_probe: bool) -> None:
            step = self._stage.finish(step, lap)
            self._activity.end_step(is_probe)
            links.send(step)

        inbox = Inbox(links, self._stage.is_last)
        self._stage.is_recalled = inbox.is_recalled
        with ThreadPoolExecutor(1) as finisher:
            finishing: Future[None] | None = None
            while True:
                step = inbox.take()
                self._activity.begin_step(is_probe := step.is_probe)
                step, lap = self._stage.launch(step)
                if finishing and (error := finishing.exception()):  # it waits
                    self._activity.end_step(is_probe)
                    raise error
                if lap and lap.events:
                    finishing = finisher.submit(finish, step, lap, is_probe)
                else:
                    finishing = None
                    finish(step, lap, is_probe)

    def _note_fetched(self, count: int) -> None:
        self._fetched_bytes += count

    def _note_loaded(self, loaded_bytes: int) -> None:
        self._loaded_bytes = loaded_bytes
        self._activity.note_progress()
