"""A request as the scheduler sees it. It is plain data, so any core can go on from its tokens."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import NamedTuple

from coordinator.scheduler.block_pool import Missing, block_key, root_key
from stages.step import BLOCK_SIZE, LogitsEdit, Pick, Sample, block_table
from stages.store.messages import Route, Tier

Guess = tuple[int, int]  # a token, and its kind, which says who made it and how surely
_SURE_FROM = (0.3, 0.6, 0.9)  # the probability for each level of sureness but the first


def mix(seed: int, salt: object) -> int:
    """64 random bits. They are a pure function, so there is no random state to lose."""
    digest = hashlib.blake2b(f"{seed:x} {salt}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def sureness_of(probability: float) -> int:
    return bisect_right(_SURE_FROM, probability)


class Guesses(NamedTuple):
    """What a draft model or a multi-token head expects, from some position on."""

    first: int = 0
    # Each with its sureness, or with None if another drafter guessed it, and this one went on.
    tokens: Sequence[tuple[int, int | None]] = ()
    has_ended: bool = False  # no more will come


class Order(NamedTuple):
    """Asks a draft model for guesses, after a request's first tokens and then a tail."""

    num_known: int
    tail: Sequence[int]
    num_guesses: int


class EditedGuess(NamedTuple):
    guess: Guess
    edit: LogitsEdit  # for the position after it


class Hit(NamedTuple):
    """A sequence's leading tokens that were not computed again."""

    num_tokens: int = 0
    num_pooled: int = 0  # the first of those, which were in the prefix cache
    tier: Tier = Tier.POOL  # where the others were


@dataclass(eq=False)
class Transfer:
    """KV that the prefill side computes for a prompt."""

    number: int
    stop: int  # the position after its last token
    indices: tuple[range, range, range]  # by pool, the blocks whose keys its pages have
    routes: tuple[Route, ...]
    has_arrived: bool = False  # a search has found all of it on every decode stage
    hit: Hit = field(default_factory=Hit)  # the prefill side's, set before it computes the rest


@dataclass
class Export:
    """On the prefill side: how far a request's KV has gone."""

    transfer: Transfer
    next_block: int = 0


class Snapshot(NamedTuple):
    """A slot with a sequence's state after so many tokens."""

    position: int
    slot: int


@dataclass(slots=True)
class Rolling:
    """A cached snapshot that its request replaces as it goes on."""

    key: bytes
    position: int
    is_lasting: bool
    step: int | None = None  # once it is back, every stage has sealed this and the blocks before


@dataclass(slots=True)
class Holding:
    """The KV that a running request uses. Only the KV and slot managers change it."""

    blocks: "array[int]" = field(default_factory=block_table)
    num_published: int = 0  # leading blocks that the cache has been offered
    window_blocks: "array[int]" = field(default_factory=block_table)
    first_window: int = 0  # those before have been let go
    num_window_published: int = 0
    slot: int | None = None
    origin: int | None = None  # the cached slot that its first span starts from
    snapshots: list[Snapshot] = field(default_factory=list)  # to go back to, the oldest first
    pauses: list[int] = field(default_factory=list)  # where a chunk must end, for a snapshot
    rolling: list[Rolling] = field(default_factory=list)  # the oldest first
    missing: Sequence[Sequence[Missing]] = ()  # by pool, until the store has filled them
    promised: list[bytes] = field(default_factory=list)  # the keys of the prompt that it computes


