"""Control calls: how the coordinator asks workers to do something, and waits for them."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, Protocol

from cluster.pipeline import Node
from stages.errors import StagelineError, first_line


class Callee(Protocol):
    """An object on some node, whose methods are called by name."""

    name: str  # for messages
    node: Node

    def call(self, method: str, *args: Any) -> Future: ...

    def explain(self, error: BaseException) -> StagelineError:
        """One line for the error of a call."""


@dataclass(eq=False)
class Local:
    """A callee in the coordinator's own process."""

    name: str
    node: Node
    target: Any

    def call(self, method: str, *args: Any) -> Future:
        pool = ThreadPoolExecutor(1)
        try:
            return pool.submit(getattr(self.target, method), *args)
        finally:
            pool.shutdown(wait=False)

    def explain(self, error: BaseException) -> StagelineError:
        return raised_by(self.name, error)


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
                raise callee.explain(error) from None
            if call in pending and timeout_s is not None and time.monotonic() - began_s > timeout_s:
                raise StagelineError(
                    f"{callee.name} did not answer within {timeout_s} s. "
                    "Check `ray status`, that node's free memory, and that Ray's ports are open."
                )
        if not pending:
            return [call.result() for call in calls]
        meanwhile()


def raised_by(name: str, error: BaseException) -> StagelineError:
    """One line for an error that a method itself raised."""
    if isinstance(error, StagelineError):
        return StagelineError(f"{name}: {error}")
    return StagelineError(f"{name} failed with {type(error).__name__}: {first_line(error)}.")
