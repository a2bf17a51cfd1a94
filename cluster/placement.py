"""One placement group for each stage, on the coordinator's node."""

import logging
import math
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from cluster.pipeline import Seat
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_WAIT_S = 10


def make_bundle(num_stages: int, seat: Seat, reserves_cores: bool) -> dict[str, float]:
    """What one stage reserves. Fractions allow more stages than cores or GPUs."""
    node_id = ray.get_runtime_context().get_node_id()
    here = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    free = ray.available_resources()

    def free_here(resource: str) -> float:
        return min(free.get(resource, 0), here["Resources"].get(resource, 0))

    bundle = {f"node:{here['NodeManagerAddress']}": 0.0001}
    if seat.device == "cuda":
        if free_here("GPU") < 1:
            raise StagelineError(
                "Ray has no free GPU here. End the job that holds it, or use device='cpu'."
            )
        stages_per_gpu = math.ceil(num_stages / int(free_here("GPU")))
        bundle["GPU"] = _round_down(1 / stages_per_gpu)
    if reserves_cores:
        if cores := _round_down(min(seat.threads, free_here("CPU") / num_stages)):
            bundle["CPU"] = cores if cores < 1 else math.floor(cores)
        else:
            logger.warning("Ray has no free cores, so the stages share theirs with other work.")
    return bundle


def _round_down(amount: float) -> float:
    return math.floor(amount * 1000) / 1000


class Reservation:
    """A group cannot be resized, so each stage has its own. They are released together."""

    def __init__(self) -> None:
        self.groups: list[Any] = []

    def reserve(self, num_stages: int, bundle: dict[str, float]) -> None:
        for _ in range(num_stages):
            self.groups.append(placement_group([bundle]))
        for index, group in enumerate(self.groups):
            if not group.wait(_WAIT_S):
                raise StagelineError(
                    f"Ray could not reserve {bundle} for stage {index} within {_WAIT_S} s. "
                    "End other work on this machine, or use fewer threads."
                )

    def release(self) -> None:
        while self.groups:
            remove_placement_group(self.groups.pop())
