"""Tells a slow stage from a frozen one or a dead link, while nothing comes back."""

import time
from collections.abc import Sequence
from concurrent.futures import Future

from cluster.activity import Pulse
from cluster.pipeline import BrokenError, Health, Timeouts
from cluster.ray_runtime.actor import Remote
from cluster.ray_runtime.nodes import node_health

CHECK_S = 0.5
_QUIET_S = 1.25  # probes come back sooner than this, so a healthy ring costs Ray nothing
_LOADING_PATIENCE = 15  # stage timeouts: loading a large library holds up a whole process
_DEVICE_CALL_S = 900  # the least that a call gets to use the device, since it may compile kernels


class Watchdog:
    """It counts checks and not seconds, so a pause of the coordinator itself raises no alarm."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._link_s = 2 * timeouts.stage_s
        self.reset()

    def reset(self) -> None:
        self._calls: dict[Remote, tuple[Future, float]] = {}  # with the `waited_s` of each
        self._pulses: dict[Remote, Pulse] = {}
        self.waited_s = 0.0
        self._due_s = time.monotonic() + _QUIET_S

    def is_due(self) -> bool:
        """Count a check, if it is time for one."""
        if time.monotonic() < self._due_s:
            return False
        self._due_s, self.waited_s = time.monotonic() + CHECK_S, self.waited_s + CHECK_S
        return True

    def silent_s(self, stage: Remote) -> float:
        """Keep one call to the stage open. A stage that computes answers all the same."""
        call, asked_s = self._calls.get(stage, (None, 0.0))
        if call is not None and not call.done():
            return self.waited_s - asked_s
        if call is not None and call.exception() is None:
            self._pulses[stage] = call.result()
        self._calls[stage] = (stage.call("pulse"), self.waited_s)
        return 0.0

    def check_step(self, stage: Remote) -> None:
        if self._pulses.get(stage, Pulse()).step_s > self._timeouts.step_s:
            stage.loss = f"{stage.name} has spent over {self._timeouts.step_s:g} s on one Step"
            raise BrokenError(stage.loss)

    def check_loading(self, stage: Remote, has_started: bool) -> None:
        """Call it whenever a check is due, while a long control call runs."""
        silent_s = self.silent_s(stage) if has_started else self.waited_s
        if has_started and silent_s > _LOADING_PATIENCE * self._timeouts.stage_s:
            raise BrokenError(f"{stage.name} has not answered for {silent_s:g} s")
        self.check_step(stage)  # fresh links wait for the Step under way
        limit_s = max(_DEVICE_CALL_S, self._timeouts.step_s)
        if (self._pulses.get(stage, Pulse()).call_s if has_started else self.waited_s) > limit_s:
            stage.loss = f"{stage.name} has made no progress in loading for {limit_s:g} s"
            raise BrokenError(stage.loss)
        if silent_s > self._timeouts.stage_s and node_health(stage.node) != Health.WELL:
            raise BrokenError(f"{stage.name} cannot be reached", is_crash=False)

    def check_ring(self, stages: Sequence[Remote]) -> None:
        """Call it often while no Step returns."""
        if not self.is_due():
            return
        for stage in stages:
            if (silent_s := self.silent_s(stage)) >= self._timeouts.stage_s:
                raise BrokenError(f"{stage.name} has not answered for {silent_s:g} s")
            self.check_step(stage)
        pulses = [self._pulses.get(stage, Pulse()) for stage in stages]
        # A probe takes no time, unless the device hangs.
        idle_s = [0.0 if pulse.step_s > CHECK_S else pulse.idle_s for pulse in pulses]
        if min(*idle_s, self.waited_s) > self._link_s:
            last = stages[idle_s.index(min(idle_s))]
            message = f"{last.name} was the last to work, and the network has moved nothing"
            message += f" for {self._link_s:g} s"
            self._link_s = min(2 * self._link_s, 16 * self._timeouts.stage_s)  # it may be slow
            raise BrokenError(message, is_crash=False)
