"""Decides what a failure means: another try, the end of one request, or the end of the pipeline."""

from collections.abc import Collection

from cluster.pipeline import BrokenError
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.repair import BeyondRepairError
from coordinator.engine.failure_policy import Suspects
from coordinator.engine.in_flight import StepFailedError
from coordinator.scheduler.request import Request
from stages.errors import StagelineError

_CALM_S = 60  # so long without a failure counts as progress, even with nothing to do


class Recovery:
    def __init__(self, deployment: Deployment) -> None:
        self.suspects = Suspects()
        self.num_failures = 0  # in a row, with no progress in between
        self.num_recoveries = 0
        self._deployment, self._clock = deployment, deployment.clock
        self._failed_s: float | None = None  # None while it is ready
        self._ready_s = self._clock()

    def note_failure(
        self, error: StagelineError, requests: Collection[Request]
    ) -> tuple[Request, StagelineError] | None:
        """`requests` were being computed. Returns one that must fail, with its error."""
        deployment, reason = self._deployment, str(error).rstrip(".")
        if self._failed_s is not None and isinstance(error, StepFailedError):
            deployment.pipeline.condemn(error.stage)  # it failed on a token of no request
        if self._failed_s is None:
            self.num_failures *= self._clock() - self._ready_s < _CALM_S
            self._failed_s = self._clock()
        is_crash = isinstance(error, BrokenError) and error.is_crash
        weight = 2 if isinstance(error, StepFailedError) else 1
        guilty = self.suspects.blame(requests, weight) if is_crash else None
        self.num_failures = 1 if guilty else self.num_failures + 1
        if self.num_failures > deployment.settings.max_recoveries:
            count = f"{deployment.role.title} has failed {self.num_failures} times in a row"
            raise BeyondRepairError(
                f"{reason}.{self._crash_log(error)} "
                + (f"{count}, and stops." if self.num_failures > 1 else "Recovery is off.")
                + " Check that node's logs and free memory, then start again."
            )
        deployment.events.add("failure", f"{reason}. Recovering.")
        if guilty is None:
            return None
        deployment.events.add(
            "request",
            f"A request of {len(guilty.token_ids):,} tokens fails by itself, and is ended.",
        )
        verdict = "This request keeps causing that, even alone. Change or shorten it."
        return guilty, StagelineError(f"{reason}.{self._crash_log(error)} {verdict}")

    def note_ready(self, num_requests: int) -> None:
        self._ready_s = self._clock()
        if self._failed_s is not None:
            self.num_recoveries += 1
            self._deployment.events.add(
                "recovered",
                f"{self._deployment.role.title} is back after "
                f"{self._ready_s - self._failed_s:.1f} s. Requests that go on: {num_requests}.",
            )
        self._failed_s = None

    def _crash_log(self, error: StagelineError) -> str:
        if not isinstance(error, BrokenError) or isinstance(error, StepFailedError):
            return ""
        pipeline = self._deployment.pipeline
        pipeline.examine(lambda: None)
        words = pipeline.crash_log() if error.is_crash else ""
        return f" Its last error: {words.rstrip('.')}." if words else ""
