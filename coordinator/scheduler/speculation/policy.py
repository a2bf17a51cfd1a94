"""Decides which drafts to send behind a stream, and when to wait for a draft model's next guess."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from weakref import WeakKeyDictionary

from coordinator.scheduler.budget import Budget
from coordinator.scheduler.request import Guess, Order, Request
from coordinator.scheduler.speculation.timing import DraftSpeed, Run, best_depth
from coordinator.scheduler.speculation.track_record import (
    ANY_OF_MODEL,
    MODEL,
    TrackRecord,
    TrackRecords,
)

Drafter = Callable[[Request], Iterable[Guess]]  # of what follows its tokens and its drafts

HORIZON = 24  # guesses that are looked at
_NEGLIGIBLE = 0.02
# A stage that is idle is not quite free: it may share memory bandwidth, and a GPU cannot break off
# a stale Step. The more stages there are, the longer a Step that was not sent has to wait.
_WORTH_A_STEP = 0.25
_LEAST_REST = 8  # tokens that a reply is expected to go on for, if it has not had more so far
_IN_TURNS = 1.25  # what a guess really costs where it and the stream's Steps take turns on a device
_LATE = 3  # a guess is waited for so many times as long as it should take


@dataclass
class _Stream:
    """As it was when it was last looked at."""

    generation: int = -1
    num_sent: int = 0
    at_s: float = 0.0


class Speculation:
    """`speed` gives that of the draft model, while there is one at work.

    With a multi-token head, `head_share` is the work of its guess against that of a token.
    """

    def __init__(
        self,
        drafter: Drafter,
        budget: Budget,
        has_slots: bool,
        records: TrackRecords | None = None,
        speed: Callable[[], DraftSpeed | None] | None = None,
        clock: Callable[[], float] = float,
        head_share: float | None = None,
    ) -> None:
        self._drafter, self._budget, self._has_slots = drafter, budget, has_slots
        self._records, self._speed, self._clock = records or TrackRecords(), speed, clock
        self._head_share = head_share
        self._streams: WeakKeyDictionary[Request, _Stream] = WeakKeyDictionary()
        self._free_at_s = 0.0  # when the first stage will have done what has been sent

    def __call__(self, request: Request, num_groups: int, num_out: int = 0) -> list[int] | None:
        """The drafts for its next Step, or None if that should wait until `request.due_s`.

        `num_groups` Steps of this stream can be computed at once, and the ring has `num_out` now.
        Whoever acts on the drafts clears that time, so that asking twice cannot put it off.
        It leaves in the request what the draft model and the multi-token head should do next.
        """
        record = self._records.of(request)
        record.mark(request.token_ids)
        speed = self._useful_speed(request, num_groups)
        least = min(_NEGLIGIBLE, self._worth(num_groups))
        chain, chances = self._chain(request, record, speed, least)
        coming = self._coming(request, record, chain, chances[-1], least) if speed else []
        rows = chances[1 - request.num_unsent :] + coming * self._is_free(speed, num_out)
        drafts = self._choose(request, chain, rows, speed, num_groups)

        is_leaving, request.order = drafts is not None and bool(drafts or request.num_unsent), None
        is_sharing = speed is not None and speed.is_sharing
        has_idle_stage = num_groups > is_leaving and self._is_free(speed, num_out + is_leaving)
        is_wanted = drafts is None or any(own >= self._worth(num_groups) for own in coming[:1])
        if coming and ((has_idle_stage and is_wanted) or not is_sharing):
            count = 1 if is_sharing else len(coming)
            request.order = Order(len(request.token_ids), [*request.drafts, *chain], count)
        if drafts is not None:
            is_copying = len(chain) - len(drafts) > HORIZON // 2
            request.num_guesses = 0 if is_copying else self._depth(request, record, num_groups)
        return drafts

    def _useful_speed(self, request: Request, num_groups: int) -> DraftSpeed | None:
        """None if the draft model could not get ahead of this stream in good time."""
        if not (speed := self._speed and self._speed()) or request.guesses.has_ended:
            return None
        if speed.is_sharing and num_groups == 1:
            speed = speed._replace(guess_s=_IN_TURNS * speed.guess_s)
        trip_s = num_groups * self._step_s(request, 1) + self._budget.links_s
        rest_s = (request.max_length - len(request.token_ids)) * trip_s
        reading_s = self._num_unread(request, 0) * speed.token_s
        return speed if speed.guess_s < trip_s and reading_s < rest_s / 2 else None

    def _choose(
        self,
        request: Request,
        chain: list[int],
        chances: list[float],
        speed: DraftSpeed | None,
        num_groups: int,
    ) -> list[int] | None:
        """`chances` are those of its unsent token, the chain, and the guesses that could come."""
        num_known, now_s = request.num_unsent, self._clock()
        spare_s, num_ready = self._spare_s(request, now_s), num_known + len(chain)
        if not num_known and not (chances and chances[0] >= self._worth(num_groups)):
            return []
        wait_s = self._reading_s(request, len(chain), speed, num_groups) - spare_s
        run = Run(
            chances, num_ready, num_groups, self._timer(request, chances, num_known), speed, wait_s
        )
        rows, _ = run.soonest()
        # A Step that would only stand in line stays open for more, and leaves the cores idle.
        if speed and (rows > num_ready or (len(chances) > num_ready and spare_s > speed.guess_s)):
            late_s = _LATE * (run.wait_s(rows) + speed.guess_s) if rows > num_ready else 0
            request.due_s = request.due_s or now_s + spare_s + late_s
            if now_s < request.due_s:
                return None
        return chain[: rows - num_known]

    def _depth(self, request: Request, record: TrackRecord, num_groups: int) -> int:
        if self._head_share is None:
            return 0
        each, links_s = record.chance(ANY_OF_MODEL), self._budget.links_s
        step_s = self._timer(request, [each**n for n in range(HORIZON)], num_known=1)
        return best_depth(each, lambda n: num_groups * step_s(n) + links_s, self._head_share)[0]

    def _chain(
        self, request: Request, record: TrackRecord, speed: DraftSpeed | None, least: float
    ) -> tuple[list[int], list[float]]:
        """The guesses at hand, and the chance that all is right before the first and after each.

        With a draft model, the chain ends where its next guess would be better than the text's.
        """
        del record.guesses[len(request.drafts) :]
        chances = [math.prod(record.chance(kind) for _, kind in record.guesses)]
        is_behind = self._num_unread(request, 0) > HORIZON
        bar = record.chance(ANY_OF_MODEL) if speed and not is_behind else 0
        chain: list[int] = []
        guesses, ends = islice(self._drafter(request), HORIZON), request.stop_token_ids
        for token_id, kind in takewhile(lambda guess: guess[0] not in ends, guesses):
            record.guesses.append((token_id, kind))
            chance = record.chance(kind)
            if kind < MODEL and chance < bar and not request.given_after(chain):
                break
            chain.append(token_id)
            chances.append(chances[-1] * chance)
            if chances[-1] < least:
                break
        return chain, chances

    def _coming(
        self, request: Request, record: TrackRecord, chain: list[int], chance: float, least: float
    ) -> list[float]:
        """The chances of the guesses that the draft model could add, unless one was refused."""
        if request.given_after(chain):
            return []
        end = request.drafted_length + len(chain)
        count, each = (
            min(HORIZON - len(chain), request.max_length - 1 - end),
            record.chance(ANY_OF_MODEL),
        )
        return [*takewhile(least.__le__, (chance * each**n for n in range(1, count + 1)))]

    def _reading_s(
        self, request: Request, num_chained: int, speed: DraftSpeed | None, num_groups: int
    ) -> float:
        """For the tokens that the draft model has yet to read.

        If it has no idle time to read them in, the wait is shared among the Steps that gain by it.
        """
        if speed is None:
            return 0
        reading_s = self._num_unread(request, num_chained) * speed.token_s
        if speed.is_sharing and num_groups == 1:
            length = len(request.token_ids)
            rest = min(request.max_length - length, max(_LEAST_REST, length - request.num_prompt))
            return reading_s / max(1, rest / 3)
        return reading_s

    def _num_unread(self, request: Request, num_chained: int) -> int:
        first, guesses, _ = request.guesses
        end = request.drafted_length + num_chained
        return max(0, end - 1 - first - len(guesses))

    def _spare_s(self, request: Request, now_s: float) -> float:
        """Until the first stage is free. What was sent since the last look left right after it."""
        last = self._streams.get(request) or _Stream()
        if not request.drafts:
            self._free_at_s = 0.0  # all has come back, or has been recalled
        elif last.generation == request.generation and request.num_sent > last.num_sent:
            step_s = self._step_s(request, request.num_sent - last.num_sent)
            self._free_at_s = max(self._free_at_s, last.at_s) + step_s
        self._streams[request] = _Stream(request.generation, request.num_sent, now_s)
        return max(0, self._free_at_s - now_s)

    def _is_free(self, speed: DraftSpeed | None, num_out: int) -> bool:
        return not (speed and speed.is_sharing) or num_out < self._budget.num_parallel

    def _worth(self, num_groups: int) -> float:
        return _WORTH_A_STEP / max(1, num_groups - 1)

    def _step_s(self, request: Request, rows: int) -> float:
        return self._budget.decode_s(1, rows, request.num_sent)

    def _timer(
        self, request: Request, chances: list[float], num_known: int
    ) -> Callable[[int], float]:
        """With slots, drafts take a snapshot, and if one is wrong the right rows are read again."""

        def step_s(rows: int) -> float:
            own_s = self._step_s(request, rows)
            if self._has_slots and rows > num_known:
                num_again = (sum(chances[:rows]) - rows * chances[rows - 1]) / chances[0]
                own_s += self._budget.rewind_s(num_again, request.num_sent)
            return own_s

        return step_s
