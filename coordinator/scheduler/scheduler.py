"""Decides what goes into each Step.

There is one rule. Each request has tokens known and tokens sent, and each Step spends a budget
closing that gap. Prefill, decode, and replay after a preemption or a failure are all that rule.
A draft is a token that is sent before it is known.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from coordinator.scheduler.admission import Admission
from coordinator.scheduler.chunks import Budgeting, Chunks, Limits
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Request
from coordinator.scheduler.restorer import Restorer
from coordinator.scheduler.step_size import StepSize
from stages.step import BLOCK_SIZE, Pick, Sample, Span, blocks_for
from stages.store.messages import Progress

# The tokens to send behind a stream's last one, given how many groups it has to itself and how
# many Steps are out. None means that its Step should wait for more, until its `due_s`.
Drafting = Callable[[Request, int, int], list[int] | None]
# One request's part in a Step: its generation, where its tokens start and stop, and its picks.
Share = tuple[Request, int, int, int, int]
News = list[tuple[Request, list[Sample]]]  # the answers that still count


class Work(NamedTuple):
    spans: list[Span]
    picks: list[Pick]
    shares: list[Share]  # one for each span


@dataclass(eq=False, slots=True)
class Flight:
    """What is kept of a Step that is out. The rest is freed while it is still in the caches."""

    shares: list[Share]
    decode_tokens: int
    size: StepSize
    is_guessed: bool = False  # it has nothing but one stream's drafts
    is_stale: bool = False  # and those are of no use now, so the stages may skip it


class Scheduler:
    def __init__(
        self,
        kv: KVManager,
        limits: Limits,
        budget: Budgeting,
        clock: Callable[[], float],
        drafting: Drafting | None = None,
        has_disk: bool = False,
    ) -> None:
        self.kv, self.limits, self.budget = kv, limits, budget
        self.restorer = Restorer(kv, has_disk, budget.cost)
        admission = Admission(kv, self.restorer, limits.max_running, limits.chunk, clock)
        self._admission, self._chunks = admission, Chunks(kv, admission, limits, budget)
        self.waiting, self.running = admission.waiting.ranks, admission.running
        self._readers, self._ready = admission.readers, admission.ready
        self._drafting = drafting
        self.flights: deque[Flight] = deque()
        self.num_generated = self.num_drafted = self.num_accepted = 0
        self.due_s: float | None = None  # when to plan again, if a Step is waiting for guesses
        self._num_groups_out = self._context = 0
        self._drafted: dict[Request, None] = {}
        self._num_stale, self._newly_stale = 0, list[Flight]()

    def __contains__(self, request: Request) -> bool:
        return request in self.running or request in self.waiting

    @property
    def num_preemptions(self) -> int:
        return self._admission.num_preemptions

    @property
    def is_recovering(self) -> bool:
        return self._admission.is_recovering

    @property
    def readers(self) -> Iterable[Request]:
        """The running requests with a prompt to send."""
        return self._readers

    def upcoming(self) -> Iterator[Request]:
        """The waiting requests that the next Steps are likely to admit."""
        return self._admission.upcoming()

    def take_drafted(self) -> Iterable[Request]:
        """The streams that drafts were wanted for since the last call."""
        drafted, self._drafted = self._drafted, {}
        return drafted

    @property
    def may_draft(self) -> bool:
        """Whether a Step could leave now, and could have drafts."""
        num_groups = self.budget.num_groups
        is_free = self._num_groups_out < num_groups and not (self._readers or self.waiting)
        return is_free and self._drafting is not None and 0 < len(self.running) <= num_groups

    def wanted_drafts(self, request: Request) -> list[int]:
        """While `may_draft`: those that the stream's next Step would have, given their edits."""
        return self._choose_drafts(request) or []

    def take_stale(self) -> list[Flight]:
        """The Steps that have become stale since the last call."""
        stale, self._newly_stale = self._newly_stale, []
        return stale

    def add(self, request: Request) -> None:
        assert blocks_for(request.max_length - 1) <= self.kv.capacity.num_blocks
        assert request.num_unsent
        self._admission.add(request)

    def remove(self, request: Request) -> None:
        """Finish or cancel. Its Steps of drafts are recalled, and what comes back is dropped."""
        if request.drafts:
            self._recall(request, len(request.token_ids))
        self._admission.remove(request)

    def restart(self) -> None:
        """Forget every Step in flight. What the store lacks of a request will be sent again."""
        self.flights.clear()
        self._num_groups_out = self._num_stale = 0
        self.restorer.interrupt()
        self._admission.interrupt()
        self.kv.doubt()

    def record_progress(self, progress: Sequence[Progress]) -> None:
        """Take what the stages say of the store's jobs."""
        for outcome in self.restorer.record(progress):
            self._admission.take(outcome)

    def isolate(self, request: Request | None) -> None:
        """Run nothing but this request, until this is called with None."""
        self._admission.isolate(request)

    def plan(self) -> Work | None:
        """The next Step's work, or None if nothing should be sent until one comes back."""
        self.due_s = None
        if len(self.flights) - self._num_stale >= self.budget.max_in_flight:
            return None
        if self.waiting:
            self._chunks.admit_urgent()
        grants = self._choose_drafted() if self.may_draft else self._choose_decodes()
        decode_tokens = sum(grants.values())
        if self._readers or self.waiting:
            grants |= self._chunks.choose(
                is_idle=not (grants or self.flights), context=self._context
            )
        if not grants:
            return None
        spans, picks, shares = work = Work([], [], [])
        num_rows, make_span = 0, self.kv.span
        for request, count in grants.items():
            start = request.num_sent
            stop = start + count
            picks += (own := request.picks(num_rows, start, stop))
            spans.append(make_span(request, request.tokens(start, stop)))
            shares.append((request, request.generation, start, stop, len(own)))
            request.num_sent = stop
            num_rows += count
        if self._readers:
            for reader in [reader for reader in self._readers if not reader.num_unsent]:
                del self._readers[reader]
                if reader.num_sent == reader.max_length - 1:
                    self._admission.ending[reader] = None
        is_guessed = len(shares) == 1 and start >= len(request.token_ids)
        size = StepSize.of(spans, len(picks))
        self.flights.append(Flight(shares, decode_tokens, size, is_guessed))
        self._num_groups_out += decode_tokens > 0
        self.kv.note_sent()
        return work

    def record(self, samples: Sequence[Sample]) -> News:
        """Take the oldest Step's answers."""
        flight, news, first = self.flights.popleft(), [], 0
        self._num_groups_out -= flight.decode_tokens > 0 and not flight.is_stale
        self._num_stale -= flight.is_stale
        self.kv.note_returned()
        for request, generation, _, stop, num_picks in flight.shares:
            first += num_picks
            if generation == request.generation:
                own = self._take(request, samples[first - num_picks : first], stop)
                if own or request.finish_reason:
                    news.append((request, own))
        return news

    def _take(self, request: Request, samples: Sequence[Sample], stop: int) -> list[Sample]:
        taken, is_switching, is_wrong = [], False, False
        for sample in samples:
            self.num_generated += not (request.scores_prompt and request.is_scoring)
            request.accept(sample)
            taken.append(sample)
            is_switching = request.rope_switch is not None and request.update_rope_variant()
            is_wrong = bool(request.drafts) and not self._check_draft(request)
            if is_wrong or is_switching or request.finish_reason:
                break
        if request.held.snapshots and not is_switching:
            self.kv.slot_manager.settle(request)
        if is_wrong:
            self._rewind(request, is_going_on=not (is_switching or request.finish_reason))
        if request.is_for_kv and stop == request.max_length - 1:
            request.finish_reason = "length"
            self.kv.slot_manager.publish_last(request)
        has_new_block = self.kv.has_cache and stop // BLOCK_SIZE > request.held.num_published
        if has_new_block and request.finish_reason != "error" and not is_switching:
            num_final = min(stop, request.num_sent, len(request.token_ids))
            self.kv.publish(request, num_final // BLOCK_SIZE)
        if stop == request.num_prompt and not (request.finish_reason or is_switching):
            self.restorer.keep(request)
        if request.finish_reason:
            self.remove(request)
        elif is_switching:
            self._admission.send_back(request)
        elif request.num_unsent and request not in self._readers:
            self._ready[request] = None
        return taken

    def _check_draft(self, request: Request) -> bool:
        is_right = request.drafts.pop(0) == request.token_ids[-1]
        self.num_accepted += is_right
        return is_right

    def _rewind(self, request: Request, is_going_on: bool) -> None:
        """Take back a wrong draft and all behind it. Their blocks are just overwritten.

        A slot goes back to its snapshot, and the tokens since then are read again like a prompt.
        """
        request.drafts, request.num_sent = [], len(request.token_ids) - 1
        request.generation, request.due_s = request.generation + 1, None
        self._recall(request, request.num_sent)
        if is_going_on and request.held.snapshots:
            request.num_sent = self.kv.slot_manager.rewind(request)
            if request.num_unsent > 1:
                self._readers[request] = None

    def _recall(self, request: Request, first: int) -> None:
        """Its Steps of drafts from this position on. The cache may count on earlier ones."""
        for flight in self.flights:
            owner, _, start, _, _ = flight.shares[0]
            if flight.is_guessed and owner is request and start >= first and not flight.is_stale:
                flight.is_stale = True
                self._newly_stale.append(flight)
                self._num_groups_out -= 1
                self._num_stale += 1

    def _choose_decodes(self) -> dict[Request, int]:
        """An even share of the streams. More groups would only read the weights more often."""
        num_groups, num_streams = self.budget.num_groups, len(self.running) - len(self._readers)
        if self._num_groups_out >= num_groups:
            return {}
        free = (request for request in self._ready if not request.awaits_edit)
        chosen = list(islice(free, -(-num_streams // num_groups)))
        for request in chosen:
            if request.num_sent % BLOCK_SIZE == 0:
                self._grow(request)
        grants = dict.fromkeys(filter(self._ready.__contains__, chosen), 1)  # not preempted
        for request in grants:
            del self._ready[request]
            request.num_guesses = 0
        if grants:
            self._context = sum([request.num_sent for request in grants]) // len(grants)
        return grants

    def _grow(self, request: Request) -> None:
        while request in self.running and not self.kv.extend(request, request.num_sent + 1):
            self._admission.preempt_last()

    def _choose_drafted(self) -> dict[Request, int]:
        """One stream, as each has a group to itself. Those with a token to send go first."""
        others = (request for request in self.running if request not in self._ready)
        for request in [*self._ready, *sorted(others, key=lambda other: len(other.drafts))]:
            if request.awaits_edit:
                continue
            if (drafts := self._choose_drafts(request)) is None:
                self.due_s = min(filter(None, (self.due_s, request.due_s)), default=None)
                continue
            request.due_s = None
            if num_known := int(request in self._ready):
                if request.num_sent % BLOCK_SIZE == 0:
                    self._grow(request)
                if request not in self._ready:  # preempted
                    return self._choose_decodes()
                del self._ready[request]
                self._context = request.num_sent
            if count := num_known + self._add_drafts(request, drafts):
                return {request: count}
        return {}

    def _choose_drafts(self, request: Request) -> list[int] | None:
        assert self._drafting is not None
        stop = request.drafted_length
        room = min(request.max_length - 1 - stop, self.limits.chunk)
        if request.held.slot is not None:
            room = min(room, self.kv.slot_manager.draft_limit(request) - stop)
        if room <= 0 or request.awaits_edit or request.is_scoring:
            return []
        self._drafted[request] = None
        num_groups = self.budget.num_groups // len(self.running)
        drafts = self._drafting(request, num_groups, len(self.flights) - self._num_stale)
        return drafts and drafts[:room]

    def _add_drafts(self, request: Request, drafts: list[int]) -> int:
        stop = request.drafted_length
        if request.is_edited:
            drafts = request.with_edits(drafts)
        if not (drafts and self.kv.extend(request, stop + len(drafts))):
            return 0
        request.drafts += drafts
        self.num_drafted += len(drafts)
        return len(drafts)
