"""The interface between the coordinator and the machines that its stages run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from stages.checkpoints.checkpoint import Checkpoint
from stages.kernels.interface import Kernels
from stages.speed import Speed
from stages.stage import Stage, StageConfig
from stages.step import Capacity, Step

StageFactory = Callable[[StageConfig, Kernels, Callable[[int], None]], Stage]


class LinkSpeed(NamedTuple):
    delay_s: float  # one way
    bytes_per_s: float


@dataclass(frozen=True)
class Node:
    """A machine, and what it has free."""

    id: str
    address: str
    cores: int  # 0 on a node that takes no CPU stages
    free_bytes: int = 0
    gpus: tuple[int, ...] = ()  # free bytes on each GPU that no other job holds
    total_gpus: int = 0
    is_busy: bool = False  # other work has its cores
    gpu_name: str = ""
    processor: str = ""  # nodes that agree in this give the same bits
    versions: str = ""
    route: str = ""  # how it gets the weights, where that was asked
    speeds: Mapping[str, Speed] = field(default_factory=dict)  # by "cpu" or "cuda", if measured
    link: LinkSpeed | None = None
    problem: str | None = None  # why it cannot be used, in one line


@dataclass(frozen=True)
class Seat:
    """Where one stage is to run, and on what."""

    node: Node
    device: str  # "cpu", "cuda" for a GPU that Ray chooses, or "cuda:N"
    threads: int
    kernels: str = "auto"
    exact: bool = False
    gpu_share: float = 0.0


@dataclass(frozen=True)
class Host:
    """Where a stage landed."""

    pid: int
    device: str
    kernels: str
    is_exact: bool


class LoadProgress(Protocol):
    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None: ...

    def loading(self, stage: int, loaded_bytes: int) -> None: ...


class Pipeline(Protocol):
    """A ring of stages. One thread drives it; any thread may call `wake`."""

    hosts: Sequence[Host]
    num_parallel: int  # how many Steps it can compute at the same time

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None: ...

    def rehearse(self, context: int) -> list[int]:
        """Run a worst-case Step on each GPU stage. Returns the bytes then free on each device."""

    def resize(self, capacity: Capacity) -> None:
        """Give every stage a new, empty KV shard."""

    def begin_epoch(self, epoch: int) -> None:
        """Open fresh links. No Step that was sent before comes back."""

    def send(self, step: Step) -> None: ...

    def receive(self, timeout_s: float | None) -> Step | None:
        """The next Step to return, or None after the timeout or a `wake`.

        Raises StagelineError if a stage has died.
        """

    def wake(self) -> None: ...

    def close(self) -> None:
        """Release everything. Safe to call twice."""


class Site(Protocol):
    """The machines at hand: this process, or a Ray."""

    runtime: str
    is_shared: bool  # a cluster that other jobs may use too

    def survey(self, only: Sequence[str] = (), is_thorough: bool = False) -> list[Node]:
        """What each node has free now, for the nodes at these addresses or else all.

        Speeds and links are measured where there is a choice to make, or if `is_thorough`.
        """

    def measure(self, nodes: Sequence[Node], device: str, checkpoint: Checkpoint) -> list[Node]:
        """The nodes with the speed of that kind of device filled in."""

    def wait_for(self, count: int, device: str, timeout_s: float) -> None:
        """Show an autoscaler the demand for so many GPUs or nodes, and wait until it is met."""

    def open(self, seats: Sequence[Seat]) -> Pipeline | None:
        """Start the stages and check their links. None if another job took a device first."""

    def close(self) -> None: ...
