"""Decides what a failure means: another try, the end of one request, or the end of the pipeline."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from cluster.pipeline import BrokenError
from coordinator.engine.in_flight import StepFailedError
from coordinator.scheduler.request import Request
from coordinator.scheduler.scheduler import Flight, Scheduler, Share
from stages.errors import StagelineError

# A death gives a strike to every request in flight, and an error gives two to those in its Step.
_RUNS_ALONE, _IS_GUILTY = 2, 4
_CALM_S = 60  # so long without a failure counts as progress, even with nothing to do


class Verdict(NamedTuple):
    guilty: Request | None  # it has failed too often, the last time with no company
    condemned: int | None  # a stage that failed on a token of no request
    num_failures: int  # in a row, with no progress in between
    is_final: bool


class _Strikes(NamedTuple):
    """A request that harms a stage does so at one place. So failures elsewhere do not add up."""

    num: int
    positions: range  # that were in flight at each of them


class FailurePolicy:
    def __init__(self, max_recoveries: int, clock: Callable[[], float]) -> None:
        self.num_recoveries = 0
        self._max_recoveries, self._clock = max_recoveries, clock
        self._num_failures = 0
        self._failed_s: float | None = None  # None while the pipeline is ready
        self._ready_s = clock()
        self._strikes: dict[Request, _Strikes] = {}
        self._in_a_row: Counter[Request] = Counter()  # of those failures, the ones that each was in
        self._reached: WeakKeyDictionary[Request, int] = WeakKeyDictionary()  # before a failure

    def judge(
        self, error: StagelineError, flights: Iterable[Flight], scheduler: Scheduler
    ) -> Verdict:
        """These flights may have caused the error."""
        is_in_step = isinstance(error, StepFailedError)
        is_again = self._failed_s is not None
        condemned = error.stage if is_again and isinstance(error, StepFailedError) else None
        if not is_again:
            self._num_failures *= self._clock() - self._ready_s < _CALM_S
            self._failed_s = self._clock()
        unreturned = _positions(scheduler.flights, scheduler)
        for request in scheduler.running:
            reached = unreturned[request].start if request in unreturned else request.num_sent
            self._reached[request] = max(reached, self._reached.get(request, 0))
        guilty = None
        if not self._num_failures:
            self._in_a_row.clear()
        if isinstance(error, BrokenError) and error.is_crash:
            guilty = self._blame(_positions(flights, scheduler), 2 if is_in_step else 1)
        count = self._num_failures = 1 if guilty else self._num_failures + 1
        if guilty:
            self._in_a_row.clear()
        return Verdict(guilty, condemned, count, count > self._max_recoveries)

    def note_return(self, shares: Sequence[Share]) -> None:
        """Progress is any position that had not been computed before, in a prompt or a reply."""
        if not (self._num_failures or self._strikes):
            return
        for request, generation, _, stop, _ in shares:
            if generation != request.generation and not request.finish_reason:
                continue
            if stop > self._reached.get(request, 0):
                self._num_failures = 0
            if request in self._strikes and stop >= self._strikes[request].positions.stop:
                del self._strikes[request]

    def note_ready(self) -> float | None:
        """How long the recovery took, if it was one."""
        failed_s, self._failed_s, self._ready_s = self._failed_s, None, self._clock()
        self.num_recoveries += failed_s is not None
        return None if failed_s is None else self._ready_s - failed_s

    def next_alone(self, scheduler: Scheduler) -> Request | None:
        """The request that must run by itself before any other goes on."""
        if not (self._strikes or self._in_a_row):
            return None
        self._strikes = {r: strikes for r, strikes in self._strikes.items() if r in scheduler}
        counts = self._in_a_row.items() if self._num_failures else ()
        self._in_a_row = Counter({r: count for r, count in counts if r in scheduler})
        struck = (r for r, own in self._strikes.items() if own.num >= _RUNS_ALONE)
        return next(chain(struck, (r for r, n in self._in_a_row.items() if n >= _IS_GUILTY)), None)

    def _blame(self, suspects: dict[Request, range], weight: int) -> Request | None:
        for request, now in suspects.items():
            num, then = self._strikes.get(request, (0, now))
            both = range(max(then.start, now.start), min(then.stop, now.stop))
            self._strikes[request] = _Strikes(num + weight, both) if both else _Strikes(weight, now)
        self._in_a_row.update(suspects.keys())
        if len(suspects) != 1:
            return None
        (request,) = suspects
        # Wherever it fails, it is ended before the pipeline would be.
        is_last_chance = self._num_failures >= self._max_recoveries
        count = max(self._strikes[request].num, self._in_a_row[request] * is_last_chance)
        return request if count >= _IS_GUILTY else None


def _positions(flights: Iterable[Flight], scheduler: Scheduler) -> dict[Request, range]:
    """Of each live request, in these flights. A draft counts as the last token that is known."""
    positions: dict[Request, range] = {}
    for flight in flights:
        for request, _, start, stop, _ in flight.shares:
            if request in scheduler:
                num_known = len(request.token_ids)
                own = range(min(start, num_known - 1), min(stop, num_known))
                other = positions.get(request, own)
                positions[request] = range(min(own.start, other.start), max(own.stop, other.stop))
    return positions
