"""The one decoder: a range of layers, and perhaps the embedding or the head."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import numpy.typing as npt

from stages.kernels.interface import Kernels
from stages.model.logits import Logits
from stages.model.mtp.head import MtpHead
from stages.model.shard import Shard
from stages.model.spec import ModelSpec
from stages.model.weights import Weights
from stages.model.workspace import Workspace
from stages.step import Capacity, Pick, Sample, Span
from stages.tensors.weight_types import WeightType


class Decoder:
    """Owns a stage's KV shard and its buffers, which are all allocated once."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        kv_type: WeightType,
        capacity: Capacity,
        max_rows: int,
    ) -> None:
        mtp, spec = spec.mtp, replace(spec, mtp=None)
        self._spec, self._weights, self._kernels = spec, weights, kernels
        layers = list(weights.layers)
        self._num_passed_on = spec.carried_width(layers[-1] + 1)  # the last of the carried columns
        self.shard = Shard(spec, layers, kernels, kv_type, capacity, max_rows)
        self._work = Workspace(spec, layers, kernels, self.shard, max_rows)
        self._batch, self._stream = self._work.batch, self._work.stream
        self._feeds = [
            feed
            for layer, own in weights.layers.items()
            for part in spec.parts(layer)
            for feed in part.feeds(self._work, own, layer)
        ]
        self._received = [self._stream]  # from the stage before, side by side
        if spec.carried_width(layers[0]):
            self._received.append(self._work.carried)
        self._run_layers = kernels.record(self._layers)
        self._places: dict[int, int] | None = None  # of the picked rows, if others were dropped
        needs_ids = spec.layer_input_size or spec.mlps[-1].is_hashed
        is_cuttable = kernels.is_synchronous and not (needs_ids or mtp)
        self._can_drop_rows = weights.head is not None and is_cuttable
        if self._can_drop_rows:
            self._run_up_to_last_mlp = kernels.record(partial(self._layers, skips_last_mlp=True))
            self._run_last_mlp = kernels.record(self._last_mlp)

        if weights.head is not None:
            self._logits = Logits(self._work, weights, kernels.head_rows)
        self.mtp_head: MtpHead | None = None
        if mtp and weights.mtp:
            self.mtp_head = MtpHead(mtp, weights.mtp, kernels, kv_type, capacity, max_rows)
            self._read_final_rows = self.mtp_head.hidden_reader(self._work, weights)
            self.shard.pages |= enumerate(self.mtp_head.shard.pages.values(), len(spec.states))

    def forward(
        self,
        spans: Sequence[Span],
        hidden: npt.ArrayLike | None,
        picks: Sequence[Pick] | None = None,
    ) -> None:
        """Run the layers and write their states. `hidden` is None on the first stage.

        Given all that will be sampled, the model's last MLP may skip the other rows.
        """
        self._spans = spans
        self.shard.load(spans)
        if hidden is not None:
            rows, width = np.asarray(hidden), self._spec.stream_width
            for buffer, own in zip(self._received, (rows[:, :width], rows[:, width:])):
                self._kernels.write(buffer, own)
        for buffer, rows_of in self._feeds:
            self._kernels.write(buffer, rows_of(spans))
        self._places = None
        if picks is None or not self._can_drop_rows or len(picks) >= self._batch.num_rows:
            self._run_layers()
            return
        self._run_up_to_last_mlp()
        if picks:
            self._keep_rows([pick.row for pick in picks])
            self._run_last_mlp()

    def _keep_rows(self, rows: list[int]) -> None:
        """Move these to the front of the stream, and drop the others."""
        stream = np.asarray(self._kernels.read(self._stream, self._batch.num_rows))
        self._kernels.write(self._stream, stream[rows])
        self._batch.select([0] * len(rows))
        self._places = {row: place for place, row in enumerate(rows)}

    def read_hidden(self) -> npt.ArrayLike:
        """A copy of what the next stage needs after the last `forward`: [rows, hidden width]."""
        count, width = self._batch.num_rows, self._spec.stream_width + self._num_passed_on
        stream = self._kernels.read(self._stream, count)
        if not self._num_passed_on:
            return stream
        return _SideBySide(stream, self._kernels.read(self._work.carried, count), (count, width))

    def sample(self, picks: Sequence[Pick]) -> list[Sample]:
        """Answer the picks from the last `forward`. Other rows never get logits.

        A multi-token head takes the Step's tokens here, so call it once, even with no picks.
        """
        samples = self._logits.sample(picks, self._places)
        if self.mtp_head is None:
            return samples
        return self.mtp_head.follow(self._spans, self._read_final_rows(), picks, samples)

    def _layers(self, skips_last_mlp: bool = False) -> None:
        k, batch, spec, work = self._kernels, self._batch, self._spec, self._work
        if self._weights.embedding is not None:
            k.embed(batch, self._weights.embedding, spec.embedding_scale, out=work.x)
        work.record_angles()
        for layer, weights in self._weights.layers.items():
            is_cut = skips_last_mlp and layer == spec.num_layers - 1
            for part in spec.mixing_parts(layer) if is_cut else spec.parts(layer):
                part.record(work, weights, layer)

    def _last_mlp(self) -> None:
        layer = self._spec.num_layers - 1
        for part in self._spec.later_parts(layer):
            part.record(self._work, self._weights.layers[layer], layer)


class _SideBySide:
    """One array, and as many of another's last columns as fill the shape.

    They may still be on their way from a device. `np.asarray` waits, and joins them.
    """

    def __init__(self, left: npt.ArrayLike, right: npt.ArrayLike, shape: tuple[int, int]) -> None:
        self._parts, self.shape = (left, right), shape

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        left, right = map(np.asarray, self._parts)
        return np.concatenate([left, right[:, left.shape[1] - self.shape[1] :]], 1, dtype=dtype)
