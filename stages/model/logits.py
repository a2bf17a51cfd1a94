"""From rows of the residual stream to samples."""

from collections.abc import Sequence

from stages.model.weights import Weights
from stages.model.workspace import Workspace
from stages.step import Pick, Sample


class Logits:
    """Logits are wide, so it takes `max_rows` at a time. Make it after the layers are recorded."""

    def __init__(self, work: Workspace, weights: Weights, max_rows: int) -> None:
        kernels, model = work.kernels, work.model
        self._work, self._weights, self._max_rows = work, weights, max_rows
        self._batch = kernels.batch(max_rows)
        self._picked = kernels.buffer(max_rows, model.hidden_size)
        self._logits = kernels.buffer(max_rows, model.vocab_size)
        self._run = kernels.record(self._head)
        self._sample = kernels.sampler(self._logits)

    def sample(self, picks: Sequence[Pick], places: dict[int, int] | None = None) -> list[Sample]:
        """`places` says where the picks' rows are, if they have moved."""
        samples = []
        for start in range(0, len(picks), self._max_rows):
            some = picks[start : start + self._max_rows]
            self._batch.select([places[pick.row] if places else pick.row for pick in some])
            self._run()
            samples += self._sample(some)
        return samples

    def _head(self) -> None:
        k, batch, model, picked = self._work.kernels, self._batch, self._work.model, self._picked
        k.gather(batch, self._work.x, out=picked)
        if model.has_input_norms:
            k.norm(batch, picked, self._weights.final_norm, model.norm_eps, out=picked)
        k.linear(batch, picked, self._weights.head, out=self._logits, scale=model.logit_scale)
        if model.logit_cap is not None:
            k.cap(batch, self._logits, model.logit_cap)
