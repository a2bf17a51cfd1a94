"""The main loop: plan a Step, send it down the pipeline, record what comes back."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cluster.pipeline import Pipeline
from coordinator.job import Job
from coordinator.meter import Meter
from coordinator.request import Request
from coordinator.results import StepRecord
from coordinator.scheduler import Scheduler
from coordinator.step_times import Load
from stages.errors import StagelineError, first_line
from stages.step import Fault, Step

logger = logging.getLogger("stageline")

# A lost Step shows only when another arrives in its place, so silence is followed by a probe.
# A slow stage merely answers the probes late.
_PROBE_AFTER_S = 1.0
_MAX_GAPS = 5  # in a row, with no token in between


class _Sent(NamedTuple):
    sequence: int
    at_s: float
    is_probe: bool
    counts: tuple[int, int]


class Engine:
    """One thread drives the pipeline. `lock` guards the scheduler, and is free while it waits."""

    def __init__(self, pipeline: Pipeline, scheduler: Scheduler) -> None:
        self.lock = threading.Lock()
        self.scheduler = scheduler
        self.meter = Meter(len(pipeline.hosts))
        self.epoch = 0
        self.error: str | None = None  # once set, nothing more is served
        self.watchers: list[Callable[[StepRecord], None]] = []
        self._pipeline = pipeline
        self._jobs: dict[Request, Job] = {}
        self._cancelled: deque[Job] = deque()
        self._sent: deque[_Sent] = deque()
        self._sequence = 0
        self._num_gaps = 0
        self._heard_s = 0.0
        self._ended = threading.Event()
        self.thread = threading.Thread(target=self._run, name="stageline-engine", daemon=True)

    def start(self) -> None:
        self._pipeline.begin_epoch(self.epoch)
        self.thread.start()

    def submit(self, jobs: Iterable[Job]) -> None:
        with self.lock:
            if self.error is not None:
                raise StagelineError(self.error)
            self._pipeline.wake()  # first, so that an interrupt below cannot leave jobs unnoticed
            for job in jobs:
                request = job.request
                if request.max_length > request.num_prompt or request.is_scoring:
                    self._jobs[request] = job
                    self.scheduler.add(request)
                else:
                    job.feed([], "length", time.monotonic())

    def cancel(self, job: Job) -> None:
        """It takes no lock, so a finaliser may call it on any thread."""
        if job.future.cancel():  # true again if asyncio has cancelled it already
            self._cancelled.append(job)
            self._pipeline.wake()

    def drop_cancelled(self) -> None:
        """For a caller that holds the lock."""
        while self._cancelled:
            self._drop(self._cancelled.popleft().request)

    def stop(self, reason: str) -> None:
        """Fail every waiting caller with the reason, and end the thread."""
        self._halt(reason)
        self._pipeline.wake()
        self._ended.wait()

    def _run(self) -> None:
        try:
            while self.error is None:
                with self.lock:
                    self.drop_cancelled()
                    while work := self.scheduler.plan():
                        self._send(Step(self.epoch, self._sequence, work.spans, work.picks))
                step = self._pipeline.receive(_PROBE_AFTER_S if self._sent else None)
                if step is None:
                    self._probe_if_silent()
                elif fault := step.fault or self._check_order(step):
                    self._begin_new_epoch(fault, step)
                else:
                    with self.lock:
                        self._record(step)
        except StagelineError as error:
            self._halt(str(error))
        except BaseException as error:
            logger.exception("The engine failed")
            self._halt(f"The engine failed with {type(error).__name__}: {first_line(error)}.")
        finally:
            self._ended.set()

    def _send(self, step: Step) -> None:
        now_s = time.monotonic()
        if not self._sent:
            self._heard_s = now_s
        sizes = [len(span.token_ids) for span in step.spans]
        counts = (sum(sizes) - sizes.count(1), sizes.count(1))
        self._sent.append(_Sent(step.sequence, now_s, not step.spans, counts))
        self._sequence += 1
        self._pipeline.send(step)

    def _record(self, step: Step) -> None:
        sent = self._sent.popleft()
        self._heard_s = time.monotonic()
        if sent.is_probe:
            return
        self.meter.add(sent.at_s, step.timings)
        for watcher in self.watchers:
            times = (sent.at_s, tuple(step.timings))
            watcher(StepRecord("main", step.epoch, step.sequence, *sent.counts, *times))
        work, seconds = self.scheduler.flights[0], [b - a for a, b in step.timings]
        self.scheduler.pace.learn(Load.of(work.spans, len(work.picks)), seconds, 0)
        for request, samples in self.scheduler.record(step.samples):
            self._num_gaps = 0
            job = self._jobs[request]
            job.feed(samples, request.finish_reason, self._heard_s)
            if job.future.done():
                self._drop(request)

    def _drop(self, request: Request) -> Job | None:
        job = self._jobs.pop(request, None)
        if job is not None and request.finish_reason is None:
            self.scheduler.remove(request)
        return job

    def _probe_if_silent(self) -> None:
        if self._sent and time.monotonic() - self._heard_s >= _PROBE_AFTER_S:
            self._heard_s = time.monotonic()
            self._send(Step(self.epoch, self._sequence))

    def _check_order(self, step: Step) -> Fault | None:
        received = (step.epoch, step.sequence)
        expected = (self.epoch, self._sent[0].sequence if self._sent else None)
        if received == expected:
            return None
        return Fault(f"The coordinator expected Step {expected} and received {received}", True)

    def _begin_new_epoch(self, fault: Fault, step: Step) -> None:
        """No KV can be trusted now. Fail the requests of a failed Step, and replay the rest."""
        logger.warning("%s. Computing the running requests again.", fault.message)
        self._num_gaps += 1
        if self._num_gaps > _MAX_GAPS:
            raise StagelineError(f"{fault.message}, {self._num_gaps} times in a row. Start again.")
        with self.lock:
            if not fault.is_gap and self._check_order(step) is None:
                self._num_gaps = 0
                for request, *_ in self.scheduler.flights[0].shares:
                    if job := self._drop(request):
                        job.fail(StagelineError(f"{fault.message}. Try the request again."))
            self.scheduler.restart()
            self.epoch += 1
        self._sent.clear()
        self._sequence = 0
        self._pipeline.begin_epoch(self.epoch)

    def _halt(self, reason: str) -> None:
        with self.lock:
            self.error = self.error or reason
            for request in list(self._jobs):
                if job := self._drop(request):
                    job.fail(StagelineError(self.error))
