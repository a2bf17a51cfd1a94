"""Adds up the timings that Steps bring back."""

from collections.abc import Sequence

from stages.step import Timing


class Meter:
    def __init__(self, num_stages: int) -> None:
        self.num_steps = 0
        self.busy_s = [0.0] * num_stages
        self._hops_s = [0.0] * num_stages
        self._num_hops = [0] * num_stages
        self._free_since_s = [0.0] * num_stages

    def add(self, sent_s: float, timings: Sequence[Timing]) -> None:
        self.num_steps += 1
        for index, (began_s, ended_s) in enumerate(timings):
            self.busy_s[index] += ended_s - began_s
            if self._free_since_s[index] <= sent_s:  # otherwise the Step also stood in a queue
                self._hops_s[index] += max(0.0, began_s - sent_s)
                self._num_hops[index] += 1
            self._free_since_s[index] = sent_s = ended_s

    def hop_s(self, index: int) -> float:
        return self._hops_s[index] / max(1, self._num_hops[index])
