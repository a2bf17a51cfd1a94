"""A request as the scheduler sees it: integers and lists."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from coordinator.scheduler.block_pool import block_key, root_key
from stages.step import BLOCK_SIZE, KVRange, LogitsEdit, Pick, Sample, block_table


class Transfer(NamedTuple):
    """KV that the prefill side computes for a prompt."""

    number: int
    first_block: int  # those before were in the prefix cache
    stop: int  # the position after its last token


@dataclass(slots=True)
class Holding:
    """The memory that a running request uses. Only `KVManager` changes it."""

    blocks: "array[int]" = field(default_factory=block_table)
    num_published: int = 0  # leading blocks that the cache has been offered
    window_blocks: "array[int]" = field(default_factory=block_table)
    first_window: int = 0  # those before have been let go
    num_window_published: int = 0
    state: int | None = None
    snapshot: list[int] = field(default_factory=list)  # the slot that its first span starts from
    pauses: list[int] = field(default_factory=list)  # where a chunk must end, for a snapshot
    reply_key: bytes = b""

    def kv_range(self, first: int, stop: int) -> KVRange:
        first_window = max(first, self.first_window)
        window_blocks = self.window_blocks[first_window:stop]
        return KVRange(first, self.blocks[first:stop], first_window, window_blocks)


@dataclass(eq=False)
class Request:
    token_ids: list[int]  # the tokens known: the prompt, then those sampled
    max_length: int  # it ends at this many tokens
    pick: Pick = field(default_factory=lambda: Pick(row=0))  # how its tokens are sampled
    uniform_at: Callable[[int], float] = lambda position: 0.0
    stop_token_ids: frozenset[int] = frozenset()
    scores_prompt: bool = False
    rope_switch: int | None = None  # past this length, all its KV uses RoPE variant 1
    # From the tokens known to the next one's logits edit. It may be asked twice, and never raises.
    steer: Callable[[list[int]], LogitsEdit | None] | None = None
    is_for_kv: bool = False  # it is computed although it asks for no token
    cache_salt: bytes = b""  # it shares cached KV only with requests that have the same
    awaits_mask: bool = False  # its grammar's next mask is being computed, so it is passed over

    # The rest belongs to the scheduler.
    num_prompt: int = field(init=False)
    rope_variant: int = 0
    num_sent: int = 0
    drafts: list[int] = field(default_factory=list)  # guesses that were sent after `token_ids`
    num_scored: int = 0  # prompt tokens whose log-probability has come back
    num_cached: int | None = None  # prompt tokens found in the cache, once admitted
    generation: int = 0  # rises at every rewind; results from an older one are dropped
    started_s: float | None = None
    held: Holding = field(default_factory=Holding)
    transfer: Transfer | None = None  # it has arrived, and waits to be imported
    finish_reason: str | None = None
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt = len(self.token_ids)
        self.update_rope_variant()

    def for_kv(self, count: int) -> "Request":
        """A request that only computes the KV of this one's first tokens."""
        switch = 0 if self.rope_variant else None
        token_ids, salt = [*self.token_ids[:count], 0], self.cache_salt
        return Request(token_ids, count + 1, rope_switch=switch, is_for_kv=True, cache_salt=salt)

    def update_rope_variant(self) -> bool:
        """Whether it changed, which makes all of the sequence's KV stale."""
        if self.rope_variant or self.rope_switch is None or len(self.token_ids) <= self.rope_switch:
            return False
        self.rope_variant, self._keys = 1, []
        return True

    @property
    def num_unsent(self) -> int:
        """The gap that Steps close. A sequence's very last token is never fed back."""
        return max(0, min(len(self.token_ids), self.max_length - 1) - self.num_sent)

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and self.num_scored < self.num_prompt - 1

    @property
    def needs_computing(self) -> bool:
        """A new request that wants no token, score or KV is finished as it is."""
        return self.max_length > self.num_prompt or self.is_scoring or self.is_for_kv

    @property
    def progress(self) -> int:
        """Rises with every answer that it gets."""
        return len(self.token_ids) + self.num_scored

    def block_keys(self, start: int, stop: int) -> Iterator[bytes]:
        for index in range(start, stop):
            while len(self._keys) <= index:
                first = len(self._keys) * BLOCK_SIZE
                parent = (
                    self._keys[-1] if self._keys else root_key(self.rope_variant, self.cache_salt)
                )
                self._keys.append(block_key(parent, self.token_ids[first : first + BLOCK_SIZE]))
            yield self._keys[index]

    def tokens(self, start: int, stop: int) -> list[int]:
        """Known ones, then drafts."""
        num_known = len(self.token_ids)
        if stop <= num_known:
            return self.token_ids[start:stop]
        return self.token_ids[start:] + self.drafts[max(0, start - num_known) : stop - num_known]

    def picks(self, first_row: int, start: int, stop: int) -> list[Pick]:
        """What is wanted from positions start to stop, whose first lands on `first_row`."""
        if start + 1 == stop == len(self.token_ids):  # one token of a stream, the usual case
            return [self._pick(first_row, stop)]
        picks, shift = [], first_row - start
        if self.is_scoring:
            for position in range(max(start, self.num_scored), min(stop, self.num_prompt - 1)):
                target, num_top = self.token_ids[position + 1], self.pick.num_top
                picks.append(Pick(position + shift, 0.0, target, logprobs=True, num_top=num_top))
        sampled = range(max(start, len(self.token_ids) - 1), stop)
        return picks + [self._pick(position + shift, position + 1) for position in sampled]

    def _pick(self, row: int, position: int) -> Pick:
        """Samples the token at this position."""
        logits_edit = self.steer(self.token_ids) if self.steer else self.pick.logits_edit
        uniform = self.uniform_at(position) if self.pick.temperature else 0.0
        return tuple.__new__(
            Pick, (row, uniform, *self.pick[2:-1], logits_edit)
        )  # Pick() is slower

    def accept(self, sample: Sample) -> None:
        """Take the answer to the oldest pick that is outstanding."""
        if sample.token_id is None:
            self.finish_reason = "error"
        elif self.scores_prompt and self.is_scoring:
            self.num_scored += 1
        else:
            self.token_ids.append(sample.token_id)
            if sample.token_id in self.stop_token_ids:
                self.finish_reason = "stop"
        if len(self.token_ids) >= self.max_length and not (self.finish_reason or self.is_scoring):
            self.finish_reason = "length"
