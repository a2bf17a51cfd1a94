"""What the coordinator runs in: a program of its own, a task, an actor or a Ray Serve replica."""

import sys
import uuid

import ray

from cluster.ray_runtime import private_api


def own_actor_id() -> str | None:
    is_worker = ray.is_initialized() and private_api.is_in_task_or_actor()
    return ray.get_runtime_context().get_actor_id() if is_worker else None


def is_owner_gone() -> bool:
    """Ray calls an actor dead, and lets its process live on until its own calls have ended."""
    return (owner_id := own_actor_id()) is not None and private_api.has_actor_died(owner_id)


def may_hold_cores() -> bool:
    """In a task or an actor, holding them could starve the job's other tasks for ever.

    Replicas that ask for no CPU have no such tasks, and leave the counting to their stages.
    """
    return not private_api.is_in_task_or_actor() or is_bare_replica()


def is_bare_replica() -> bool:
    """Whether this is a Ray Serve replica that holds no CPU itself."""
    if _replica_id() is None:
        return False
    return not ray.get_runtime_context().get_assigned_resources().get("CPU")


def actor_name(model: str, part: str) -> str:
    """For Ray's dashboard. It ends at random, since Ray allows no two alike."""
    replica = _replica_id()
    words = (model, replica and f"replica {replica}", part, uuid.uuid4().hex[:8])
    return " | ".join(filter(None, words))


def _replica_id() -> str | None:
    """A replica has imported Ray Serve, which others need not even have installed."""
    if (serve := sys.modules.get("ray.serve")) is None or own_actor_id() is None:
        return None
    try:
        return serve.get_replica_context().replica_id.unique_id
    except serve.exceptions.RayServeException:
        return None
