"""Adds up the timings that Steps bring back."""

from collections.abc import Sequence

from stages.step import Timing


class Meter:
    def __init__(self, num_stages: int) -> None:
        self.num_steps = 0
        self.busy_s: list[float] = []
        self.resize(num_stages)

    def resize(self, num_stages: int) -> None:
        """With another number of stages, their figures start again."""
        if num_stages != len(self.busy_s):
            self.busy_s = [0.0] * num_stages
            self.links_s = 0.0  # that a trip round the ring spends between stages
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
        if self.num_steps % 16 == 0:
            count = len(timings)  # the hop back to the coordinator is taken to be like the others
            self.links_s = sum(map(self.hop_s, range(count))) * (count + 1) / count

    def hop_s(self, index: int) -> float:
        return self._hops_s[index] / max(1, self._num_hops[index])
