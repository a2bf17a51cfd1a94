"""The Ray actor: a thin shell around a Worker."""

from typing import Any

import ray

from stages.errors import StagelineError, first_line


def _actor_class() -> type:
    # Ray ships a local class by value. So the actor starts even where our packages are
    # shadowed or missing, and can say so.
    class StageActor:
        def origins(self) -> dict[str, str | None]:
            from importlib.util import find_spec

            specs = {
                name: find_spec(name) for name in ("stageline", "cluster", "coordinator", "stages")
            }
            return {name: spec.origin if spec else None for name, spec in specs.items()}

        def start(self) -> None:
            from cluster.worker import Worker

            self._worker = Worker()

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self._worker, method)(*args)

    return StageActor


def start_actor(group: Any, num_gpus: float) -> Any:
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    options = {
        "num_cpus": 0,  # the placement group holds the cores
        "num_gpus": num_gpus,
        "max_concurrency": 4,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0),
    }
    return ray.remote(_actor_class()).options(**options).remote()


def explain(stage: str, error: BaseException) -> StagelineError:
    """One line for a failed call to an actor."""
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else None
    if isinstance(cause, StagelineError):
        return StagelineError(str(cause))
    if cause is not None:
        return StagelineError(f"{stage} failed with {type(cause).__name__}: {first_line(cause)}.")
    return StagelineError(
        f"{stage} died. Check whether it was killed or ran out of memory, then start again."
    )
