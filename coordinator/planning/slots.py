"""The places where a stage could run, from the nodes and the settings."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from cluster.pipeline import Node, Placement
from coordinator.settings import Settings
from stages.errors import StagelineError
from stages.speed import Speed

_T = TypeVar("_T")
_ACTOR_BYTES = 100 << 20  # a Ray actor with no weights


@dataclass(frozen=True)
class Slot:
    placement: Placement
    pool: tuple[str, int | None]  # the memory that it uses: a node's id, and a GPU's index
    pool_bytes: float
    num_sharers: int = 1
    process_bytes: int = 0
    is_declared: bool = False  # its memory is a budget from the settings, all of which may be used
    speed: Speed = Speed()  # noqa: RUF009 (a tuple)

    @property
    def kind(self) -> str:
        return self.placement.device.partition(":")[0]

    @property
    def device_name(self) -> str:
        """Devices that agree in this give the same bits."""
        return (
            self.placement.node.gpu_name if self.kind == "cuda" else self.placement.node.processor
        )


Place = tuple[Node, int | None]  # and a GPU's index among the node's free ones


def default_kind(nodes: Sequence[Node], settings: Settings) -> str:
    kind = settings.devices[0].partition(":")[0]
    has_gpus = settings.kernels != "cpu" and any(node.total_gpus for node in nodes)
    return kind if kind != "auto" else "cuda" if has_gpus else "cpu"


def find_places(nodes: Sequence[Node], settings: Settings, shares_gpus: bool) -> list[Place]:
    """One for each stage if they are set by hand. Otherwise at least as many, to choose among."""
    count, kind = settings.num_stages, default_kind(nodes, settings)
    if settings.is_by_hand:
        return _by_hand(nodes, settings, shares_gpus)
    places = gpu_places(nodes) if kind == "cuda" else cpu_places(nodes)
    idle = [(node, gpu) for node, gpu in places if not node.is_busy]
    if kind == "cpu" and len(idle) >= (count or 1):
        places = idle
    if not places or (kind == "cuda" and (count or 0) > len(places) and not shares_gpus):
        raise _too_few(nodes, count or 1, kind)
    copies = Counter(range(len(places)))
    while copies.total() < (count or 0):  # the device with most to spare takes another stage
        size = [node.cores if gpu is None else 1 for node, gpu in places]
        copies[max(copies, key=lambda i: size[i] / (copies[i] + 1))] += 1
    return [places[i] for i in sorted(copies.elements())]


def cpu_places(nodes: Sequence[Node]) -> list[Place]:
    return [(node, None) for node in nodes if node.cores]


def make_slots(places: Sequence[Place], settings: Settings, runtime: str) -> list[Slot]:
    sharers = Counter((node.id, gpu) for node, gpu in places)
    slots = []
    for index, (node, gpu) in enumerate(places):
        pool = (node.id, gpu)
        at_once = sharers[pool] if runtime == "ray" else 1
        speed = node.speeds.get("cpu" if gpu is None else "cuda", Speed())
        if gpu is None:
            threads = settings.threads or max(1, node.cores // at_once)
            placement = Placement(node, "cpu", threads, settings.kernels, settings.exact)
            slowdown = max(at_once, node.cores / threads)
            free_bytes, process_bytes = node.free_bytes, _ACTOR_BYTES * (runtime == "ray")
        else:
            is_named = runtime == "inline" or ":" in _for_stage(settings.devices, index)
            device = f"cuda:{gpu}" if is_named else "cuda"
            share = 0 if is_named else math.floor(1000 / at_once) / 1000
            placement = Placement(
                node, device, settings.threads or 1, settings.kernels, settings.exact, share
            )
            free_bytes = node.gpus[gpu] if is_named else min(node.gpus)  # Ray picks any of them
            slowdown, process_bytes = at_once, 0
        speed = Speed(*(seconds * slowdown for seconds in speed))
        slot = Slot(placement, pool, free_bytes, sharers[pool], process_bytes, speed=speed)
        if settings.memory:
            budget = min(_for_stage(settings.memory, index), free_bytes / sharers[pool])
            slot = Slot(placement, (f"stage {index}", gpu), budget, is_declared=True, speed=speed)
        slots.append(slot)
    return slots


def _for_stage(values: Sequence[_T], index: int) -> _T:
    """A single value stands for every stage."""
    return values[min(index, len(values) - 1)]


def gpu_places(nodes: Sequence[Node]) -> list[Place]:
    return [(node, gpu) for node in nodes for gpu in range(len(node.gpus))]


def _by_hand(nodes: Sequence[Node], settings: Settings, shares_gpus: bool) -> list[Place]:
    """Each stage takes the least used device of its kind, near its neighbour where it can."""
    places: list[Place] = []
    for index in range(settings.num_stages or 1):
        named = _for_stage(settings.nodes, index) if settings.nodes else None
        allowed = [node for node in nodes if named in (None, node.address)]
        device = _for_stage(settings.devices, index)
        kind, _, number = device.partition(":")
        kind = default_kind(allowed, settings.replace(device="auto")) if kind == "auto" else kind
        options = gpu_places(allowed) if kind == "cuda" else cpu_places(allowed)
        options = [place for place in options if not number or place[1] == int(number)]
        if kind == "cuda" and not (shares_gpus or number):
            options = [place for place in options if place not in places]
        if not options:
            raise _too_few(
                allowed, 1 + sum((gpu is None) == (kind == "cpu") for _, gpu in places), kind
            )
        last = places[-1][0] if places else None
        places.append(min(options, key=lambda place: (places.count(place), place[0] != last)))
    return places


def _too_few(nodes: Sequence[Node], count: int, kind: str) -> StagelineError:
    if kind == "cpu":
        free = ", ".join(f"{node.address} has {node.cores}" for node in nodes)
        message = f"A node with CPUs is needed, and of the free ones {free}. Add a node, or set"
    else:
        free = ", ".join(f"{n.address} has {len(n.gpus)} of {n.total_gpus} free" for n in nodes)
        message = (
            f"{count} {'GPUs are' if count > 1 else 'GPU is'} needed, and {free}. Use fewer "
            "stages, share_gpus or device='cpu', or set"
        )
    return StagelineError(f"{message} wait_s to wait for an autoscaler.")
