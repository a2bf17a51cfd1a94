"""The Steps of one epoch that are in flight. Their order is checked, never assumed."""

from collections import deque
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from cluster.pipeline import BrokenError
from coordinator.deployment.role import Role
from stages.step import Fault, Step

# A lost Step shows only when another arrives in its place, so silence is followed by a probe.
# A slow stage merely answers the probes late.
_PROBE_AFTER_S = 0.75

TRIAL = "trial"  # the purpose of the first Step after a repair
STORE = "store"  # and of one that has nothing but operations of the KV store


class _Sent(NamedTuple):
    sequence: int
    purpose: object  # what the core keeps of the Step, or None if its return means nothing
    at_s: float


class StepFailedError(BrokenError):
    """A stage raised an error while it computed the oldest Step."""

    def __init__(self, message: str, stage: int, purpose: object) -> None:
        super().__init__(message)
        self.stage, self.purpose = stage, purpose


class InFlight:
    def __init__(self, epoch: int, role: Role, clock: Callable[[], float]) -> None:
        self._epoch, self._role, self._clock = epoch, role, clock
        self._sent: deque[_Sent] = deque()
        self._sequence = 0
        self._heard_s = clock()
        self._is_watched = False

    @property
    def is_new(self) -> bool:
        return self._sequence == 0

    @property
    def purposes(self) -> list[object]:
        return [sent.purpose for sent in self._sent]

    def add(self, purpose: object, **fields: Any) -> Step:
        """Number a Step that is about to be sent."""
        now_s, sequence = self._clock(), self._sequence
        if not self._sent:
            self._heard_s = now_s
        self._sent.append(_Sent(sequence, purpose, now_s))
        self._sequence += 1
        return Step(self._epoch, sequence, **fields)

    def recall(self, purposes: Container[object]) -> Step | None:
        """The message that tells the stages to skip these, if any is still out."""
        sequences = [sent.sequence for sent in self._sent if sent.purpose in purposes]
        return Step(self._epoch, -1, recalls=sequences) if sequences else None

    def take(self, step: Step) -> tuple[object, float]:
        """Its purpose, and when it was sent. Raises BrokenError if the epoch is over."""
        if step.epoch < self._epoch:  # whatever it computed has been sent again
            return None, 0.0
        expected = (self._epoch, self._sent[0].sequence if self._sent else None)
        if step.fault and step.fault.is_gap:
            raise BrokenError(self._word(step.fault), is_crash=False)
        if (received := (step.epoch, step.sequence)) != expected:
            message = f"The coordinator expected Step {expected} and received {received}"
            raise BrokenError(message, is_crash=False)
        if step.fault:
            raise StepFailedError(self._word(step.fault), step.fault.stage, self._sent[0].purpose)
        self._heard_s = self._clock()
        return self._sent.popleft()[1:]

    def patience_s(self, can_break: bool) -> float | None:
        """Until a probe is due. None for an idle pipeline that cannot break."""
        self._is_watched = bool(self._sent) or can_break
        wait_s = self._heard_s + _PROBE_AFTER_S - self._clock()
        return max(0.001, wait_s) if self._is_watched else None

    def probe(self) -> Step | None:
        if not self._is_watched or self._clock() - self._heard_s < _PROBE_AFTER_S:
            return None
        self._heard_s = self._clock()
        return self.add(None)

    def _word(self, fault: Fault) -> str:
        return f"{self._role.stage_title} {fault.stage} {fault.message}"
