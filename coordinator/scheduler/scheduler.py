"""Decides what goes into each Step.

There is one rule. Each request has tokens known and tokens sent, and each Step spends a budget
closing that gap. Prefill, decode, and replay after a preemption or a failure are all that rule.
A draft is a token that is sent before it is known.
"""

from bisect import bisect_right
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol

from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Request
from coordinator.scheduler.step_size import StepSize
from stages.step import BLOCK_SIZE, Pick, Sample, Span, blocks_for

_LEAST_CHUNK = 4  # fewer tokens would take as long
_LOOK_AHEAD = 16  # waiting requests that count towards the budget


class Budgeting(Protocol):
    num_groups: int  # streams form this many, so that every stage has one to work on

    @property
    def max_in_flight(self) -> int: ...

    def cost(self, count: int, start: int) -> float:
        """Of so many prompt tokens, from this position on."""

    def for_prompts(self, prompts: float, num_streams: int, context: int) -> float:
        """What a Step may spend on prompts, given the cost of all those at hand."""


# The tokens to send behind a stream's last one, given how many groups it has to itself.
Drafting = Callable[[Request, int], list[int]]


@dataclass(frozen=True)
class Limits:
    max_running: int
    chunk: int  # prompt tokens in one Step
    max_prompts: int = 1 << 30  # that share a Step


# One request's part in a Step: its generation, where its tokens start and stop, and its picks.
Share = tuple[Request, int, int, int, int]
News = list[tuple[Request, list[Sample]]]  # the answers that still count


class Work(NamedTuple):
    spans: list[Span]
    picks: list[Pick]
    shares: list[Share]  # one for each span


class Flight(NamedTuple):
    """What is kept of a Step that is out. The rest is freed while it is still in the caches."""

    shares: list[Share]
    decode_tokens: int
    size: StepSize


