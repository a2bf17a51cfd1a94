"""The Step: one unit of work, which passes through every stage and returns to the coordinator.

The parts are named tuples so that msgpack writes them with no conversion.
"""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from stages.store.messages import StoreOps

BLOCK_SIZE = 16  # tokens in one KV block
MAX_TOP = 100  # alternatives that one pick may ask for


class Addressing(IntEnum):
    """How a sequence finds its pages. Each way has one pool, which all layers share.

    A page number therefore means the same tokens in every state of the pool, on every stage.
    The values index a `Capacity`.
    """

    BLOCKS = 0  # a page for every BLOCK_SIZE tokens, written only while those are computed
    WINDOW = 1  # the same, but only those of the latest tokens are kept
    SLOT = 2  # one page, which every token overwrites: it can be copied, but not rewound


class Span(NamedTuple):
    """Consecutive tokens of one sequence, and its pages in each pool."""

    token_ids: Sequence[int]
    start: int  # position of the first token
    blocks: Sequence[int]  # covers every position up to the last token
    rope_variant: int = 0
    # The same in the pool of window blocks. Those before the window are 0, and are never read.
    window_blocks: Sequence[int] = ()
    # State in slots goes on from the first, or from zeros at position 0, and is left in the
    # second. A Step makes all such copies first, in the order of its spans.
    slots: tuple[int, int] = (0, 0)
    earlier_ids: Sequence[int] = ()  # the last before `start`, as many as the model looks back at

    @classmethod
    def into(cls, block: int, count: int, start: int = 0) -> "Span":
        """Tokens of no request, all of whose KV falls into one block."""
        table = [block] * blocks_for(start + count)
        return cls([0] * count, start, table, window_blocks=table)


class Capacity(NamedTuple):
    """The pages that every stage has in each pool, in the order of `Addressing`."""

    num_blocks: int
    num_window_blocks: int = 0  # with none, windows use the ordinary blocks
    num_slots: int = 0


class LogitsEdit(NamedTuple):
    """Changes to a row's logits before it is sampled. Log-probabilities are taken without them."""

    token_ids: bytes = b""  # int32, each at most once
    penalties: bytes = b""  # float32, one each: divides a positive logit, multiplies a negative one
    offsets: bytes = b""  # float32, one each: added after that
    mask: bytes = b""  # bit i % 8 of byte i // 8 allows token i; empty allows all


class Pick(NamedTuple):
    """A row of the Step whose logits are wanted, and what to do with them."""

    row: int  # counts the tokens of all spans, in order
    uniform: float = 0.0  # in [0, 1): the only randomness there is
    token_id: int | None = None  # score this token instead of sampling one
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0  # 1 is off
    min_p: float = 0.0
    logprobs: bool = False
    num_top: int = 0  # how many of the likeliest tokens to report
    # The cpu kernels' sampler takes the fields above, in their order.
    num_guesses: int = 0  # the most that a multi-token head should make, after the sampled token
    guess_uniforms: Sequence[float] = ()  # those of their positions, unless it is greedy
    logits_edit: LogitsEdit | None = None


class Sample(NamedTuple):
    """The answer to one Pick."""

    token_id: int | None  # None if the logits were not finite
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    # At the tokens after it, each with the head's probability. In a span with drafts, only the
    # last right row has any.
    guesses: Sequence[tuple[int, float]] = ()


class Timing(NamedTuple):
    """When one stage's device worked on the Step, on its node's monotonic clock."""

    began_s: float
    ended_s: float


class Fault(NamedTuple):
    """Why a Step was not computed. Either kind ends the epoch."""

    message: str  # it follows the name of the stage
    is_gap: bool  # Steps went missing or changed order; otherwise the computation failed
    stage: int = 0


@dataclass(frozen=True)
class Step:
    """Self-contained work."""

    epoch: int
    sequence: int
    spans: Sequence[Span] = ()
    picks: Sequence[Pick] = ()
    hidden: Any = None  # between stages: a float32 array, [rows, hidden width]
    samples: Sequence[Sample] = ()  # after the last stage: one for each pick
    timings: Sequence[Timing] = ()  # one for each stage so far
    fault: Fault | None = None
    pages: Mapping[int, Any] = field(default_factory=dict)  # by state, from `Pages.read`
    store_ops: StoreOps | None = None
    is_trial: bool = False  # its tokens only show that each stage can compute
    is_guessed: bool = False  # it has nothing but drafts, and so may be recalled
    # Then it is no Step of the order, but overtakes those with these numbers, which are stale.
    recalls: Sequence[int] = ()

    @property
    def is_probe(self) -> bool:
        """It has no work, and only checks the order."""
        return not (self.spans or self.store_ops)


def block_table(blocks: Iterable[int] | bytes = b"") -> "array[int]":
    """Block numbers that are copied and sent as bytes, so that a long context costs no more."""
    return array("I", blocks)


def joined_tables(spans: Iterable[Span]) -> "array[int]":
    """Their blocks, end to end."""
    joined = block_table()
    try:
        for span in spans:
            joined.extend(span.blocks)
    except OverflowError:
        raise ValueError(
            f"blocks {min(span.blocks)} to {max(span.blocks)} are out of range"
        ) from None
    return joined


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)
