"""Sizes Steps in seconds, so that they take equally long and no stage waits for another."""

import math
from collections.abc import Sequence

from coordinator.scheduler.cost_model import CostModel
from coordinator.scheduler.step_size import StepSize, more_experts

_LONGEST_GAP = 8  # between a stream's tokens while prompts are read, in usual gaps
_SPREAD = 2  # under size, the prompts at hand are spread over this many trips round the ring
_SPARE_GROUP_AT = 3.5  # a Step of streams still takes this many times as long as an empty one
_SHORT_EVERY = 200  # Steps of equal time do not show what a Step with no prompt costs


class Budget:
    def __init__(
        self,
        guess: StepSize,
        num_parallel: int,
        is_chunk_fixed: bool = False,
        expert_share: float = 1.0,
    ) -> None:
        """A token chooses `expert_share` of a layer's experts."""
        self._guess, self._is_chunk_fixed, self._expert_share = guess, is_chunk_fixed, expert_share
        self.num_parallel = 0
        self.resize(num_parallel)

    def resize(self, num_parallel: int) -> None:
        if num_parallel != self.num_parallel:
            self.costs = CostModel(self._guess, num_parallel)
            self.num_parallel = self.num_groups = num_parallel
            self._slowest_s = self.links_s = 0.0
            self._since_short = _SHORT_EVERY
            self._usual_tokens = 64.0  # in a Step with prompts

    @property
    def max_in_flight(self) -> int:
        """One more than the groups, so that the first stage has a prompt chunk waiting."""
        return self.num_groups + (self.num_parallel > 1)

    def learn(
        self, size: StepSize, seconds: Sequence[float], links_s: float, num_running: int
    ) -> None:
        """From each stage's time for a Step, and the time that a trip spends on the links."""
        self._since_short = 0 if size.tokens == size.picks else self._since_short + 1
        if self._since_short:
            self._usual_tokens += 0.1 * (size.tokens - self._usual_tokens)
        size = size._replace(experts=more_experts(size.tokens, self._expert_share))
        if self.num_parallel == 1:
            self.costs.add(size, [sum(seconds)])
            return
        self.costs.add(size, seconds)
        self.links_s = links_s
        self._slowest_s += (max(seconds) - self._slowest_s) * (0.05 if self._slowest_s else 1)
        on_links = int(links_s / max(self._slowest_s, 1e-9) + 0.7)  # Steps that no stage has
        num_groups = self.num_parallel + min(on_links, self.num_parallel)
        # A spare group fills the waits that uneven Steps leave, if the streams can afford one.
        size_each = num_running // (num_groups + 1)
        smaller_s = self.decode_s(size_each, 1, 0)
        read_s = self.costs.rates.steps + self._experts_s(size_each)
        self.num_groups = num_groups + (smaller_s >= _SPARE_GROUP_AT * read_s)

    def cost(self, count: int, start: int) -> float:
        """Prompts share the experts that their Step reads, so each token pays the usual part."""
        usual = self._usual_tokens
        return self._span_s(count, start) + count * self._experts_s(usual) / usual

    def decode_s(self, num_streams: int, count: int, context: int) -> float:
        """A Step in which each stream has so many tokens, all sampled."""
        rates = self.costs.rates
        own_s = self._span_s(count, context) + count * rates.picks
        return rates.steps + num_streams * own_s + self._experts_s(num_streams * count)

    def _span_s(self, count: int, start: int) -> float:
        rates = self.costs.rates
        return count * (rates.tokens + rates.pairs * (start + count / 2)) + rates.keys * start

    def _experts_s(self, count: float) -> float:
        return self.costs.rates.experts * more_experts(count, self._expert_share)

    def rewind_s(self, count: float, context: int) -> float:
        """What a snapshot takes, and reading so many tokens again from it."""
        rates = self.costs.rates
        return rates.copies + count * (rates.tokens + rates.pairs * context)

    def for_prompts(self, prompts: float, num_streams: int, context: int) -> float:
        if self._is_chunk_fixed or not (num_streams or self.num_parallel > 1):
            return math.inf
        if self._since_short >= _SHORT_EVERY:
            self._since_short = 0
            return 0
        # Each Step pays to read the weights, and the last one keeps the other stages waiting.
        fixed_s, budget = self.costs.rates.steps, math.inf
        if self.num_parallel > 1:
            budget = max(2 * fixed_s, math.sqrt(prompts * fixed_s / (self.num_parallel - 1)))
        if num_streams:
            usual_s = self.decode_s(-(-num_streams // self.num_groups), 1, context)
            longest_s = usual_s * _LONGEST_GAP * self.num_parallel / self.max_in_flight
            budget = min(budget, longest_s - usual_s)
        if num_streams >= self.num_groups > 1:  # one long Step would leave a gap behind it
            budget = min(budget, max(prompts / (_SPREAD * self.num_groups), fixed_s / 8))
        return budget
