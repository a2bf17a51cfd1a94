"""The one decoder: a range of layers, and perhaps the embedding or the head."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from stages.kernels.interface import Kernels, KVCache
from stages.model.branches import Branches
from stages.model.spec import ModelSpec, Recurrence
from stages.model.states import StateSlots
from stages.model.weights import Weights
from stages.step import Pick, Sample, Span
from stages.tensors.weight_types import WeightType


class Decoder:
    """Owns a stage's KV shard, its state slots and its buffers, which are all allocated once."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        kv_type: WeightType,
        num_blocks: int,
        max_rows: int,
        num_window_blocks: int = 0,
        num_states: int = 0,
    ) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        self.hidden_width = spec.hidden_width
        self._batch = self._window_batch = kernels.batch(max_rows)
        self.kv: dict[int, KVCache] = {}  # of the layers that store their own
        recurrent = {}
        for layer in weights.layers:
            attention = spec.attention[layer]
            if isinstance(attention, Recurrence):
                recurrent[layer] = attention
            elif attention.kv_source is None:
                is_sliding = bool(num_window_blocks and attention.window)
                if is_sliding and self._window_batch is self._batch:
                    self._window_batch = kernels.batch(max_rows)
                count = num_window_blocks if is_sliding else num_blocks
                self.kv[layer] = kernels.kv_cache(attention, kv_type, count)
        self.slots = StateSlots(kernels, self._batch, recurrent, max(1, num_states))

        self._branches = Branches(spec, kernels, self._batch, max_rows)
        self._x = self._branches.x
        self._carried = [self._x]  # from stage to stage, side by side
        if weights.inputs:
            self._carried.append(self._branches.buffer("embedded", spec.hidden_size))
        self._run_layers = kernels.record(self._layers)

        if weights.head is not None:
            self._picked_batch = kernels.batch(kernels.head_rows)
            self._picked = kernels.buffer(kernels.head_rows, spec.hidden_size)
            self._logits = kernels.buffer(kernels.head_rows, spec.vocab_size)
            self._run_head = kernels.record(self._head)
            self._sample = kernels.sampler(self._logits)

    def forward(self, spans: Sequence[Span], hidden: npt.ArrayLike | None) -> None:
        """Run the layers and write their KV and states. `hidden` is None on the first stage."""
        self._batch.load(spans)
        if self._window_batch is not self._batch:
            self._window_batch.load([span._replace(blocks=span.window_blocks) for span in spans])
        if self.slots.states:
            self.slots.load(spans)
        if hidden is not None:
            rows, size = np.asarray(hidden), self._spec.hidden_size
            for index, buffer in enumerate(self._carried):
                self._kernels.write(buffer, rows[:, index * size : (index + 1) * size])
        self._run_layers()

    def read_hidden(self) -> npt.ArrayLike:
        """A copy of what the next stage needs after the last `forward`: [rows, hidden width]."""
        parts = [self._kernels.read(buffer, self._batch.num_rows) for buffer in self._carried]
        if len(parts) == 1:
            return parts[0]
        return _SideBySide(parts, (self._batch.num_rows, self.hidden_width))

    def sample(self, picks: Sequence[Pick]) -> list[Sample]:
        """Answer the picks from the last `forward`. Other rows never get logits."""
        samples = []
        for start in range(0, len(picks), self._kernels.head_rows):
            some = picks[start : start + self._kernels.head_rows]
            self._picked_batch.select([pick.row for pick in some])
            self._run_head()
            samples += self._sample(some)
        return samples

    def _layers(self) -> None:
        k, batch, spec, branches = self._kernels, self._batch, self._spec, self._branches
        if self._weights.embedding is not None:
            for buffer in self._carried:
                k.embed(batch, self._weights.embedding, spec.embedding_scale, out=buffer)
        branches.prepare_angles(self._weights.layers)
        if self._weights.inputs:
            inputs = branches.prepare_inputs(self._weights.inputs, embedded=self._carried[1])
        for index, (layer, weights) in enumerate(self._weights.layers.items()):
            attention = spec.attention[layer]
            if isinstance(attention, Recurrence):
                branches.recur(weights, attention, self.slots, layer)
            else:
                kv = self.kv[layer if attention.kv_source is None else attention.kv_source]
                rows = self._window_batch if attention.window else batch
                branches.attend(weights, attention, kv, rows)
            branches.mlp(weights, spec.mlps[layer])
            if self._weights.inputs:
                branches.take_input(weights, spec.mlps[layer], inputs, index)
            if weights.scale is not None:
                k.scale(batch, self._x, weights.scale)

    def _head(self) -> None:
        k, batch, spec, picked = self._kernels, self._picked_batch, self._spec, self._picked
        k.gather(batch, self._x, out=picked)
        k.norm(batch, picked, self._weights.final_norm, spec.norm_eps, out=picked)
        k.linear(batch, picked, self._weights.head, out=self._logits, scale=spec.logit_scale)
        if spec.logit_cap is not None:
            k.cap(batch, self._logits, spec.logit_cap)


class _SideBySide:
    """Arrays that may still be on their way from a device. `np.asarray` waits, and joins them."""

    def __init__(self, parts: Sequence[npt.ArrayLike], shape: tuple[int, int]) -> None:
        self._parts, self.shape = parts, shape

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.concatenate([np.asarray(part) for part in self._parts], axis=1, dtype=dtype)
