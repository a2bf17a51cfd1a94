"""The interface between the coordinator and the machines that its stages run on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple, Protocol

from stages.binding import Binding
from stages.cards import Card
from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import StagelineError
from stages.kernels.interface import Kernels
from stages.numa import NumaNode
from stages.speed import Speed
from stages.stage import Stage, StageConfig
from stages.step import Capacity, Step
from stages.store.node_store import StoreSettings, Usage

CLOSED = "This Coordinator is closed; make a new one."

StageFactory = Callable[[StageConfig, Kernels, Callable[[int], None]], Stage]


class BrokenError(StagelineError):
    """The pipeline cannot pass Steps on, and a repair may help."""

    def __init__(self, message: str, is_crash: bool = True) -> None:
        super().__init__(message)
        self.is_crash = is_crash  # a stage died or hung, which a request can cause


class CutError(BrokenError):
    """Two members of a ring are alive, and cannot reach each other."""

    def __init__(self, message: str, nodes: Sequence["Node"] = ()) -> None:
        super().__init__(message, is_crash=False)
        self.nodes = nodes  # the receiver's, then the sender's


class NoClusterError(StagelineError):
    """The cluster is not up, or this machine is not in it. That may only be a matter of time."""


class Health(Enum):
    WELL = 1
    STAGE_LOST = 2  # its node can take another
    NODE_SILENT = 3  # it may come back, with the stage
    NODE_GONE = 4


class Timeouts(NamedTuple):
    stage_s: float  # for an answer to a control call
    step_s: float  # for one stage's share of one Step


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
    gpus: tuple[Card, ...] = ()  # those that no other job holds
    total_gpus: int = 0
    is_busy: bool = False  # other work has its cores
    instructions: str | None = "portable"  # that the cpu kernels use, or None if it lacks those
    numa_nodes: tuple[NumaNode, ...] = ()  # empty unless it has several
    versions: str = ""
    route: str = ""  # how it gets the weights, where that was asked
    speeds: Mapping[str, Speed] = field(default_factory=dict)  # by "cpu" or a card's name
    link: LinkSpeed | None = None
    problem: str | None = None  # why it cannot be used, in one line
    may_be_left_out: bool = False  # that problem is the node's alone, and need not stop a start
    hostname: str = ""
    is_draining: bool = False  # Ray has been told that it will be taken away

    def left_out(self, problem: str) -> "Node":
        return replace(self, problem=problem, may_be_left_out=True)


@dataclass(frozen=True)
class Placement:
    """Where one stage is to run, and on what."""

    node: Node
    device: str  # "cpu" or "cuda:N"
    threads: int
    kernels: str = "auto"
    exact: bool = False
    gpu_share: float = 0.0  # of its card, which Ray then keeps from other jobs
    has_host_experts: bool = False  # the routed experts are in main memory, and the threads' work
    binding: Binding | None = None  # of a CPU stage, on a machine with several NUMA nodes

    @property
    def uses_cores(self) -> bool:
        return self.device == "cpu" or self.has_host_experts

    @property
    def card(self) -> Card | None:
        return next((card for card in self.node.gpus if card.device == self.device), None)

    @property
    def speed_key(self) -> str:
        """Its entry in the node's speeds."""
        return self.card.name if self.card else "cpu"


@dataclass(frozen=True)
class Host:
    """Where a stage landed."""

    pid: int
    device: str
    kernels: str
    is_exact: bool
    log: str = ""  # the file that its stderr goes to
    binding: Binding | None = None


class LoadProgress(Protocol):
    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None: ...

    def loading(self, stage: int, loaded_bytes: int) -> None: ...


class Standby(Protocol):
    """Stages that are loaded, and in no ring yet."""

    def commit(self) -> None:
        """Give them to the pipeline, on its own thread. `place` must follow."""

    def close(self) -> None:
        """End them, unless they were committed. Safe to call twice, and on any thread."""


