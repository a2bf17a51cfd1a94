"""What `logit_bias` and the penalties do to a reply's logits."""

import copy
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping

import numpy as np

from coordinator.sampling import Sampling
from stages.step import LogitsEdit


class Bias:
    """What is added to some tokens' logits. Any number of replies may share it."""

    def __init__(self, offsets: Mapping[int, float]) -> None:
        token_ids = sorted(offsets)
        self.offsets = offsets
        self.logits_edit = LogitsEdit(
            bytes(array("i", token_ids)),
            bytes(array("f", [1.0]) * len(token_ids)),
            bytes(array("f", map(offsets.__getitem__, token_ids))),
        )


class Penalties:
    """The bias and the penalties of one reply, as the three arrays of a LogitsEdit."""

    def __init__(self, prompt: list[int], sampling: Sampling, bias: Bias) -> None:
        self._sampling, self._bias = sampling, bias.offsets
        biased = np.frombuffer(bias.logits_edit.token_ids, np.int32)
        seen = np.array(prompt if sampling.repetition_penalty != 1 else [], np.int32)
        token_ids = np.union1d(biased, seen)
        penalties, offsets = np.ones_like(token_ids, "f"), np.zeros_like(token_ids, "f")
        penalties[token_ids.searchsorted(seen)] = sampling.repetition_penalty
        offsets[token_ids.searchsorted(biased)] = np.frombuffer(bias.logits_edit.offsets, "f")
        self._token_ids = array("i", token_ids.tobytes())
        self._penalties, self._offsets = (array("f", own.tobytes()) for own in (penalties, offsets))
        self._num_sorted = len(token_ids)
        self._places: dict[int, int] = {}  # of the reply's tokens, in the arrays
        self._counts: Counter[int] = Counter()  # in the reply

    def __copy__(self) -> "Penalties":
        twin = object.__new__(Penalties)
        vars(twin).update(vars(self))
        for name in ("_token_ids", "_penalties", "_offsets", "_places", "_counts"):
            setattr(twin, name, copy.copy(getattr(self, name)))
        return twin

    def add(self, token_id: int) -> None:
        sampling, place = self._sampling, self._place(token_id)
        self._counts[token_id] += 1
        fine = sampling.presence_penalty + sampling.frequency_penalty * self._counts[token_id]
        self._penalties[place] = sampling.repetition_penalty
        self._offsets[place] = self._bias.get(token_id, 0.0) - fine

    @property
    def logits_edit(self) -> LogitsEdit:
        return LogitsEdit(bytes(self._token_ids), bytes(self._penalties), bytes(self._offsets))

    def _place(self, token_id: int) -> int:
        if token_id not in self._places:
            place = bisect_left(self._token_ids, token_id, hi=self._num_sorted)
            if place == self._num_sorted or self._token_ids[place] != token_id:
                place = len(self._token_ids)
                self._token_ids.append(token_id)
                self._penalties.append(1.0)
                self._offsets.append(0.0)
            self._places[token_id] = place
        return self._places[token_id]
