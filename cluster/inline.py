"""The pipeline without Ray: the same stage objects, run in turn in this process."""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from cluster.pipeline import Host, Seat, StageFactory
from stages.kernels.choice import open_kernels
from stages.machine import count_gpus, free_memory
from stages.stage import Stage, StageConfig
from stages.step import Step


class InlinePipeline:
    num_parallel = 1

    def __init__(self, num_stages: int, seat: Seat) -> None:
        devices = [seat.device] * num_stages
        if seat.device == "cuda":
            num_gpus = min(count_gpus(), num_stages)
            devices = [f"cuda:{i * num_gpus // num_stages}" for i in range(num_stages)]
        # Stages on one device share their kernels, and so one thread pool.
        kernels = {d: open_kernels(seat.kernels, d, seat.threads) for d in set(devices)}
        self._kernels = [kernels[device] for device in devices]
        self.hosts: Sequence[Host] = [
            Host("local", os.getpid(), d, free_memory(d), kernels[d].is_exact) for d in devices
        ]
        self._stages: list[Stage] = []
        self._sent: deque[Step] = deque()
        self._woken = threading.Event()

    def load(
        self,
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_progress: Callable[[int, int], None],
    ) -> None:
        for config, kernels in zip(configs, self._kernels):
            self._stages.append(make_stage(config, kernels, partial(on_progress, config.index)))

    def begin_epoch(self, epoch: int) -> None:
        self._sent.clear()
        for stage in self._stages:
            stage.begin_epoch(epoch)

    def send(self, step: Step) -> None:
        self._sent.append(step)

    def receive(self, timeout_s: float | None) -> Step | None:
        if not self._sent:
            self._woken.wait(timeout_s)
            self._woken.clear()
            return None
        step = self._sent.popleft()
        for stage in self._stages:
            step = stage.process(step)
        return step

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        self._stages, self._kernels = [], []
