"""The memory that csrc/recurrence.h works on."""

import numpy as np

from stages.kernels.cpu.library import Struct
from stages.kernels.cpu.memory import zeros
from stages.model.spec import Recurrence

_STRIP = 32


class CpuRuns(Struct):
    """`StateRuns` in csrc/recurrence.h."""

    def __init__(self, max_rows: int) -> None:
        self._each = np.zeros((max_rows, 3), np.int32)
        super().__init__(0, max_rows, self._each)

    def load(self, runs: np.ndarray) -> None:
        self._each[: len(runs)] = runs
        self.words[0] = len(runs)


def make_states(recurrence: Recurrence, count: int) -> np.ndarray:
    """Each matrix is padded to whole strips, and each slot to whole cache lines."""
    padding = recurrence.num_heads * recurrence.head_size * (-recurrence.value_size % _STRIP)
    size = recurrence.state_size + padding
    return zeros((count, size + -size % 16), np.float32, huge_pages=True)
