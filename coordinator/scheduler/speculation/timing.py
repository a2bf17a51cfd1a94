"""How long a run of right guesses takes to check, in Steps of each size."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

_DEEPEST = 8


class DraftSpeed(NamedTuple):
    """Of a draft model."""

    guess_s: float
    token_s: float  # to read one that is known
    is_sharing: bool  # its device is a stage's too, so it should work only while one is idle


class Run(NamedTuple):
    """The rows that a stream could send, and the ring that they would go round."""

    chances: Sequence[float]  # that each row is of use. They fall.
    num_ready: int  # the others' guesses have yet to be made
    num_groups: int  # Steps that can be computed at once
    step_s: Callable[[int], float]  # on a stage, with so many rows
    speed: DraftSpeed | None = None
    first_wait_s: float = 0.0  # before the next guess is begun; negative if there is time to spare

    def wait_s(self, rows: int) -> float:
        """Until a Step of so many could begin."""
        if rows <= self.num_ready or self.speed is None:
            return 0
        return max(0, self.first_wait_s + (rows - self.num_ready) * self.speed.guess_s)

    def soonest(self) -> tuple[int, float]:
        """The Step size that soonest reaches the end of the run, and how long that takes.

        It is the wait for guesses, a trip round the ring, and an interval for each further Step.
        """
        gains = list(accumulate(self.chances))

        def time_s(rows: int) -> float:
            step_s, num_more = self.step_s(rows), gains[-1] / gains[rows - 1] - 1
            interval_s = self._interval_s(rows, step_s)
            return self.wait_s(rows) + self.num_groups * step_s + num_more * interval_s

        best_s, rows = min((time_s(rows), rows) for rows in range(1, len(gains) + 1))
        return rows, best_s

    def _interval_s(self, rows: int, step_s: float) -> float:
        if self.speed is None or len(self.chances) <= self.num_ready:
            return step_s
        # Where Steps do not overlap, each begins with a token that is known.
        guesses_s = (rows - (self.num_groups == 1)) * self.speed.guess_s
        shared_s = guesses_s / self.num_groups if self.speed.is_sharing else 0
        return max(step_s + shared_s, guesses_s)


def best_depth(
    chance: float, trip_s: Callable[[int], float], head_share: float
) -> tuple[int, float]:
    """How many guesses a multi-token head should make, and the time for a token then.

    Each is right with this chance, and holds the sample up by `head_share` of a one-row trip.
    """
    guess_s, gains = head_share * trip_s(1), accumulate(chance**n for n in range(_DEEPEST + 1))
    token_s, depth = min(((trip_s(n + 1) + n * guess_s) / gain, n) for n, gain in enumerate(gains))
    return depth, token_s
