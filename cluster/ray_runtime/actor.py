"""The Ray actor, a thin shell around a Worker, and the coordinator's way of calling it."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any

import ray

from cluster.pipeline import BrokenError, Node
from stages.errors import StagelineError, first_line

START_S = 120


def actor_class() -> type:
    # Ray ships a local class by value. So the actor starts even where our packages are
    # shadowed, missing or of another version, and can say so.
    class StageActor:
        def identify(self) -> tuple[dict[str, str | None], dict[str, str | None]]:
            """Where each of our packages would be imported from, and the versions.

            Two checkouts can share a version number, so one of these is a hash of the code.
            """
            import hashlib
            import importlib.metadata
            import importlib.util
            import platform
            from pathlib import Path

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
            from cluster.worker import Worker

            self._worker = Worker()

        def call(self, method: str, *args: Any) -> Any:
            return getattr(self._worker, method)(*args)

    return StageActor


@dataclass(eq=False)
class Remote:
    """A Worker in an actor."""

    name: str  # for messages
    node: Node
    actor: Any
    loss: str | None = None  # why it is no longer trusted

    @classmethod
    def launch(cls, name: str, node: Node, strategy: Any, num_gpus: float = 0) -> "Remote":
        options = {"num_cpus": 0, "num_gpus": num_gpus, "scheduling_strategy": strategy}
        actor: Any = ray.remote(actor_class()).options(max_concurrency=16, **options).remote()
        return cls(name, node, actor)

    def call(self, method: str, *args: Any) -> Future:
        return self.actor.call.remote(method, *args).future()

    def kill(self) -> None:
        # Any Ray call would start a new Ray if the caller has already ended theirs.
        if ray.is_initialized():
            with contextlib.suppress(Exception):  # a handle from a session that has ended
                ray.kill(self.actor)


@dataclass(eq=False)
class Local:
    """An object in the coordinator's own process, called in the same way."""

    name: str
    node: Node
    target: Any

    def call(self, method: str, *args: Any) -> Future:
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(getattr(self.target, method), *args)
        finally:
            pool.shutdown(wait=False)


Callee = Remote | Local


def gather(
    callees: Sequence[Callee],
    calls: Sequence[Future],
    timeout_s: float | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Wait for one call to each callee. The first failure ends the wait."""
    began_s = time.monotonic()
    while True:
        done, pending = wait(calls, 0.1, FIRST_EXCEPTION)
        for callee, call in zip(callees, calls):
            if call in done and (error := call.exception()):
                raise explain(callee.name, error) from None
            if call in pending and timeout_s is not None and time.monotonic() - began_s > timeout_s:
                raise StagelineError(
                    f"{callee.name} did not answer within {timeout_s} s. "
                    "Check `ray status`, that node's free memory, and that Ray's ports are open."
                )
        if not pending:
            return [call.result() for call in calls]
        meanwhile()


def explain(name: str, error: BaseException) -> StagelineError:
    """One line for a failed call."""
    cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
    if isinstance(cause, StagelineError):
        return StagelineError(f"{name}: {cause}")
    if isinstance(cause, ray.exceptions.RayError):
        if isinstance(cause, ray.exceptions.OutOfMemoryError) or "low on memory" in str(cause):
            return BrokenError(f"{name} died: Ray ended it because its node ran out of memory.")
        return BrokenError(f"{name} died: it crashed, was killed or lost its node.")
    return StagelineError(f"{name} failed with {type(cause).__name__}: {first_line(cause)}.")
