"""Frees the devices of a Coordinator that lived in an actor, once that actor is gone.

Ray keeps an actor's placement groups until its whole job ends.
"""

import time
from collections.abc import Sequence
from typing import Any

import ray


class _Keeper:
    def watch(self, owner_id: str, groups: Sequence[Any]) -> None:
        while ray._private.state.actors(owner_id).get("State") not in ("DEAD", "RESTARTING", None):
            time.sleep(0.5)
        for group in groups:
            ray.util.remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)


def start_keeper(groups: Sequence[Any]) -> Any:
    """The keeper's handle, or None where this process is not an actor."""
    context = ray.get_runtime_context()
    if context.worker.mode != ray.WORKER_MODE or (owner_id := context.get_actor_id()) is None:
        return None
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        context.get_node_id(), True
    )
    options = {"num_cpus": 0, "lifetime": "detached", "scheduling_strategy": here}
    keeper: Any = ray.remote(_Keeper).options(**options).remote()
    keeper.watch.remote(owner_id, list(groups))
    return keeper
