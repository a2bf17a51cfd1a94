"""What runs inside a stage's actor."""

import os

import zmq

from cluster.links import Links
from cluster.pipeline import Host, Seat, StageFactory
from stages.kernels.choice import open_kernels
from stages.machine import free_memory
from stages.stage import StageConfig


class Worker:
    """Each method runs on a thread of the actor, so control calls are answered during `serve`."""

    def __init__(self) -> None:
        self._loaded_bytes = 0
        self._links: Links | None = None

    def take_seat(self, seat: Seat, node: str, environment: dict[str, str]) -> Host:
        os.environ.update(environment)
        self._kernels = open_kernels(seat.kernels, seat.device, seat.threads)
        device = seat.device
        if device == "cuda":  # Ray shows the actor its own GPU alone; report which that is
            device = f"cuda:{os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
        return Host(node, os.getpid(), device, free_memory(seat.device), self._kernels.is_exact)

    def load(self, config: StageConfig, make_stage: StageFactory) -> None:
        self._stage = make_stage(config, self._kernels, self._note_progress)

    def progress(self) -> int:
        return self._loaded_bytes

    def listen(self, epoch: int, folder: str) -> str:
        """End the last epoch's `serve`, and return the address of this one's inbox."""
        if self._links is not None:
            self._links.terminate()
        self._stage.begin_epoch(epoch)
        self._links = Links(folder, f"{epoch}-{self._stage.index}")
        return self._links.address

    def serve(self, next_address: str) -> None:
        """Pass Steps on until the next `listen`. While idle it blocks and uses no CPU."""
        links = self._links
        assert links is not None
        try:
            links.connect(next_address)
            while True:
                links.send(self._stage.process(links.receive()))
        except zmq.ContextTerminated:
            pass
        finally:
            links.close_sockets()

    def _note_progress(self, loaded_bytes: int) -> None:
        self._loaded_bytes = loaded_bytes
