"""Computes the logits edits for the drafts that the next Step would take, and for no others."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.engine.core import EngineCore
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.scheduler.request import EditedGuess, Guess, Request
from coordinator.scheduler.speculation.policy import HORIZON
from coordinator.scheduler.speculation.track_record import FORCED
from coordinator.text.constraints.scout import Move, Way

_PATIENCE = 0.2  # of a trip round the ring: a Step waits so long for its drafts' masks
_MOST_PATIENCE_S = 0.01
_ROUNDS = 3  # forced tokens may lead to new guesses, and those to forced tokens
_LIKELY = 2  # the sureness of the grammar's own guesses, where it forces nothing
# In trips: the time that a stream earns for its drafts' edits, and how much it may hold or owe.
_PER_TOKEN, _PER_RIGHT_GUESS, _MOST_CREDIT = 0.015, 0.5, 1.0


class _Question(NamedTuple):
    first: int  # the position of its lead
    lead: list[int]
    guesses: list[Guess]
    moves: Future[list[Move] | None]


@dataclass
class _Stream:
    question: _Question | None = None  # that is under way
    asked: tuple[int, int] | None = None  # the position and the token of the last first guess
    has_given_up: bool = False
    num_sent: int = 0  # when it last called for another turn
    earned: float = 0.0  # in all
    credit: float = _MOST_CREDIT

    def earn(self, request: Request) -> None:
        num_tokens = len(request.token_ids) - request.num_prompt
        earned = _PER_TOKEN * num_tokens + _PER_RIGHT_GUESS * request.num_foreseen
        self.credit, self.earned = min(self.credit + earned - self.earned, _MOST_CREDIT), earned

    def spend(self, trips: float) -> None:
        self.credit = max(self.credit - trips, -_MOST_CREDIT)


class DraftEdits:
    """For the runner's thread. Whatever goes wrong here costs a request only its drafts.

    A stream pays for the time that it takes here, and rests while it is in debt. So where guesses
    are poor or masks are dear, it loses little against having no drafts.
    """

    def __init__(
        self,
        core: EngineCore,
        wake: Callable[[], None],
        clock: Callable[[], float],
        active: Mapping[Request, LogitsProcessor],
    ) -> None:
        self._core, self._wake, self._clock, self._active = core, wake, clock, active
        self._streams: dict[Request, _Stream] = {}

    def remove(self, request: Request) -> None:
        self._streams.pop(request, None)

    def update(self) -> None:
        """Before Steps are planned, and after the edits for known tokens."""
        if not self._core.scheduler.may_draft:
            return
        turn_s = self._clock()
        for request in self._core.scheduler.running:
            if request not in self._active or request.awaits_edit:
                continue
            stream = self._streams.get(request) or self._streams.setdefault(request, _Stream())
            stream.earn(request)
            if stream.credit > 0 and not stream.has_given_up:
                began_s, trip_s = self._clock(), self._core.trip_s(request)
                patience_s = min(_PATIENCE * trip_s, _MOST_PATIENCE_S)
                try:
                    left_over_s = self._extend(request, stream, patience_s, turn_s + patience_s)
                except Exception:
                    stream.has_given_up = True
                else:
                    stream.spend((self._clock() - began_s + left_over_s) / max(trip_s, 1e-9))

    def follow_up(self) -> None:
        """After Steps were planned. A stream's drafts may be followed by a Step of further ones."""
        if self._streams and self._core.scheduler.may_draft:
            for request, stream in self._streams.items():
                if request.drafts and request.num_sent != stream.num_sent:
                    stream.num_sent = request.num_sent
                    self._wake()

    def _extend(
        self, request: Request, stream: _Stream, patience_s: float, until_s: float
    ) -> float:
        """Returns the time that the work which it has left running is likely to take."""
        if question := stream.question:
            if not question.moves.done():
                return 0
            self._take(request, stream, question)
        processor = self._active[request]
        for _ in range(_ROUNDS):
            left_s, is_leaving = until_s - self._clock(), request.num_unsent > 0
            is_late = is_leaving and processor.explore_s > left_s
            if not (question := self._ask(request, stream, patience_s / 2, is_late)):
                break
            if is_leaving and not is_late:
                wait([question.moves], left_s)
            if not question.moves.done():
                stream.question = question
                question.moves.add_done_callback(lambda _: self._wake())
                return processor.explore_s
            if not self._take(request, stream, question) or self._clock() > until_s:
                break
        return 0

    def _ask(
        self, request: Request, stream: _Stream, limit_s: float, is_late: bool
    ) -> _Question | None:
        """If the answer will miss this Step, its first guess will be past when it comes."""
        if stream.has_given_up:
            return None
        first, lead = len(request.token_ids), request.edited_tokens
        wanted = self._core.scheduler.wanted_drafts(request)[len(lead) - len(request.drafts) :]
        if not wanted or stream.asked == (asked := (first + len(lead), wanted[0])):
            return None
        stream.asked = asked
        if is_late:
            wanted += [token_id for token_id, _ in request.unedited[len(wanted) : len(wanted) + 1]]
        most = min(HORIZON, request.max_length - 1 - first - len(lead))
        moves = self._active[request].explore(request.token_ids, Way(lead, wanted, most, limit_s))
        return _Question(first, lead, [*request.unedited[: len(wanted)]], moves)

    def _take(self, request: Request, stream: _Stream, question: _Question) -> bool:
        """Returns whether the grammar went its own way, from where the drafter may go on."""
        stream.question, (first, lead, guesses, future) = None, question
        if (moves := future.result()) is None:
            stream.has_given_up = True
            return False
        edits = self._active[request].edits_along(first, lead, moves)
        edited, is_guessed = [], True
        for index, (move, edit) in enumerate(zip(moves, edits)):
            is_guessed &= index < len(guesses) and guesses[index][0] == move.token_id
            sureness = FORCED if move.is_forced else guesses[index][1] if is_guessed else _LIKELY
            edited.append(EditedGuess((move.token_id, sureness), edit))
        return self._core.add_edited_guesses(request, first, lead, edited) > 0 and not is_guessed
