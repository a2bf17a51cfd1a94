"""Learns how long a Step takes on each stage, from the timings that Steps bring back."""

from collections.abc import Sequence

import numpy as np

from coordinator.scheduler.step_size import StepSize

_FIT_EVERY = 16  # Steps, but each of the first so many
_KEPT = 0.995  # of the past, at each Step
_PULL = 0.005  # towards the first guess, in Steps' worth


class CostModel:
    """Least squares on relative errors, so that a Step that was held up counts for little.

    Only the proportions of the first guess matter. They decide what the timings cannot tell apart.
    The fit is in logarithms, so rates stay positive and a guess may be far off.
    """

    def __init__(self, guess: StepSize, num_stages: int) -> None:
        self.rates = guess  # of the slowest stage
        self._guess = np.array(guess) + 1e-30
        self._pending: list[tuple[StepSize, Sequence[float]]] = []
        self._num_seen = 0
        self._products = np.zeros((num_stages, len(guess), len(guess)))
        self._sums = np.zeros((num_stages, len(guess)))
        self._logs: np.ndarray | None = None  # of each stage's rates over the guess
        self._pull = _PULL * (np.eye(len(guess)) - 1 / len(guess))

    def add(self, size: StepSize, seconds: Sequence[float]) -> None:
        self._pending.append((size, seconds))
        self._num_seen += 1
        if len(self._pending) == _FIT_EVERY or self._num_seen <= _FIT_EVERY:
            self._fit()

    def _fit(self) -> None:
        sizes, seconds = map(np.array, zip(*self._pending))
        kept, self._pending = _KEPT ** len(sizes), []
        rows = sizes * self._guess / np.maximum(seconds.T[:, :, None], 1e-7)  # [stage, Step, term]
        self._products = kept * self._products + rows.transpose(0, 2, 1) @ rows
        self._sums = kept * self._sums + rows.sum(axis=1)
        if self._logs is None:
            scales = self._sums.sum(axis=1) / self._products.sum(axis=(1, 2))
            self._logs = np.log(scales)[:, None].repeat(len(self._guess), axis=1)
        for _ in range(4 if self._num_seen <= 4 * _FIT_EVERY else 1):
            self._logs += np.clip(self._correction(self._logs[:, :, None]), -1, 1)
        rates = np.exp(self._logs) * self._guess
        self.rates = StepSize(*rates[np.argmax(rates @ sizes.sum(axis=0))].tolist())

    def _correction(self, logs: np.ndarray) -> np.ndarray:
        """One Gauss-Newton step."""
        factors = np.exp(logs)
        slope = factors * (self._sums[:, :, None] - self._products @ factors) - self._pull @ logs
        curve = factors * self._products * factors.transpose(0, 2, 1) + self._pull + 1e-9
        return np.linalg.solve(curve, slope)[:, :, 0]
