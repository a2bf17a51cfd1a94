"""The state slots of a stage's recurrent layers."""

from collections.abc import Mapping, Sequence

import numpy as np

from stages.kernels.interface import Batch, Kernels
from stages.model.spec import Recurrence
from stages.step import Span


class StateSlots:
    """A slot number means the same sequence, or the same snapshot, in every layer."""

    def __init__(
        self, kernels: Kernels, batch: Batch, layers: Mapping[int, Recurrence], count: int
    ) -> None:
        self._kernels, self._count = kernels, count
        self.runs = kernels.runs(batch)
        self.states = {layer: kernels.states(each, count) for layer, each in layers.items()}

    def load(self, spans: Sequence[Span]) -> None:
        """Make each span's target slot hold the state that it goes on from."""
        for span in spans:
            if not all(0 <= slot < self._count for slot in span.states):
                raise ValueError(f"state slots {span.states} are out of range")
        for span in spans:
            source, target = span.states
            if span.start == 0 or source != target:
                for states in self.states.values():
                    self._kernels.copy_state(states, source if span.start else None, target)
        counts = np.array([len(span.token_ids) for span in spans])
        slots = [span.states[1] for span in spans]
        self.runs.load(np.stack([counts.cumsum() - counts, counts, slots], axis=1))
