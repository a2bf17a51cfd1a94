"""Tells a slow stage from a frozen one or a dead link, while Steps fail to come back."""

import math
from collections.abc import Sequence
from concurrent.futures import Future

from cluster.actor import Remote
from stages.errors import StagelineError

PATIENCE = 30  # checks, which come about a second apart. A false alarm would end the pipeline.


class Watchdog:
    """It counts checks and not seconds, so a pause of the coordinator itself raises no alarm."""

    def __init__(self, stages: Sequence[Remote]) -> None:
        self._stages = stages
        self.reset()

    def reset(self) -> None:
        self._calls: dict[Remote, tuple[Future, int]] = {}  # with the check that made each
        self._idle_s: dict[Remote, float] = {}
        self._num_checks = 0

    def check(self) -> None:
        """Call it for each second of silence. A stage that computes answers all the same."""
        self._num_checks += 1
        for stage in self._stages:
            call, asked = self._calls.get(stage, (None, 0))
            if call is None or call.done():
                if call is not None and call.exception() is None:
                    self._idle_s[stage] = call.result()
                self._calls[stage] = (stage.call("idle_s"), self._num_checks)
            elif self._num_checks - asked >= PATIENCE:
                raise StagelineError(
                    f"{stage.name} has not answered for {PATIENCE} s. Check that its node is up "
                    "and not out of memory, then start again."
                )
        idle_s = [self._idle_s.get(stage, -math.inf) for stage in self._stages]
        if self._num_checks > PATIENCE + 2 and min(idle_s) > PATIENCE:
            last = self._stages[idle_s.index(min(idle_s))]
            raise StagelineError(
                f"{last.name} was the last to work, and nothing has moved for {PATIENCE} s. "
                "Check the network between the nodes, then start again."
            )