class Pipeline(Protocol):
    """A ring of stages. One thread drives it; any thread may call `wake` and `prepare`."""

    can_break: bool  # with no Step in it, and so needs probes while idle

    @property
    def hosts(self) -> Sequence[Host]: ...

    @property
    def num_parallel(self) -> int:
        """How many Steps it can compute at the same time."""

    def place(self, placements: Sequence[Placement], origins: Sequence[int | None]) -> bool:
        """End the epoch, and have a stage in each placement, on fresh links.

        An origin is the present index of that placement, or None for a new one. Stages that are
        well stay as they are, and so do those of a committed standby. Returns False if another
        job holds a device. Even after an error, the indices are the new ones.
        """

    def prepare(
        self,
        placements: Sequence[Placement],
        configs: Sequence[StageConfig],
        make_stage: StageFactory,
        on_wait: Callable[[], None],
    ) -> Standby:
        """Do what can be done for a later `place` and `load`, and disturb no Step.

        A stage is started and loaded in each placement that has none. The nodes of the others get
        the bytes of the layers that they will gain. An error, such as one from `on_wait`, leaves
        nothing behind.
        """

    def load(
        self, configs: Sequence[StageConfig], make_stage: StageFactory, progress: LoadProgress
    ) -> None:
        """A stage reads only the layers that it lacks."""

    def top_up(self) -> None:
        """Reserve cores that its stages use, and that were not free before. For any thread."""

    def rehearse(self, context: int) -> list[int]:
        """Run a worst-case Step on each GPU stage. Returns the bytes then free on each device."""

    def resize(self, capacity: Capacity) -> None:
        """Give every stage a new, empty KV shard."""

    def open_staging(self, max_blocks: int) -> Sequence[object]:
        """Give each stage an empty staging area. Returns the address of each, for a `Route`."""

    def open_stores(self, settings: StoreSettings, model: str) -> None:
        """Link the loaded stages to the KV stores. `model` names all that decides a page's bytes.

        Until `retire_stores`, the pages of stages that have ended or changed can still be had.
        """

    def retire_stores(self) -> None:
        """It does not wait."""

    def store_usage(self) -> Usage:
        """For any thread."""

    def begin_epoch(self, epoch: int) -> None:
        """Start passing Steps on, once after each `place`."""

    def send(self, step: Step) -> None:
        """A recall does not come back."""

    def receive(self, timeout_s: float | None) -> Step | None:
        """The next Step to return, or None after the timeout or a `wake`.

        Raises BrokenError if a stage or a link is lost.
        """

    def wake(self) -> None: ...

    def guard(self, is_closing: Callable[[], bool], on_hang: Callable[[str], None]) -> None:
        """If a device holds the driving thread in `receive` for good, call `on_hang` on another.

        That has the reason, and may act for the driving thread, which is kept waiting meanwhile.
        """

    def examine(self, on_wait: Callable[[], None]) -> list[Health]:
        """How each stage is. From now on every long wait calls `on_wait`, which may raise."""

    def condemn(self, stage: int) -> None:
        """Have the next `place` replace a stage that still answers."""

    def has_lost_owner(self) -> bool:
        """Whether this process is an actor that has been told to end. Its stages end with it."""

    def crash_log(self) -> str:
        """The last error that a lost stage wrote, if any."""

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

    def measure(
        self, nodes: Sequence[Node], device: str, checkpoint: Checkpoint, kernels: str
    ) -> list[Node]:
        """The nodes with the speed of that kind of device filled in."""

    def wait_for(self, count: int, device: str, timeout_s: float) -> None:
        """Show an autoscaler the demand for so many GPUs or nodes, and wait until it is met."""

    def spares(self, is_wanted: Callable[[Node], bool]) -> list[Node]:
        """A survey of the wanted nodes that leaves out whichever fail. Any thread may call it."""

    def roster(self, is_doubted: Callable[[Node], bool] | None = None) -> list[Node]:
        """The live nodes, with no survey: counts alone, and what the last one found wrong.

        One that is doubted is left out unless it answers. Any thread may call it.
        """

    def open(
        self,
        placements: Sequence[Placement],
        timeouts: Timeouts,
        title: str,
        must_have_cores: bool = False,
    ) -> Pipeline | None:
        """Start the stages and check their links. None if another job took a device first.

        Cores that were free and no longer are count as that only with `must_have_cores`, and are
        otherwise shared. Messages call a stage by the title and its index.
        """

    def close(self) -> None: ...
