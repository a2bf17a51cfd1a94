"""The one decoder: a range of layers, and perhaps the embedding or the head."""

from collections.abc import Sequence

import numpy as np

from stages.checkpoints.weight_types import WeightType
from stages.kernels.interface import Kernels
from stages.model.spec import ModelSpec
from stages.model.weights import Weights
from stages.step import Pick, Sample, Span

HEAD_ROWS = 32  # logits are wide, so the head takes this many rows at a time


class Decoder:
    """Owns a stage's KV shard and its buffers, which are all allocated here, once."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        kernels: Kernels,
        kv_type: WeightType,
        num_blocks: int,
        max_rows: int,
    ) -> None:
        self._spec, self._weights, self._kernels = spec, weights, kernels
        attention = {layer: spec.attention[layer] for layer in weights.layers}
        self.kv = {i: kernels.kv_cache(a, kv_type, num_blocks) for i, a in attention.items()}

        self._batch = kernels.batch(max_rows)
        self._x = kernels.buffer(max_rows, spec.hidden_size)  # the residual stream
        self._normed = kernels.buffer(max_rows, spec.hidden_size)
        self._gate_up = kernels.buffer(max_rows, 2 * spec.mlp_size)
        self._gated = kernels.buffer(max_rows, spec.mlp_size)
        kinds = set(attention.values())
        self._qkv = {a: kernels.buffer(max_rows, a.q_width + 2 * a.kv_width) for a in kinds}
        self._attended = {a: kernels.buffer(max_rows, a.q_width) for a in kinds}
        self._angles = {a.rope: kernels.buffer(max_rows, a.rope.width) for a in kinds}
        self._run_layers = kernels.record(self._layers)

        if weights.head is not None:
            self._picked_batch = kernels.batch(HEAD_ROWS)
            self._picked = kernels.buffer(HEAD_ROWS, spec.hidden_size)
            self._logits = kernels.buffer(HEAD_ROWS, spec.vocab_size)
            self._run_head = kernels.record(self._head)
            self._sample = kernels.sampler(self._logits)

    def forward(self, spans: Sequence[Span], hidden: np.ndarray | None) -> None:
        """Run the layers and write their KV. `hidden` is None on the first stage."""
        self._batch.load(spans)
        if hidden is not None:
            self._kernels.write(self._x, hidden)
        self._run_layers()

    def read_hidden(self) -> np.ndarray:
        """A copy of the residual stream after the last `forward`."""
        return self._kernels.read(self._x, self._batch.num_rows)

    def sample(self, picks: Sequence[Pick]) -> list[Sample]:
        """Answer the picks from the last `forward`. Other rows never get logits."""
        samples = []
        for start in range(0, len(picks), HEAD_ROWS):
            some = picks[start : start + HEAD_ROWS]
            self._picked_batch.select([pick.row for pick in some])
            self._run_head()
            samples += self._sample(some)
        return samples

    def _layers(self) -> None:
        k, batch = self._kernels, self._batch
        if self._weights.embedding is not None:
            k.embed(batch, self._weights.embedding, out=self._x)
        for rope, angles in self._angles.items():
            k.angles(batch, rope, out=angles)
        for layer in self._weights.layers:
            self._attend(layer)
            self._mlp(layer)

    def _attend(self, layer: int) -> None:
        k, batch, weights = self._kernels, self._batch, self._weights.layers[layer]
        attention = self._spec.attention[layer]
        qkv, attended = self._qkv[attention], self._attended[attention]
        k.norm(batch, self._x, weights.attn_norm, self._spec.norm_eps, out=self._normed)
        k.linear(batch, self._normed, weights.qkv, out=qkv)
        k.rotate_and_store(batch, qkv, self._angles[attention.rope], attention, self.kv[layer])
        k.attend(batch, qkv, attention, self.kv[layer], out=attended)
        k.linear(batch, attended, weights.o, out=self._x, add=True)

    def _mlp(self, layer: int) -> None:
        k, batch, weights = self._kernels, self._batch, self._weights.layers[layer]
        k.norm(batch, self._x, weights.mlp_norm, self._spec.norm_eps, out=self._normed)
        k.linear(batch, self._normed, weights.gate_up, out=self._gate_up)
        k.gate(batch, self._gate_up, out=self._gated)
        k.linear(batch, self._gated, weights.down, out=self._x, add=True)

    def _head(self) -> None:
        k, batch, picked = self._kernels, self._picked_batch, self._picked
        k.gather(batch, self._x, out=picked)
        k.norm(batch, picked, self._weights.final_norm, self._spec.norm_eps, out=picked)
        k.linear(batch, picked, self._weights.head, out=self._logits)
