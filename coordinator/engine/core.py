"""The engine's decisions. Commands and returned Steps go in, and Steps and events come out.

It does no I/O, has no lock or thread, and calls no user code. Only its runner's thread touches it.
"""

import math
from collections import deque
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from coordinator.deployment.role import Role
from coordinator.engine.failure_policy import FailurePolicy, Verdict
from coordinator.engine.in_flight import STORE, TRIAL, InFlight, StepFailedError
from coordinator.engine.kv_ops import ControlOp, padded, shipments_of
from coordinator.engine.meter import Meter
from coordinator.results import StepRecord
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.request import EditedGuess, Guesses, Request
from coordinator.scheduler.scheduler import Flight, News, Scheduler, Work
from coordinator.scheduler.speculation.edited import graft
from stages.errors import StagelineError
from stages.step import Capacity, LogitsEdit, Pick, Step
from stages.store.messages import Route, StoreOps


class State(Enum):
    SERVING = auto()
    REPAIRING = auto()  # the epoch has ended, and the runner has yet to `begin_epoch`
    TRYING = auto()  # requests wait until one token of no request has crossed every stage
    STOPPED = auto()


class Sampled(NamedTuple):
    news: News
    at_s: float


class Aborted(NamedTuple):
    request: Request
    error: StagelineError


class Drafted(NamedTuple):
    """Guesses for this stream were wanted, so a draft model should keep ahead of it."""

    request: Request


class Recovered(NamedTuple):
    after_s: float


Event = Sampled | Aborted | Drafted | Recovered | StepRecord | ControlOp