@dataclass(eq=False)
class Request:
    token_ids: list[int]  # the tokens known: the prompt, then those sampled
    max_length: int  # it ends at this many tokens
    pick: Pick = field(default_factory=lambda: Pick(row=0))  # how its tokens are sampled
    seed: int = 0
    uniforms: Sequence[float] = ()  # one for each token of the reply, in place of the seed's
    stop_token_ids: frozenset[int] = frozenset()
    scores_prompt: bool = False
    num_prompt_top: int = 0  # alternatives that each score comes with
    rope_switch: int | None = None  # past this length, all its KV uses RoPE variant 1
    is_edited: bool = False  # each of its positions needs a logits edit of its own
    is_for_kv: bool = False  # it is computed although it asks for no token
    cache_salt: bytes = b""  # it shares cached KV only with requests that have the same
    priority: int = 0  # lower goes first
    num_guesses: int = 0  # that a multi-token head is asked for, with each token
    export: Export | None = None
    id: int = field(default_factory=count().__next__)

    # The rest belongs to the scheduler.
    num_prompt: int = field(init=False)
    awaits_edit: bool = field(init=False)  # then it is not ready, and is passed over
    edited: list[EditedGuess] = field(default_factory=list)  # after `token_ids`: its drafts first
    unedited: Sequence[Guess] = ()  # what the drafter last expected after those
    num_foreseen: int = 0  # of its tokens, those that were in `edited` when they came
    guesses: Guesses = field(default_factory=Guesses)
    order: Order | None = None
    due_s: float | None = None  # its next Step waits for guesses until then
    rope_variant: int = 0
    num_sent: int = 0
    drafts: list[int] = field(default_factory=list)  # guesses that were sent after `token_ids`
    num_scored: int = 0  # prompt tokens whose log-probability has come back
    num_cached: int | None = None  # prompt tokens found in the cache, once admitted
    generation: int = 0  # rises at every rewind; results from an older one are dropped
    num_yields: int = 0  # times that it was preempted for a lower priority
    num_leaders: int = 0  # requests that it has waited for, to share their prefix
    has_searched: bool = False  # the store, since it was last admitted
    num_stored: int = 0  # its leading blocks that were found
    num_failed_loads: int = 0  # in a row
    num_broken_jobs: int = 0  # searches and loads in a row that the end of an epoch cut short
    is_interrupted: bool = False  # a failure or a move took its KV, and it has yet to go on
    started_s: float | None = None
    held: Holding = field(default_factory=Holding)
    transfer: Transfer | None = None  # until it is loaded, or given up
    finish_reason: str | None = None
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt, self.awaits_edit = len(self.token_ids), self.is_edited
        self.update_rope_variant()

    def for_kv(self, length: int) -> "Request":
        """A request that only computes the KV of this one's first tokens."""
        switch = 0 if self.rope_variant else None
        token_ids, salt = [*self.token_ids[:length], 0], self.cache_salt
        own = Request(token_ids, length + 1, rope_switch=switch, is_for_kv=True, cache_salt=salt)
        own.priority = self.priority
        return own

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
    def drafted_length(self) -> int:
        """Its tokens and its drafts."""
        return len(self.token_ids) + len(self.drafts)

    @property
    def is_held_up(self) -> bool:
        """It is passed over, although it may have tokens to send."""
        return self.awaits_edit or bool(self.held.missing)

    @property
    def is_scoring(self) -> bool:
        return self.scores_prompt and self.num_scored < self.num_prompt - 1

    @property
    def needs_computing(self) -> bool:
        """A new request that wants no token, score or KV is finished as it is."""
        return self.max_length > self.num_prompt or self.is_scoring or self.is_for_kv

    def block_keys(self, start: int, stop: int) -> Iterator[bytes]:
        for index in range(start, stop):
            while len(self._keys) <= index:
                first = len(self._keys) * BLOCK_SIZE
                parent = (
                    self._keys[-1] if self._keys else root_key(self.rope_variant, self.cache_salt)
                )
                self._keys.append(block_key(parent, self.token_ids[first : first + BLOCK_SIZE]))
            yield self._keys[index]

    def keys_to(self, position: int, first: int = 0) -> list[bytes]:
        """Of its blocks up to there. One that is not full has a key too, which no cache has."""
        count = position // BLOCK_SIZE
        keys = [*self.block_keys(first, count)]
        if rest := self.token_ids[max(first, count) * BLOCK_SIZE : position]:
            root = root_key(self.rope_variant, self.cache_salt)
            keys.append(block_key(self.key_at(count * BLOCK_SIZE) if count else root, rest))
        return keys

    def key_at(self, position: int) -> bytes:
        """Of the block that ends there."""
        (key,) = self.block_keys(position // BLOCK_SIZE - 1, position // BLOCK_SIZE)
        return key

    def tokens(self, start: int, stop: int) -> list[int]:
        """Known ones, then drafts."""
        num_known = len(self.token_ids)
        if stop <= num_known:
            return self.token_ids[start:stop]
        return self.token_ids[start:] + self.drafts[max(0, start - num_known) : stop - num_known]

    @property
    def edited_tokens(self) -> list[int]:
        return [own.guess[0] for own in self.edited]

    def with_edits(self, drafts: list[int]) -> list[int]:
        """As many of these further drafts as can be sent."""
        pairs = zip(drafts, self.edited_tokens[len(self.drafts) :])
        return [draft for draft, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]

    def given_after(self, chain: Sequence[int]) -> list[Guess]:
        """The given guesses that follow its tokens, its drafts and these, with their sureness."""
        first, guesses, _ = self.guesses
        end = self.drafted_length
        if not 0 <= (count := end + len(chain) - first) < len(guesses):
            return []
        if [*self.tokens(first, end), *chain] != [token_id for token_id, _ in guesses[:count]]:
            return []
        own = takewhile(lambda guess: guess[1] is not None, guesses[count:])
        return [(token_id, sureness or 0) for token_id, sureness in own]

    def picks(self, first_row: int, start: int, stop: int) -> list[Pick]:
        """What is wanted from positions start to stop, whose first lands on `first_row`."""
        if start + 1 == stop == len(self.token_ids):  # one token of a stream, the usual case
            return [self._pick(first_row, stop)]
        picks, shift = [], first_row - start
        if self.is_scoring:
            for position in range(max(start, self.num_scored), min(stop, self.num_prompt - 1)):
                target, num_top = self.token_ids[position + 1], self.num_prompt_top
                picks.append(Pick(position + shift, 0.0, target, logprobs=True, num_top=num_top))
        sampled = range(max(start, len(self.token_ids) - 1), stop)
        return picks + [self._pick(position + shift, position + 1) for position in sampled]

    def _pick(self, row: int, position: int) -> Pick:
        """Samples the token at this position."""
        uniform = self._uniform(position) if self.pick.temperature else 0.0
        pick = tuple.__new__(Pick, (row, uniform, *self.pick[2:]))  # Pick() is slower
        if self.edited and (num_ahead := position - len(self.token_ids)):
            pick = pick._replace(logits_edit=self.edited[num_ahead - 1].edit)
        return self._with_guesses(pick, position) if self.num_guesses else pick

    def _uniform(self, position: int) -> float:
        if self.uniforms:
            return self.uniforms[position - self.num_prompt]
        return (mix(self.seed, position) >> 40) / (1 << 24)

    def _with_guesses(self, pick: Pick, position: int) -> Pick:
        """A sequence's very last token is never a draft."""
        guessed = range(position + 1, min(position + 1 + self.num_guesses, self.max_length - 1))
        uniforms = [*map(self._uniform, guessed)] if pick.temperature else ()
        return pick._replace(num_guesses=len(guessed), guess_uniforms=uniforms)

    def accept(self, sample: Sample) -> None:
        """Take the answer to the oldest pick that is outstanding."""
        if sample.token_id is None:
            self.finish_reason = "error"
        elif self.scores_prompt and self.is_scoring:
            self.num_scored += 1
        else:
            self.token_ids.append(sample.token_id)
            if self.is_edited:
                self._take_edit(sample.token_id)
            if sample.guesses:
                guesses = [(token, sureness_of(p)) for token, p in sample.guesses]
                self.guesses = Guesses(len(self.token_ids), guesses)
            if sample.token_id in self.stop_token_ids:
                self.finish_reason = "stop"
        if len(self.token_ids) >= self.max_length and not (self.finish_reason or self.is_scoring):
            self.finish_reason = "length"

    def _take_edit(self, token_id: int) -> None:
        """If the new token was guessed, the next one's edit is there already."""
        if self.edited and self.edited[0].guess[0] == token_id:
            self.pick = self.pick._replace(logits_edit=self.edited.pop(0).edit)
            self.num_foreseen += 1
        else:
            self.edited, self.awaits_edit = [], True
