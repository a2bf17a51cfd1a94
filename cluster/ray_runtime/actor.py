"""The Ray actor, a thin shell around a Worker or Keeper, and the coordinator's calls to it."""

import contextlib
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from cluster.calls import raised_by
from cluster.pipeline import BrokenError, Node
from stages.errors import StagelineError

START_S = 120


def actor_class() -> type:
    # Ray ships a local class by value. So the actor starts even where our packages are
    # shadowed, missing or of another version, and can say so.
    class StageActor:
        def identify(
            self, last: str | None = None
        ) -> tuple[dict[str, str | None], dict[str, str | None]]:
            """Where each of our packages would be imported from, and the versions.

            Two checkouts can share a version number, so one of these is a hash of the code.
            From now on, the folder `last` is searched only after all the others.
            """
            import hashlib
            import importlib.metadata
            import importlib.util
            import platform
            import sys
            from pathlib import Path

            sys.path.sort(key=lambda entry: entry == last)
            specs = {
                name: importlib.util.find_spec(name)
                for name in ("stageline", "cluster", "coordinator", "stages")
            }
            versions: dict[str, str | None] = {
                "stageline": None,
                "code": None,
                "Python": platform.python_version(),
            }
            if specs["stageline"] and specs["stageline"].origin:
                versions["stageline"] = getattr(
                    importlib.import_module("stageline"), "__version__", None
                )
                root, digest = Path(specs["stageline"].origin).parent.parent, hashlib.sha256()
                for path in sorted(p for name in specs for p in (root / name).rglob("[!.]*")):
                    if path.suffix in (".py", ".c", ".h"):
                        source = path.read_bytes().replace(b"\r\n", b"\n")
                        digest.update(f"{path.relative_to(root)} {len(source)} ".encode() + source)
                versions["code"] = digest.hexdigest()[:12]
            for name in ("ray", "torch"):
                found = importlib.metadata.distributions(name=name)
                versions[name] = next((package.version for package in found), None)
            return {name: spec.origin if spec else None for name, spec in specs.items()}, versions

        def start(self, environment: dict[str, str]) -> None:
            import os

            os.environ.update(environment)
            from cluster.ray_runtime.private_api import show_all_gpus
            from cluster.worker import Worker

            show_all_gpus()
            self._worker: object = Worker()

        def start_keeper(self, environment: dict[str, str], last: str | None) -> None:
            """It is used only beside a stage, which has been identified."""
            import os
            import sys

            os.environ.update(environment)
            sys.path.sort(key=lambda entry: entry == last)
            from cluster.keeper import Keeper

            self._worker = Keeper()

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self._worker, method)(*args)

    return StageActor


@dataclass(eq=False)
class Remote:
    """A Worker or a Keeper in an actor."""

    name: str  # for messages
    node: Node
    actor: Any
    loss: str | None = None  # why it is no longer trusted

    @classmethod
    def launch(
        cls, name: str, node: Node, strategy: Any, num_gpus: float = 0, label: str | None = None
    ) -> "Remote":
        """The label is its name in Ray."""
        options = {"num_cpus": 0, "num_gpus": num_gpus, "scheduling_strategy": strategy}
        options["name"] = label
        actor: Any = ray.remote(actor_class()).options(max_concurrency=16, **options).remote()
        return cls(name, node, actor)

    def call(self, method: str, *args: Any) -> Future:
        return self.actor.call.remote(method, *args).future()

    def explain(self, error: BaseException) -> StagelineError:
        cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
        if not isinstance(cause, ray.exceptions.RayError):
            return raised_by(self.name, cause)
        if isinstance(cause, ray.exceptions.OutOfMemoryError) or "low on memory" in str(cause):
            return BrokenError(
                f"{self.name} died: Ray ended it because its node ran out of memory."
            )
        return BrokenError(f"{self.name} died: it crashed, was killed or lost its node.")

    def kill(self) -> None:
        # Any Ray call would start a new Ray if the caller has already ended theirs.
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # a handle from a session that has ended
                ray.kill(self.actor)
