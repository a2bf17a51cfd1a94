"""Frees the devices of a Coordinator that lived in an actor, once that actor is gone.

Ray keeps an actor's placement groups until its whole job ends.
"""

import threading
import time
from collections.abc import Sequence
from typing import Any

import ray

from cluster.ray_runtime import private_api
from cluster.ray_runtime.owner import own_actor_id


class _Reaper:
    def __init__(self, owner_id: str, groups: Sequence[Any]) -> None:
        """It needs no call, which would be lost if its owner died while it was starting."""
        threading.Thread(target=self._watch, args=(owner_id, groups), daemon=True).start()

    def _watch(self, owner_id: str, groups: Sequence[Any]) -> None:
        while not private_api.has_actor_died(owner_id):
            time.sleep(0.5)
        for group in groups:
            ray.util.remove_placement_group(group)
        ray.kill(ray.get_runtime_context().current_actor)


def start_reaper(groups: Sequence[Any]) -> Any:
    """The reaper's handle, or None where this process is not an actor.

    If it is lost with its owner's node, Ray starts it again on another.
    """
    if (owner_id := own_actor_id()) is None:
        return None
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), True
    )
    options = {"num_cpus": 0, "lifetime": "detached", "scheduling_strategy": here}
    reaper_class: Any = ray.remote(_Reaper)
    return reaper_class.options(max_restarts=-1, **options).remote(owner_id, list(groups))
