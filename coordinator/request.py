"""A request as the scheduler sees it: integers and lists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from coordinator.block_pool import block_key
from stages.step import BLOCK_SIZE, Pick, Sample, Steering


@dataclass(eq=False)
class Request:
    token_ids: list[int]  # the tokens known: the prompt, then those sampled
    max_length: int  # it ends at this many tokens
    pick: Pick = field(default_factory=lambda: Pick(row=0))  # how its tokens are sampled
    uniform_at: Callable[[int], float] = lambda position: 0.0
    stop_token_ids: frozenset[int] = frozenset()
    scores_prompt: bool = False
    rope_switch: int | None = None  # past this length, all its KV uses RoPE variant 1
    # From the tokens known to the next one's steering. It may be asked twice, and never raises.
    steer: Callable[[list[int]], Steering | None] | None = None

    # The rest belongs to the scheduler.
    num_prompt: int = field(init=False)
    rope_variant: int = 0
    num_sent: int = 0
    num_scored: int = 0  # prompt tokens whose log-probability has come back
    num_cached: int | None = None  # prompt tokens found in the cache, once admitted
    generation: int = 0  # rises at every rewind; results from an older one are dropped
    last_turn: int = 0
    started_s: float | None = None
    blocks: list[int] = field(default_factory=list)
    num_published: int = 0  # leading blocks that the cache has been offered
    finish_reason: str | None = None
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt = len(self.token_ids)
        self.update_rope_variant()

    def update_rope_variant(self) -> bool:
        """Whether it changed, which makes all of the sequence's KV stale."""
        if self.rope_variant or self.rope_switch is None or len(self.token_ids) <= self.rope_switch:
            return False
        self.rope_variant, self._keys = 1, []
        return True

    @property
    def num_unsent(self) -> int:
        """The gap that Steps close. A sequence's very last token is never fed back."""
        return min(len(self.token_ids), self.max_length - 1) - self.num_sent

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and self.num_scored < self.num_prompt - 1

    def block_keys(self, start: int, stop: int) -> Iterator[bytes]:
        for index in range(start, stop):
            while len(self._keys) <= index:
                first = len(self._keys) * BLOCK_SIZE
                parent = self._keys[-1] if self._keys else bytes([self.rope_variant])
                self._keys.append(block_key(parent, self.token_ids[first : first + BLOCK_SIZE]))
            yield self._keys[index]

    def picks(self, first_row: int, start: int, stop: int) -> list[Pick]:
        """What is wanted from positions start to stop, whose first lands on `first_row`."""
        picks = []
        if self.is_scoring:
            for position in range(max(start, self.num_scored), min(stop, self.num_prompt - 1)):
                row, target = first_row + position - start, self.token_ids[position + 1]
                picks.append(Pick(row, token_id=target, logprobs=True, num_top=self.pick.num_top))
        if stop == len(self.token_ids):
            steering = self.steer(self.token_ids) if self.steer else None
            row, uniform = first_row + stop - 1 - start, self.uniform_at(stop)
            picks.append(Pick._make((row, uniform, *self.pick[2:-1], steering)))
        return picks

    def accept(self, sample: Sample) -> None:
        """Take the answer to the oldest pick that is outstanding."""
        if sample.token_id is None:
            self.finish_reason = "error"
        elif self.is_scoring:
            self.num_scored += 1
        else:
            self.token_ids.append(sample.token_id)
            if sample.token_id in self.stop_token_ids:
                self.finish_reason = "stop"
        if not (self.finish_reason or self.is_scoring) and len(self.token_ids) >= self.max_length:
            self.finish_reason = "length"
