"""The amounts that a Step's time depends on."""

from collections.abc import Sequence
from typing import NamedTuple

from stages.step import Span


class StepSize(NamedTuple):
    """As rates, each field is the seconds for one of its units."""

    steps: float  # every Step reads the weights
    tokens: float
    pairs: float  # of a token and an earlier one that it reads
    keys: float  # read once for each span
    picks: float
    copies: float = 0  # of a slot, for a snapshot or from one
    experts: float = 0  # read beyond one token's, in units of those

    @classmethod
    def of(cls, spans: Sequence[Span], num_picks: int) -> "StepSize":
        tokens = pairs = keys = copies = 0.0
        for span in spans:
            count, start = len(span.token_ids), span.start
            tokens, pairs, keys = tokens + count, pairs + count * (start + count / 2), keys + start
            copies += span.slots[0] != span.slots[1]
        return cls(1, tokens, pairs, keys, num_picks, copies)


def more_experts(num_tokens: float, share: float) -> float:
    """`StepSize.experts`, if each token chooses this share of the experts at random."""
    return max(0.0, (1 - (1 - share) ** num_tokens) / share - 1)
