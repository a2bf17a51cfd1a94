"""Looks after the pipelines on a cluster, between their failures."""

import contextlib
import threading
from collections.abc import Sequence

from coordinator.deployment.drain import Runner, move
from stages.errors import StagelineError

_POLL_S = 2.0


class Upkeep:
    """The first runner is the main pipeline's. Moves are made one at a time."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        self.spares: tuple[str, ...] = ()  # addresses, for any thread
        self._runners, self._main = runners, runners[0].deployment
        self._moving, self._closing = threading.Lock(), threading.Event()

    def start(self) -> None:
        self.look()
        threading.Thread(target=self._run, name="stageline-upkeep", daemon=True).start()

    def close(self) -> None:
        self._closing.set()

    def drain(self, node: str) -> None:
        self._move(node, is_drained=True)

    def restore(self, node: str) -> None:
        self._move(node, is_drained=False)

    def _move(self, node: str, is_drained: bool) -> None:
        with self._moving:
            move(self._runners, node, is_drained)
        self.look()

    def look(self) -> None:
        free = [node for node in self._main.site.roster() if not (node.problem or node.is_busy)]
        for runner in self._runners:
            free = [node for node in free if not runner.deployment.uses(node)]
        self.spares = tuple(node.address for node in free if self._main.may_take(node))

    def _run(self) -> None:
        while not self._closing.wait(_POLL_S) and self._runners[0].error is None:
            with contextlib.suppress(StagelineError):  # it is closing
                self.look()
