"""One sequence's run of guesses. Each guess is the next one's input."""

import math
from dataclasses import dataclass, field

import numpy as np

from stages.step import BLOCK_SIZE, Capacity, Pick, Sample, Span, block_table, blocks_for

_LEAST_CHANCE = 0.15  # that all its guesses so far are right, as the head sees it


@dataclass(eq=False)
class Chain:
    """It writes its KV past the span's end, where the true tokens will replace it."""

    after: Span  # it ends with the token that was sampled from
    pick: Pick
    token_id: int  # the latest: the one sampled, and then each guess
    hidden: np.ndarray  # the row before that token
    guesses: list[tuple[int, float]] = field(default_factory=list)

    def span(self, spare: Capacity) -> Span:
        """Of its latest token. `spare` names a page of each pool that is this chain's alone."""
        after = self.after
        start = after.start + len(after.token_ids) + len(self.guesses)
        count, tables = blocks_for(start + 1), []
        for own, page in zip((after.blocks, after.window_blocks), spare):
            tables.append((block_table(own) + block_table([page]))[:count])
        slots = (spare.num_slots if self.guesses else after.slots[1], spare.num_slots)
        return Span([self.token_id], start, tables[0], after.rope_variant, tables[1], slots)

    def pick_at(self, row: int) -> Pick:
        """With the number that the true token will be drawn by, the two agree more often."""
        uniforms = self.pick.guess_uniforms[len(self.guesses) :]
        own = self.pick._replace(logprobs=True, num_top=0, logits_edit=None)
        return own._replace(row=row, uniform=uniforms[0] if uniforms else 0.0)

    def extend(self, sample: Sample) -> bool:
        """Whether it should go on. One spare block holds no more than BLOCK_SIZE guesses."""
        if sample.token_id is None or sample.logprob is None:
            return False
        self.token_id = sample.token_id
        self.guesses.append((sample.token_id, math.exp(sample.logprob)))
        is_sure = math.prod(chance for _, chance in self.guesses) >= _LEAST_CHANCE
        return is_sure and len(self.guesses) < min(self.pick.num_guesses, BLOCK_SIZE)
