"""The interface between the coordinator and its stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from stages.kernels.interface import Kernels
from stages.stage import Stage, StageConfig
from stages.step import Step

StageFactory = Callable[[StageConfig, Kernels, Callable[[int], None]], Stage]


@dataclass(frozen=True)
class Seat:
    """What each stage asks for."""

    device: str  # "cpu", "cuda" for any GPU, or "cuda:N"
    kernels: str
    threads: int


@dataclass(frozen=True)
class Host:
    """Where a stage landed."""

    node: str
    pid: int
    device: str
    free_bytes: int  # before any weights load; stages on one device share it
    is_exact: bool


class Pipeline(Protocol):
    """A ring of stages. One thread drives it; any thread may call `wake`."""

    hosts: Sequence[Host]
    num_parallel: int  # how many Steps it can compute at the same time

    def load(
        self,
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_progress: Callable[[int, int], None],
    ) -> None:
        """Build the stages. `on_progress` hears a stage's index and its bytes so far."""

    def begin_epoch(self, epoch: int) -> None:
        """Open fresh links. No Step that was sent before comes back."""

    def send(self, step: Step) -> None: ...

    def receive(self, timeout_s: float | None) -> Step | None:
        """The next Step to return, or None after the timeout or a `wake`.

        Raises StagelineError if a stage has died.
        """

    def wake(self) -> None: ...

    def close(self) -> None:
        """Release everything. Safe to call twice, and at any point of starting."""
