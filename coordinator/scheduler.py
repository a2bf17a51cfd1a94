"""Decides what goes into each Step.

There is one rule. Each request has tokens known and tokens sent, and each Step spends a budget
closing that gap. Prefill, decode, and replay after a preemption or a lost Step are all that rule.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from coordinator.block_pool import BlockPool
from coordinator.request import Request
from stages.step import BLOCK_SIZE, Pick, Sample, Span, blocks_for


@dataclass(frozen=True)
class Limits:
    num_parallel: int  # Steps that the pipeline computes at once; decodes form this many groups
    max_in_flight: int
    max_running: int
    chunk: int  # prompt tokens in one Step
    budget: float  # what those may cost
    prefix_cache: bool = True


class _Share(NamedTuple):
    """One request's part in a Step that is in flight."""

    request: Request
    generation: int
    stop: int  # the position after its last token
    num_picks: int


class _Flight(NamedTuple):
    shares: list[_Share]
    has_decodes: bool


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        cost: Callable[[int, int], float],  # of so many tokens, from this position on
        clock: Callable[[], float],
    ) -> None:
        self.pool, self._limits, self._cost, self._clock = pool, limits, cost, clock
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first; each holds blocks
        self.num_generated = self.num_preemptions = 0
        self._flights: deque[_Flight] = deque()
        self._turn = 0

    def add(self, request: Request) -> None:
        assert blocks_for(request.max_length - 1) <= self.pool.num_blocks and request.num_unsent
        self.waiting.append(request)

    def remove(self, request: Request) -> None:
        """Finish or cancel. The stages need no message: whatever comes back is dropped."""
        if request.blocks:
            self._rewind(request)
        elif request in self.waiting:
            self.waiting.remove(request)

    def restart(self) -> None:
        """Forget all KV and every Step in flight. The known tokens will be sent again."""
        self._flights.clear()
        while self.running:
            self._send_back(self.running[-1])
        self.pool.forget()

    def oldest_in_flight(self) -> list[Request]:
        return [share.request for share in self._flights[0].shares] if self._flights else []

    def plan(self) -> tuple[list[Span], list[Pick]] | None:
        """The next Step's work, or None if nothing should be sent until one comes back."""
        if len(self._flights) >= self._limits.max_in_flight:
            return None
        decodes = self._choose_decodes()
        grants = [(request, 1) for request in decodes] + self._choose_chunks()
        if not grants:
            return None
        self._turn += 1
        spans, shares, num_rows = [], [], 0
        picks: list[Pick] = []
        for request, count in grants:
            start, stop = request.num_sent, request.num_sent + count
            own_picks = request.picks(num_rows, start, stop)
            blocks = request.blocks[: blocks_for(stop)]
            spans.append(Span(request.token_ids[start:stop], start, blocks, request.rope_variant))
            shares.append(_Share(request, request.generation, stop, len(own_picks)))
            picks += own_picks
            request.num_sent, request.last_turn = stop, self._turn
            num_rows += count
        self._flights.append(_Flight(shares, bool(decodes)))
        return spans, picks

    def record(self, samples: Sequence[Sample]) -> list[tuple[Request, list[Sample]]]:
        """Take the oldest Step's answers, and return those that still count, by request."""
        news, answers = [], iter(samples)
        for request, generation, stop, num_picks in self._flights.popleft().shares:
            own = list(islice(answers, num_picks))
            if generation != request.generation:
                continue
            for count, sample in enumerate(own, 1):
                self.num_generated += not request.is_scoring
                request.accept(sample)
                if request.finish_reason:
                    del own[count:]
                    break
            if self._limits.prefix_cache and request.finish_reason != "error":
                self._publish(request, stop // BLOCK_SIZE)
            if request.finish_reason:
                self.remove(request)
            elif request.update_rope_variant():
                self._send_back(request)
            if own:
                news.append((request, own))
        return news

    def _choose_decodes(self) -> list[Request]:
        """An even share of the streams, so that every stage has a group of them to work on.

        More groups than stages would only read the weights more often.
        """
        num_groups = self._limits.num_parallel
        if sum(flight.has_decodes for flight in self._flights) >= num_groups:
            return []
        streams = [request for request in self.running if _is_decoding(request)]
        ready = [request for request in streams if request.num_unsent]
        ready.sort(key=lambda request: request.last_turn)
        chosen = ready[: -(-len(streams) // num_groups)]
        for request in chosen:
            if request.blocks and len(request.blocks) * BLOCK_SIZE == request.num_sent:
                self._grow(request)
        return [request for request in chosen if request.blocks]  # the rest were preempted

    def _grow(self, request: Request) -> None:
        while not self.pool.num_free:
            newest = self.running[-1]
            self._send_back(newest)
            self.num_preemptions += 1
            if newest is request:
                return
        request.blocks.append(self.pool.take())

    def _choose_chunks(self) -> list[tuple[Request, int]]:
        """Spend the budget on prompts, oldest first. A chunk does not wait for the one before."""
        grants: list[tuple[Request, int]] = []
        budget, num_left = self._limits.budget, self._limits.chunk
        for request in self._readers():
            most = min(request.num_unsent, num_left)
            count = max(self._affordable(most, request.num_sent, budget), not grants)
            if count:
                grants.append((request, count))
            budget -= self._cost(count, request.num_sent)
            num_left -= count
            if count < request.num_unsent or not num_left:
                break
        return grants

    def _affordable(self, most: int, start: int, budget: float) -> int:
        return bisect_right(range(1, most + 1), budget, key=lambda n: self._cost(n, start))

    def _readers(self) -> Iterator[Request]:
        """Running requests with a prompt to read, then new ones, admitted only when asked for."""
        yield from [r for r in self.running if r.num_unsent and not _is_decoding(r)]
        while self.waiting and len(self.running) < self._limits.max_running:
            if not self._admit(self.waiting[0]):
                return
            self.running.append(self.waiting.popleft())
            yield self.running[-1]

    def _admit(self, request: Request) -> bool:
        """Give it blocks for every token it knows, so that it cannot stall halfway."""
        hits = []
        if self._limits.prefix_cache and not request.is_scoring:
            # The last token is always computed, because its logits are needed.
            hits = self.pool.find(request.block_keys(0, (len(request.token_ids) - 1) // BLOCK_SIZE))
        num_new = blocks_for(request.num_unsent) - len(hits)
        headroom = len(self.running)  # so that it is not preempted as soon as the others grow
        if num_new + self.pool.count_idle(hits) + headroom > self.pool.num_free:
            return False
        self.pool.share(hits)
        request.blocks = hits + [self.pool.take() for _ in range(num_new)]
        request.num_sent, request.num_published = len(hits) * BLOCK_SIZE, len(hits)
        if request.started_s is None:
            request.started_s, request.num_cached = self._clock(), request.num_sent
        return True

    def _publish(self, request: Request, num_full: int) -> None:
        for key in request.block_keys(request.num_published, num_full):
            self.pool.publish(request.blocks[request.num_published], key)
            request.num_published += 1

    def _send_back(self, request: Request) -> None:
        self._rewind(request)
        self.waiting.appendleft(request)

    def _rewind(self, request: Request) -> None:
        self.running.remove(request)
        self.pool.release(request.blocks)
        request.blocks, request.num_sent = [], 0
        request.generation += 1


def _is_decoding(request: Request) -> bool:
    """Everything is sent but the token sampled last."""
    return request.num_sent >= max(request.num_prompt, len(request.token_ids) - 1)
