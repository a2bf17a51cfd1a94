"""One request's penalties, bias and grammar, turned into each position's Steering."""

from array import array
from collections import Counter
from collections.abc import Collection
from math import inf

from coordinator.grammars import Matcher
from coordinator.sampling import Sampling
from stages.step import Steering


class Steerer:
    """It reads each token once, so being asked again after a replay changes nothing."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        matcher: Matcher | None,
        suppressed: Collection[int] = (),
    ) -> None:
        self.error: str | None = None  # why the grammar allows no token
        self._sampling, self._matcher = sampling, matcher
        self._num_read = len(prompt)
        self._counts: Counter[int] = Counter()  # in the reply
        self._places: dict[int, int] = {}  # of each token in the three arrays
        self._token_ids, self._penalties, self._offsets = array("i"), array("f"), array("f")
        self._bias = (sampling.logit_bias or {}) | dict.fromkeys(suppressed, -inf)
        self._mask = b""
        for token_id in self._bias:
            self._place(token_id)
        if sampling.repetition_penalty != 1:
            for token_id in dict.fromkeys(prompt):
                self._penalties[self._place(token_id)] = sampling.repetition_penalty
        self._advance([])

    @classmethod
    def if_needed(
        cls,
        prompt: list[int],
        sampling: Sampling,
        matcher: Matcher | None,
        suppressed: Collection[int] = (),
    ) -> "Steerer | None":
        is_needed = matcher is not None or sampling.logit_bias or _has_penalties(sampling)
        return cls(prompt, sampling, matcher, suppressed) if is_needed else None

    def __call__(self, token_ids: list[int]) -> Steering:
        new, self._num_read = token_ids[self._num_read :], len(token_ids)
        if new:
            self._advance(new)
        changes = (bytes(self._token_ids), bytes(self._penalties), bytes(self._offsets))
        return Steering(*changes, self._mask)

    def _advance(self, new: list[int]) -> None:
        sampling = self._sampling
        for token_id in new if _has_penalties(sampling) else ():
            self._counts[token_id] += 1
            place = self._place(token_id)
            fine = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token_id]
            self._penalties[place] = sampling.repetition_penalty
            self._offsets[place] = self._bias.get(token_id, 0.0) - fine
        if self._matcher is not None:
            self._mask = self._matcher.advance(new)
            if reason := self._matcher.error:  # the empty mask fails this request alone
                self.error = f"The reply's grammar cannot go on: {reason}. Simplify the schema."

    def _place(self, token_id: int) -> int:
        if token_id not in self._places:
            self._places[token_id] = len(self._token_ids)
            self._token_ids.append(token_id)
            self._penalties.append(1.0)
            self._offsets.append(self._bias.get(token_id, 0.0))
        return self._places[token_id]


def suppressing(token_ids: Collection[int]) -> Steering | None:
    """The same at every position, so unlike a Steerer it allows drafts."""
    return Steerer([], Sampling(), None, token_ids)([]) if token_ids else None


def _has_penalties(sampling: Sampling) -> bool:
    fines = (sampling.presence_penalty, sampling.frequency_penalty)
    return any(fines) or sampling.repetition_penalty != 1