class Scheduler:
    def __init__(
        self,
        kv: KVManager,
        limits: Limits,
        budget: Budgeting,
        clock: Callable[[], float],
        drafting: Drafting | None = None,
    ) -> None:
        self.kv, self.limits, self.budget = kv, limits, budget
        self._clock, self._drafting = clock, drafting
        # The dicts are sets that keep their order, oldest first.
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # each holds KV
        self._readers: dict[Request, None] = {}  # running, with a prompt to send
        self._ready: dict[Request, None] = {}  # running, with a sampled token to send
        self.flights: deque[Flight] = deque()
        self.num_generated = self.num_preemptions = self.num_drafted = self.num_accepted = 0
        self._num_groups_out = self._context = 0
        self._isolated: Request | None = None
        self._drafted: dict[Request, None] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self.running or request in self.waiting

    def upcoming(self) -> Iterator[Request]:
        """The waiting requests that the next Steps could admit."""
        return islice(self.waiting, self.limits.max_running - len(self.running))

    def take_drafted(self) -> Iterable[Request]:
        """The streams that drafts were wanted for since the last call."""
        drafted, self._drafted = self._drafted, {}
        return drafted

    def add(self, request: Request) -> None:
        assert blocks_for(request.max_length - 1) <= self.kv.capacity.num_blocks
        assert request.num_unsent
        self.waiting[request] = None

    def remove(self, request: Request) -> None:
        """Finish or cancel. The stages need no message: whatever comes back is dropped."""
        if request in self.running:
            self._release(request)
        self.waiting.pop(request, None)

    def restart(self) -> None:
        """Forget all KV and every Step in flight. The known tokens will be sent again."""
        self.flights.clear()
        self._num_groups_out = 0
        for request in reversed([*self.running]):
            self._send_back(request)
        for request in self.waiting:
            request.transfer = None
        self.kv.reset(self.kv.capacity)

    def isolate(self, request: Request | None) -> None:
        """Run nothing but this request, until this is called with None."""
        self._isolated = request
        for other in reversed([*self.running] if request else []):
            if other is not request:
                self._send_back(other)

    def plan(self) -> Work | None:
        """The next Step's work, or None if nothing should be sent until one comes back."""
        if len(self.flights) >= self.budget.max_in_flight:
            return None
        grants = self._choose_decodes()
        decode_tokens = sum(grants.values())
        if self._readers or self.waiting:
            grants |= self._choose_chunks()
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
            self._readers = {request: None for request in self._readers if request.num_unsent}
        self.flights.append(Flight(shares, decode_tokens, StepSize.of(spans, len(picks))))
        self._num_groups_out += decode_tokens > 0
        self.kv.note_sent()
        return work

    def record(self, samples: Sequence[Sample]) -> News:
        """Take the oldest Step's answers."""
        flight, news, first = self.flights.popleft(), [], 0
        self._num_groups_out -= flight.decode_tokens > 0
        self.kv.note_returned()
        for request, generation, _, stop, num_picks in flight.shares:
            first += num_picks
            if generation == request.generation:
                own = self._take(request, samples[first - num_picks : first], stop)
                if own or request.finish_reason:
                    news.append((request, own))
        return news

    def _take(self, request: Request, samples: Sequence[Sample], stop: int) -> list[Sample]:
        taken, is_switching = [], False
        for sample in samples:
            self.num_generated += not (request.scores_prompt and request.is_scoring)
            request.accept(sample)
            taken.append(sample)
            is_switching = request.rope_switch is not None and request.update_rope_variant()
            is_wrong = bool(request.drafts) and not self._check_draft(request)
            if is_wrong or is_switching or request.finish_reason:
                break
        if request.is_for_kv and stop == request.max_length - 1:
            request.finish_reason = "length"
        has_new_block = self.kv.has_cache and stop // BLOCK_SIZE > request.held.num_published
        if has_new_block and request.finish_reason != "error" and not is_switching:
            num_final = min(stop, request.num_sent, len(request.token_ids))
            self.kv.publish(request, num_final // BLOCK_SIZE)
        if request.finish_reason:
            self.remove(request)
        elif is_switching:
            self._send_back(request)
        elif request.num_unsent and request not in self._readers:
            self._ready[request] = None
        return taken

    def _check_draft(self, request: Request) -> bool:
        """A wrong one is taken back with all those behind it. Their KV is just overwritten."""
        if request.drafts.pop(0) == request.token_ids[-1]:
            self.num_accepted += 1
            return True
        request.drafts, request.num_sent = [], len(request.token_ids) - 1
        request.generation += 1
        return False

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
        grants = {request: 1 for request in chosen if request in self._ready}  # not preempted
        for request in grants:
            del self._ready[request]
        if grants:
            self._context = sum([request.num_sent for request in grants]) // len(grants)
        if self._drafting and 0 < num_streams <= num_groups and not (self._readers or self.waiting):
            for request in [*grants] or sorted(self.running, key=lambda r: len(r.drafts)):
                if count := self._add_drafts(request, num_groups // num_streams):
                    return {request: grants.get(request, 0) + count}
        return grants

    def _grow(self, request: Request) -> None:
        while request in self.running and not self.kv.extend(request, request.num_sent + 1):
            self._send_back(next(reversed(self.running)))
            self.num_preemptions += 1

    def _add_drafts(self, request: Request, num_groups: int) -> int:
        assert self._drafting is not None
        stop = len(request.token_ids) + len(request.drafts)
        room = min(request.max_length - 1 - stop, self.limits.chunk)
        if room <= 0 or request.is_edited or request.is_scoring:
            return 0
        self._drafted[request] = None
        drafts = self._drafting(request, num_groups)[:room]
        if not (drafts and self.kv.extend(request, stop + len(drafts))):
            return 0
        request.drafts += drafts
        self.num_drafted += len(drafts)
        return len(drafts)

    def _choose_chunks(self) -> dict[Request, int]:
        """Spend the budget on prompts, oldest first. A chunk does not wait for the one before."""
        grants: dict[Request, int] = {}
        num_left, budget = self.limits.chunk, 0.0
        for request in islice(self._prompts(), self.limits.max_prompts):
            start, budget = request.num_sent, budget if grants else self._prompt_budget()
            most = min(self.kv.longest_span(request), num_left)
            count = bisect_right(
                range(1, most + 1), budget, key=lambda n: self.budget.cost(n, start)
            )
            count = count if grants else max(count, min(most, _LEAST_CHUNK))
            if not (count and self.kv.extend(request, start + count)):
                break
            grants[request] = count
            budget, num_left = budget - self.budget.cost(count, start), num_left - count
            if count < request.num_unsent or not num_left:
                break
        return grants

    def _prompt_budget(self) -> float:
        at_hand = [*self._readers, *islice(self.upcoming(), _LOOK_AHEAD)]
        prompts = sum(self.budget.cost(len(request.token_ids), 0) for request in at_hand)
        return self.budget.for_prompts(
            prompts, len(self.running) - len(self._readers), self._context
        )

    def _prompts(self) -> Iterator[Request]:
        """Running requests with a prompt to read, then new ones, admitted only when asked for."""
        yield from [request for request in self._readers if not request.awaits_edit]
        while self.waiting and len(self.running) < self.limits.max_running:
            request = self._isolated or next(iter(self.waiting))
            if request not in self.waiting or not self.kv.admit(request, len(self.running)):
                return
            del self.waiting[request]
            self.running[request] = self._readers[request] = None
            if request.started_s is None:
                request.started_s = self._clock()
            if not request.awaits_edit:
                yield request

    def _send_back(self, request: Request) -> None:
        self._release(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _release(self, request: Request) -> None:
        for requests in (self.running, self._readers, self._ready):
            requests.pop(request, None)
        self.kv.release(request)
        request.drafts, request.num_sent = [], 0
        request.generation += 1
