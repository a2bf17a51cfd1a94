"""The one decoder: a range of layers, and perhaps the embedding or the head."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from stages.checkpoints.weight_types import WeightType
from stages.kernels.interface import Buffer, Kernels, KVCache, Matrix, Vector
from stages.model.spec import ModelSpec
from stages.model.weights import Weights
from stages.step import Pick, Sample, Span


class Decoder:
    """Owns a stage's KV shard and its buffers, which are all allocated once."""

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
        self._max_rows = max_rows
        self._batch = self._window_batch = kernels.batch(max_rows)
        self.kv: dict[int, KVCache] = {}
        for layer in weights.layers:
            is_sliding = bool(num_window_blocks and spec.window_of(layer))
            if is_sliding and self._window_batch is self._batch:
                self._window_batch = kernels.batch(max_rows)
            count = num_window_blocks if is_sliding else num_blocks
            self.kv[layer] = kernels.kv_cache(spec.attention[layer], kv_type, count)

        self._x = kernels.buffer(max_rows, spec.hidden_size)  # the residual stream
        self._normed = kernels.buffer(max_rows, spec.hidden_size)
        self._buffers: dict[tuple[object, int], Buffer] = {}
        self._run_layers = kernels.record(self._layers)

        if weights.head is not None:
            self._picked_batch = kernels.batch(kernels.head_rows)
            self._picked = kernels.buffer(kernels.head_rows, spec.hidden_size)
            self._logits = kernels.buffer(kernels.head_rows, spec.vocab_size)
            self._run_head = kernels.record(self._head)
            self._sample = kernels.sampler(self._logits)

    def forward(self, spans: Sequence[Span], hidden: npt.ArrayLike | None) -> None:
        """Run the layers and write their KV. `hidden` is None on the first stage."""
        self._batch.load(spans)
        if self._window_batch is not self._batch:
            self._window_batch.load([span._replace(blocks=span.window_blocks) for span in spans])
        if hidden is not None:
            self._kernels.write(self._x, np.asarray(hidden))
        self._run_layers()

    def read_hidden(self) -> npt.ArrayLike:
        """A copy of the residual stream after the last `forward`."""
        return self._kernels.read(self._x, self._batch.num_rows)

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
        k, batch, spec = self._kernels, self._batch, self._spec
        if self._weights.embedding is not None:
            k.embed(batch, self._weights.embedding, spec.embedding_scale, out=self._x)
        for rope in dict.fromkeys(spec.attention[layer].rope for layer in self._weights.layers):
            k.angles(batch, rope, out=self._buffer(rope, rope.width))
        for layer in self._weights.layers:
            self._attend(layer)
            self._mlp(layer)

    def _attend(self, layer: int) -> None:
        k, batch, weights = self._kernels, self._batch, self._weights.layers[layer]
        attention, eps = self._spec.attention[layer], self._spec.norm_eps
        qkv = self._buffer("qkv", attention.q_width + 2 * attention.kv_width)
        angles = self._buffer(attention.rope, attention.rope.width)
        attended = self._buffer("attended", attention.q_width)
        k.norm(batch, self._x, weights.attn_norm, eps, out=self._normed)
        k.linear(batch, self._normed, weights.qkv, out=qkv)
        if weights.q_norm is not None:
            k.norm_heads(batch, qkv, attention, weights.q_norm, weights.k_norm, eps)
        batch = self._window_batch if attention.window else batch
        k.rotate_and_store(batch, qkv, angles, attention, self.kv[layer])
        k.attend(batch, qkv, attention, self.kv[layer], out=attended)
        self._add_branch(attended, weights.o, weights.attn_post_norm)

    def _mlp(self, layer: int) -> None:
        k, batch, weights = self._kernels, self._batch, self._weights.layers[layer]
        mlp, normed = self._spec.mlps[layer], self._normed
        k.norm(batch, self._x, weights.mlp_norm, self._spec.norm_eps, out=normed)
        if mlp.experts is not None:
            logits, scale = self._buffer("router", mlp.experts.count), self._spec.residual_scale
            k.linear(batch, normed, weights.router, out=logits)
            k.experts(batch, normed, logits, mlp, weights.gate_up, weights.down, scale, self._x)
            return
        gate_up, gated = self._buffer("gate_up", 2 * mlp.size), self._buffer("gated", mlp.size)
        k.linear(batch, normed, weights.gate_up[0], out=gate_up)
        k.gate(batch, gate_up, mlp, out=gated)
        self._add_branch(gated, weights.down[0], weights.mlp_post_norm)

    def _add_branch(self, x: Buffer, matrix: Matrix, post_norm: Vector | None) -> None:
        """A branch's last product, added to the residual stream."""
        k, batch, spec = self._kernels, self._batch, self._spec
        if post_norm is None:
            k.linear(batch, x, matrix, out=self._x, add=True, scale=spec.residual_scale)
        else:
            k.linear(batch, x, matrix, out=self._normed)
            k.norm(batch, self._normed, post_norm, spec.norm_eps, out=self._x, add=True)

    def _head(self) -> None:
        k, batch, spec, picked = self._kernels, self._picked_batch, self._spec, self._picked
        k.gather(batch, self._x, out=picked)
        k.norm(batch, picked, self._weights.final_norm, spec.norm_eps, out=picked)
        k.linear(batch, picked, self._weights.head, out=self._logits, scale=spec.logit_scale)
        if spec.logit_cap is not None:
            k.cap(batch, self._logits, spec.logit_cap)

    def _buffer(self, purpose: object, width: int) -> Buffer:
        """Layers share a buffer where they need one of the same width."""
        if (purpose, width) not in self._buffers:
            self._buffers[purpose, width] = self._kernels.buffer(self._max_rows, width)
        return self._buffers[purpose, width]
