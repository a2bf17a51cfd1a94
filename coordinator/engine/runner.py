"""The main loop: plan a Step, send it down the pipeline, record what comes back."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from coordinator.deployment.deployment import Deployment
from coordinator.deployment.repair import BeyondRepairError, repair
from coordinator.engine.control_ops import Errands
from coordinator.engine.in_flight import Circuit, StepFailedError
from coordinator.engine.meter import Meter
from coordinator.engine.recovery import Recovery
from coordinator.frontend.masks import Masks
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.results import StepRecord
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.request import Request
from coordinator.scheduler.scheduler import Flight, Scheduler, Work
from stages.errors import StagelineError, first_line
from stages.step import KVOps, Pick, Span, Step

logger = logging.getLogger("stageline")


class Engine:
    """One thread drives the pipeline. `lock` guards the scheduler, and is free while it waits."""

    def __init__(self, deployment: Deployment, scheduler: Scheduler, pace: Budget) -> None:
        self.lock = threading.Lock()  # a bare one, which an interrupt cannot leave held
        self._settled = threading.Condition(self.lock)  # it is ready, has stalled or has halted
        self.deployment, self.scheduler, self.recovery = deployment, scheduler, Recovery(deployment)
        self.meter = Meter(len(deployment.stages))
        self.epoch = 0
        self.is_ready = True
        self.error: str | None = None  # once set, nothing more is served
        self.watchers: list[Callable[[StepRecord], None]] = []
        self.errands = Errands(self.wake)
        # A Handoff replaces these: where new jobs go, and the fields of the Step for some work.
        self.route: Callable[[Iterable[OutputProcessor]], None] = self.add
        self.dress: Callable[[Work], dict[str, Any]] = self._with_imports
        name = deployment.role.name
        self.thread = threading.Thread(target=self._run, name=f"stageline-{name}", daemon=True)
        self._pipeline, self._clock = deployment.pipeline, deployment.clock
        self._pace, self._name = pace, name
        self._jobs: dict[Request, OutputProcessor] = {}
        self._masks = Masks(self.wake)
        self._cancelled: deque[OutputProcessor] = deque()
        self._circuit: Circuit | None = None
        self._must_renew = self._is_stalled = False
        self._halted, self._ended = threading.Event(), threading.Event()

    @property
    def is_serving(self) -> bool:
        return self.is_ready and self.error is None

    def begin(self) -> None:
        """Start the epoch on stages that are loaded and linked."""
        self.deployment.open_kv_receivers()
        self._pipeline.begin_epoch(self.epoch)
        self._circuit = Circuit(self._pipeline, self.epoch, self._clock, self.deployment.role)

    def submit(self, jobs: Iterable[OutputProcessor]) -> None:
        with self.lock:
            if self.error is not None:
                raise StagelineError(self.error)
            self.route(jobs)

    def add(self, jobs: Iterable[OutputProcessor]) -> None:
        """For a caller that holds the lock, and has seen that there is no error."""
        self.wake()  # first, so that an interrupt below cannot leave jobs unnoticed
        for job in jobs:
            if job.request.needs_computing:
                self._jobs[job.request] = job
                self.scheduler.add(job.request)
            else:
                job.feed([], "length", self._clock())

    def cancel(self, job: OutputProcessor) -> None:
        """It takes no lock, so a finaliser may call it on any thread."""
        if job.future.cancel():  # true again if asyncio has cancelled it already
            self._cancelled.append(job)
            self.wake()

    def wake(self) -> None:
        self._pipeline.wake()

    def drop_cancelled(self) -> None:
        """For a caller that holds the lock."""
        while self._cancelled:
            self._drop(self._cancelled.popleft().request)

    def renew(self) -> None:
        """Have a new epoch, in which the deployment makes its move, and wait for it.

        A side that never gives up on a node is not waited for while it lacks one.
        """
        is_bounded = self.deployment.role.is_awaited
        with self.lock:
            self._must_renew = True
            self.wake()
            self.wait_until_ready(unless=lambda: self._is_stalled and not is_bounded)

    def wait_until_ready(self, unless: Callable[[], bool] = lambda: False) -> None:
        """For a caller that holds the lock."""
        self._settled.wait_for(
            lambda: self.error or (self.is_ready and not self._must_renew) or unless()
        )
        if self.error is not None:
            raise StagelineError(self.error)

    def stop(self, reason: str) -> None:
        """Fail every waiting caller with the reason, and end the thread."""
        self._halt(reason)
        self.wake()
        self._ended.wait()

    def turn(self) -> None:
        """Send what can be sent, and take one Step back. A failure begins a recovery."""
        try:
            if self._must_renew:
                self._end_epoch()
            if self._circuit is None:
                self._repair()
            assert self._circuit is not None
            with self.lock:
                self._send_work(self._circuit)
            if (returned := self._circuit.receive()) and (on_return := returned[1].on_return):
                with self.lock:
                    on_return(returned[0], returned[1].at_s)
        except BeyondRepairError as error:
            self._give_up(error)
        except StagelineError as error:
            self._recover(error)

    def pause(self, seconds: float) -> None:
        with self.lock:
            self._is_stalled = seconds > 0
            self._settled.notify_all()
        if self._halted.wait(seconds):
            raise BeyondRepairError(self.error)
        with self.lock:
            self._is_stalled = False
            self.drop_cancelled()

    def _run(self) -> None:
        try:
            while self.error is None:
                self.turn()
        except BaseException as error:
            logger.exception("The engine failed")
            self._halt(f"The engine failed with {type(error).__name__}: {first_line(error)}.")
        finally:
            self._ended.set()

    def _send_work(self, circuit: Circuit) -> None:
        self.drop_cancelled()
        self._masks.collect()
        if self.is_serving:
            self.scheduler.isolate(self.recovery.suspects.next_alone(self._jobs))
            while work := self.scheduler.plan():
                circuit.send(self._record, picks=work.picks, **self.dress(work))
            self.errands.send(circuit)

    def _with_imports(self, work: Work) -> dict[str, Any]:
        memory = self.scheduler.memory
        imports, memory.imports = memory.imports, []
        return {"spans": work.spans, "kv_ops": KVOps(imports) if imports else None}

    def _record(self, step: Step, sent_s: float) -> None:
        """The next Steps leave before tokens are turned into text."""
        assert self._circuit is not None
        flight, news = self.scheduler.flights[0], self.scheduler.record(step.samples)
        self._masks.order(news)
        self._send_work(self._circuit)
        self._observe(step, flight, sent_s)
        now_s = self._clock()
        for request, samples in news:
            self.recovery.num_failures = 0
            if (job := self._jobs.get(request)) and job.feed(samples, request.finish_reason, now_s):
                self._drop(request)

    def _observe(self, step: Step, flight: Flight, sent_s: float) -> None:
        _, decode_tokens, load = flight
        self.meter.add(sent_s, step.timings)
        seconds = [end - begin for begin, end in step.timings]
        self._pace.learn(load, seconds, self.meter.links_s, len(self.scheduler.running))
        for watcher in self.watchers:
            counts = (int(load.tokens) - decode_tokens, decode_tokens)
            times = (sent_s, tuple(step.timings))
            watcher(StepRecord(self._name, step.epoch, step.sequence, *counts, *times))

    def _drop(self, request: Request) -> OutputProcessor | None:
        self.scheduler.remove(request)
        self._masks.drop(request)
        return self._jobs.pop(request, None)

    def _recover(self, error: StagelineError) -> None:
        """No KV can be trusted now. Every request is replayed, unless it is to blame."""
        with self.lock:
            flights = [*self.scheduler.flights]
            if isinstance(error, StepFailedError):
                flights = flights[: error.sent.on_return == self._record]
            shares = [share for flight in flights for share in flight.shares]
            requests = dict.fromkeys(request for request, *_ in shares if request in self._jobs)
        self._end_epoch()
        try:
            verdict = None if self.error else self.recovery.note_failure(error, requests)
        except BeyondRepairError as last:
            self._give_up(last)
            return
        with self.lock:
            if verdict and (job := self._drop(verdict[0])):
                job.fail(verdict[1])

    def _end_epoch(self) -> None:
        with self.lock:
            self.is_ready = self._must_renew = False
            self._circuit = None
            self.epoch += 1
            self.scheduler.restart()
            self.errands.abandon()

    def _repair(self) -> None:
        """Requests wait until one token of no request has crossed every stage."""
        repair(self.deployment, self.pause)
        with self.lock:
            if (capacity := self.deployment.plan.capacity) != self.scheduler.memory.capacity:
                self.scheduler.memory.reset(capacity)
            self._pace.resize(self._pipeline.num_parallel)
            self.meter.resize(len(self.deployment.stages))
        self.begin()
        assert self._circuit is not None
        self._circuit.send(
            self._resume, spans=[Span.into(0, self.deployment.least_rows)], picks=[Pick(0)]
        )

    def _resume(self, step: Step, sent_s: float) -> None:
        self.is_ready = True
        self.recovery.note_ready(len(self._jobs))
        self._settled.notify_all()

    def _give_up(self, error: BeyondRepairError) -> None:
        if self.error is None:
            self.deployment.events.add("stopped", str(error))
            self._halt(str(error))
            self._pipeline.close()

    def _halt(self, reason: str) -> None:
        with self.lock:
            self.error = self.error or reason
            self._halted.set()
            self.errands.abandon()
            self._settled.notify_all()
            for request in list(self._jobs):
                if job := self._drop(request):
                    job.fail(StagelineError(self.error))