class EngineCore:
    """With `num_rows`, every Step is padded to that many."""

    def __init__(
        self,
        scheduler: Scheduler,
        budget: Budget,
        policy: FailurePolicy,
        meter: Meter,
        role: Role,
        clock: Callable[[], float],
        num_rows: int | None = None,
    ) -> None:
        self.scheduler, self.policy, self.meter = scheduler, policy, meter
        self.state, self.epoch = State.SERVING, 0
        self.stop_reason: str | None = None
        self.in_flight = InFlight(self.epoch, role, clock)
        self._budget, self._role, self._clock, self._num_rows = budget, role, clock, num_rows
        self._events: list[Event] = []
        self._unsent_ops: deque[ControlOp] = deque()
        self._routes: tuple[Route, ...] = ()
        self._must_renew = False
        self._num_store_steps, self._is_poll_due = 0, False

    # The main loop.

    def next_step(self) -> Step | None:
        """A Step to send now, if there is one."""
        if self.state is State.SERVING:
            scheduler, restorer = self.scheduler, self.scheduler.restorer
            if (stale := scheduler.take_stale()) and (recall := self.in_flight.recall(stale)):
                return recall
            scheduler.isolate(self.policy.next_alone(scheduler))
            if restorer.jobs and self._is_poll_due:
                return self._store_step()
            if work := scheduler.plan():
                return self._step_for(work)
            has_seals = not scheduler.flights and restorer.has_news  # or they ride with tokens
            if (restorer.jobs or has_seals) and not self._num_store_steps:
                return self._store_step()
            if self._unsent_ops:
                op = self._unsent_ops.popleft()
                return self.in_flight.add(op, store_ops=op.store_ops, pages=op.pages)
        elif self.state is State.TRYING and self.in_flight.is_new:
            spans = [self.scheduler.kv.scratch_span(self._num_rows or 1)]
            return self.in_flight.add(TRIAL, spans=spans, picks=[Pick(0)], is_trial=True)
        return self.in_flight.probe() if self.state in (State.SERVING, State.TRYING) else None

    def record(self, step: Step) -> None:
        """Take in a Step that has come back. Raises BrokenError if it shows a failure."""
        purpose, sent_s = self.in_flight.take(step)
        if isinstance(purpose, Flight):
            news = self.scheduler.record(step.samples)
            self.policy.note_return(purpose.shares)
            self._events += (self._time(step, purpose, sent_s), Sampled(news, self._clock()))
        elif isinstance(purpose, ControlOp):
            self._events.append(purpose.end(step))
        elif purpose is STORE and step.store_ops:
            self._num_store_steps -= 1
            self.scheduler.record_progress(step.store_ops.progress or ())
        elif purpose is TRIAL:
            self.state = State.SERVING
            if (after_s := self.policy.note_ready()) is not None:
                self._events.append(Recovered(after_s))

    def patience_s(self, can_break: bool) -> float | None:
        """Until `next_step` may have a Step although nothing has happened, if it ever may."""
        probe_s, due_s = self.in_flight.patience_s(can_break), self.scheduler.due_s
        if due_s is None or self.state is not State.SERVING:
            return probe_s
        return min(max(0.001, due_s - self._clock()), probe_s or math.inf)

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        events += map(Drafted, self.scheduler.take_drafted())
        return events

    @property
    def is_settled(self) -> bool:
        """It serves, and no request is still getting back what a failure or a move took."""
        return self.state is State.SERVING and not self.scheduler.is_recovering

    @property
    def is_storing(self) -> bool:
        """Some stage has yet to hear of pages that are finished."""
        has_news = self.scheduler.restorer.has_news or self._num_store_steps > 0
        return has_news and self.state is State.SERVING

    def trip_s(self, request: Request) -> float:
        """What one of a stream's tokens is expected to take round the ring."""
        return self._budget.decode_s(1, 1, request.num_sent) * self._budget.num_groups

    # Commands.

    def add(self, request: Request) -> None:
        if not request.needs_computing:
            request.finish_reason = "length"
            self._events.append(Sampled([(request, [])], self._clock()))
            return
        if request.export:  # an older reader's routes would make the stages dial again
            self._routes = request.export.transfer.routes
        self.scheduler.add(request)

    def cancel(self, request: Request) -> None:
        self.scheduler.remove(request)

    def abort(self, request: Request, error: StagelineError) -> None:
        """Its caller gets the error after any tokens that came before."""
        self.cancel(request)
        self._events.append(Aborted(request, error))

    def set_logits_edit(self, request: Request, edit: LogitsEdit) -> None:
        request.pick, request.awaits_edit = request.pick._replace(logits_edit=edit), False

    def add_edited_guesses(
        self, request: Request, first: int, lead: list[int], guesses: list[EditedGuess]
    ) -> int:
        """They follow `lead`, which began at the position `first`. Returns how many are of use."""
        return graft(request, first, lead, guesses)

    def set_guesses(self, request: Request, guesses: Guesses) -> None:
        request.guesses = guesses

    def control(self, op: ControlOp) -> None:
        if op.epoch == self.epoch and self.state is State.SERVING:
            self._unsent_ops.append(op)
        else:
            self._events.append(op.end(None))

    def renew(self) -> None:
        """Have a repair that begins after now, in which layers may move."""
        if self.state is State.REPAIRING:
            self._must_renew = True
        elif self.state is not State.STOPPED:
            self._end_epoch()

    def stop(self, reason: str) -> None:
        if self.state is not State.STOPPED:
            self._end_ops()
            self.state, self.stop_reason = State.STOPPED, reason

    # Failures.

    def fail(self, error: StagelineError) -> Verdict:
        """No KV can be trusted unchecked now. Every request will go on, unless it is to blame."""
        flights = [*self.scheduler.flights]
        if isinstance(error, StepFailedError):
            flights = [error.purpose] if isinstance(error.purpose, Flight) else []
        verdict = self.policy.judge(error, flights, self.scheduler)
        self._end_epoch()
        return verdict

    def begin_epoch(self, capacity: Capacity, num_stages: int, num_parallel: int) -> None:
        """The repair is done, and the stages now have these sizes."""
        if self._must_renew:
            self._end_epoch()
        elif self.state is State.REPAIRING:
            if capacity != self.scheduler.kv.capacity:
                self.scheduler.kv.reset(capacity)
            self._budget.resize(num_parallel)
            self.meter.resize(num_stages)
            self.state = State.TRYING

    def _end_epoch(self) -> None:
        self._end_ops()
        self.state, self.epoch, self._must_renew = State.REPAIRING, self.epoch + 1, False
        self.in_flight = InFlight(self.epoch, self._role, self._clock)
        self._num_store_steps = 0
        self.scheduler.restart()

    def _end_ops(self) -> None:
        ops = [p for p in self.in_flight.purposes if isinstance(p, ControlOp)]
        self._events += [op.end(None) for op in (*ops, *self._unsent_ops)]
        self._unsent_ops.clear()

    def _store_step(self) -> Step:
        self._num_store_steps, self._is_poll_due = self._num_store_steps + 1, False
        ops = self.scheduler.restorer.take_poll(is_idle=not self.scheduler.flights)
        return self.in_flight.add(STORE, store_ops=ops)

    def _step_for(self, work: Work) -> Step:
        spans = work.spans
        if self._num_rows:
            spans = padded(spans, self._num_rows, self.scheduler.kv.capacity)
        flight, restorer = self.scheduler.flights[-1], self.scheduler.restorer
        if restorer.jobs:  # so that loads keep pace with long Steps
            self._is_poll_due = True
        ops = restorer.take_seals() if restorer.has_news else None
        if self._routes and (shipments := [*shipments_of(work)]):
            ops = (ops or StoreOps())._replace(shipments=shipments, routes=self._routes)
        return self.in_flight.add(
            flight, spans=spans, picks=work.picks, store_ops=ops, is_guessed=flight.is_guessed
        )

    def _time(self, step: Step, flight: Flight, sent_s: float) -> StepRecord:
        decode_tokens, size = flight.decode_tokens, flight.size
        self.meter.add(sent_s, step.timings)
        seconds = [end - begin for begin, end in step.timings]
        if not flight.is_stale:
            self._budget.learn(size, seconds, self.meter.links_s, len(self.scheduler.running))
        counts = (int(size.tokens) - decode_tokens, decode_tokens)
        times = (sent_s, tuple(step.timings))
        return StepRecord(self._role.name, step.epoch, step.sequence, *counts, *times)
