"""Frees the devices of a Coordinator that lived in an actor, once that actor is gone.

Ray keeps an actor's placement groups until its whole job ends.
"""

import time
from collections.abc import Sequence
from typing import Any

import ray

from cluster.ray_runtime import private_api


class _Reaper:
    def watch(self, owner_id: str, groups: Sequence[Any]) -> None:
        while not private_api.has_actor_died(owner_id):
            time.sleep(0.5)
        for group in groups:
            ray.util.remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)


def start_reaper(groups: Sequence[Any]) -> Any:
    """The reaper's handle, or None where this process is not an actor."""
    context = ray.get_runtime_context()
    if not private_api.is_in_task_or_actor() or (owner_id := context.get_actor_id()) is None:
        return None
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        context.get_node_id(), True
    )
    options = {"num_cpus": 0, "lifetime": "detached", "scheduling_strategy": here}
    reaper: Any = ray.remote(_Reaper).options(**options).remote()
    reaper.watch.remote(owner_id, list(groups))
    return reaper
