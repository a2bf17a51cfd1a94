"""The Steps of one epoch that are in flight. Their order is checked, never assumed."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from cluster.pipeline import BrokenError, Pipeline
from coordinator.deployment.role import Role
from stages.step import Fault, Step

# A lost Step shows only when another arrives in its place, so silence is followed by a probe.
# A slow stage merely answers the probes late.
_PROBE_AFTER_S = 0.75


class Sent(NamedTuple):
    sequence: int
    at_s: float
    on_return: Callable[[Step, float], None] | None  # with the time at which it was sent


class StepFailedError(BrokenError):
    """A stage raised an error while it computed the oldest Step."""

    def __init__(self, message: str, stage: int, sent: Sent) -> None:
        super().__init__(message)
        self.stage, self.sent = stage, sent


class Circuit:
    def __init__(
        self, pipeline: Pipeline, epoch: int, clock: Callable[[], float], side: Role
    ) -> None:
        self._pipeline, self._epoch, self._clock = pipeline, epoch, clock
        self._side = side
        self._sent: deque[Sent] = deque()
        self._sequence = 0
        self._heard_s = clock()

    def send(self, on_return: Callable[[Step, float], None] | None, **fields: Any) -> None:
        if not self._sent:
            self._heard_s = self._clock()
        self._sent.append(Sent(self._sequence, self._clock(), on_return))
        self._pipeline.send(Step(self._epoch, self._sequence, **fields))
        self._sequence += 1

    def receive(self) -> tuple[Step, Sent] | None:
        """Wait a while for the oldest Step. Raises BrokenError if the epoch is over."""
        is_watched = bool(self._sent) or self._pipeline.can_break
        wait_s = max(0.001, self._heard_s + _PROBE_AFTER_S - self._clock())
        step = self._pipeline.receive(wait_s if is_watched else None)
        if step is None:
            if is_watched and self._clock() - self._heard_s >= _PROBE_AFTER_S:
                self._heard_s = self._clock()
                self.send(None)
            return None
        if step.epoch < self._epoch:  # whatever it computed has been sent again
            return None
        expected = (self._epoch, self._sent[0].sequence if self._sent else None)
        if step.fault and step.fault.is_gap:
            raise BrokenError(self._word(step.fault), is_crash=False)
        if (received := (step.epoch, step.sequence)) != expected:
            message = f"The coordinator expected Step {expected} and received {received}"
            raise BrokenError(message, is_crash=False)
        if step.fault:
            raise StepFailedError(self._word(step.fault), step.fault.stage, self._sent[0])
        self._heard_s = self._clock()
        return step, self._sent.popleft()

    def _word(self, fault: Fault) -> str:
        return f"{self._side.stage_title} {fault.stage} {fault.message}"
