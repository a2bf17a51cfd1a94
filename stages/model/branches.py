"""What a layer adds to the residual stream, written in the kernels' operations."""

import math
from collections.abc import Iterable, Mapping

from stages.kernels.interface import Batch, Buffer, Kernels, KVCache, Matrix, Vector
from stages.model.layers import Activation
from stages.model.spec import Attention, Mlp, ModelSpec, Recurrence
from stages.model.states import StateSlots
from stages.model.weights import InputWeights, LayerWeights


class Branches:
    """Owns the buffers of a Step's rows. Its methods are valid only while kernels record."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, batch: Batch, max_rows: int) -> None:
        self._spec, self._kernels, self._batch, self._max_rows = spec, kernels, batch, max_rows
        self._buffers: dict[tuple[object, int], Buffer] = {}
        self.x = self.buffer("residual stream", spec.hidden_size)
        self._normed = self.buffer("normed", spec.hidden_size)

    def buffer(self, purpose: object, width: int) -> Buffer:
        """Layers share a buffer where they need one of the same width."""
        if (purpose, width) not in self._buffers:
            self._buffers[purpose, width] = self._kernels.buffer(self._max_rows, width)
        return self._buffers[purpose, width]

    def prepare_angles(self, layers: Iterable[int]) -> None:
        each = [self._spec.attention[layer] for layer in layers]
        for rope in dict.fromkeys(a.rope for a in each if isinstance(a, Attention)):
            self._kernels.angles(self._batch, rope, out=self.buffer(rope, rope.width))

    def prepare_inputs(self, weights: InputWeights, embedded: Buffer) -> Buffer:
        """The inputs of a stage's layers, side by side: a lookup plus a normed projection."""
        k, batch, size = self._kernels, self._batch, self._spec.layer_input_size
        width, scale = len(weights.layers) * size, self._spec.hidden_size**-0.5
        inputs, projected = self.buffer("inputs", width), self.buffer("projected", width)
        k.embed(batch, weights.table, math.sqrt(size), out=inputs)
        k.linear(batch, embedded, weights.projection, out=projected, scale=scale)
        self._norm(projected, weights.norm, out=inputs, add=True)
        return inputs

    def attend(self, weights: LayerWeights, attention: Attention, kv: KVCache, rows: Batch) -> None:
        """`rows` is the Step's batch, with the blocks of this layer's kind."""
        k, vectors = self._kernels, weights.vectors
        qkv, attended = self._begin_mixing(weights, attention)
        angles = self.buffer(attention.rope, attention.rope.width)
        if "q_norm" in vectors:
            q_norm, k_norm, v_norm = (vectors.get(f"{name}_norm") for name in "qkv")
            k.norm_heads(self._batch, qkv, attention, q_norm, k_norm, self._spec.norm_eps, v_norm)
        k.rotate_and_store(rows, qkv, angles, attention, kv)
        k.attend(rows, qkv, attention, kv, attended, vectors.get("sinks"))
        self._end_mixing(weights, attended, attention.output_width, "sigmoid")

    def recur(
        self, weights: LayerWeights, recurrence: Recurrence, slots: StateSlots, layer: int
    ) -> None:
        vectors, states = weights.vectors, slots.states[layer]
        qkv, recalled = self._begin_mixing(weights, recurrence)
        taps, rates = vectors["taps"], vectors["rates"]
        self._kernels.recur(self._batch, slots.runs, qkv, recurrence, taps, rates, states, recalled)
        self._norm(recalled, vectors["output_norm"], out=recalled)
        self._end_mixing(weights, recalled, recurrence.output_width, "silu")

    def mlp(self, weights: LayerWeights, mlp: Mlp) -> None:
        k, batch, matrices = self._kernels, self._batch, weights.matrices
        self._norm(self.x, weights.vectors["mlp_norm"], out=self._normed)
        if mlp.dense is None:
            self._experts(weights, mlp, self._route(matrices, mlp), self.x, add=True)
            return
        size = mlp.dense.size
        gate_up, gated = self.buffer("gate_up", 2 * size), self.buffer("gated", size)
        k.linear(batch, self._normed, matrices["gate_up"], out=gate_up)
        k.gate(batch, gate_up, mlp.dense, out=gated)
        if mlp.shared and mlp.shared.kind == "normed":
            self._join_normed(weights, mlp, gated)
            return
        if mlp.shared:
            share = self.buffer("share", 1)
            k.linear(batch, self._normed, matrices["shared_router"], out=share)
            k.modulate(batch, share, "sigmoid", gated, out=gated)
            self._experts(weights, mlp, self._route(matrices, mlp), self.x, add=True)
        self._add(gated, matrices["down"], weights.vectors.get("mlp_post_norm"))

    def take_input(self, weights: LayerWeights, mlp: Mlp, inputs: Buffer, index: int) -> None:
        """`index` is the layer's place in `inputs`."""
        k, batch, size = self._kernels, self._batch, self._spec.layer_input_size
        gate, gated = self.buffer("input gate", size), self.buffer("gated input", size)
        k.linear(batch, self.x, weights.matrices["input_gate"], out=gate)
        k.modulate(batch, gate, mlp.activation, inputs, out=gated, start=index * size)
        # The input is the sum of two parts, scaled to the spread of one.
        k.linear(batch, gated, weights.matrices["input_down"], out=self._normed, scale=2**-0.5)
        self._norm(self._normed, weights.vectors["input_post_norm"], out=self.x, add=True)

    def _begin_mixing(
        self, weights: LayerWeights, mixer: Attention | Recurrence
    ) -> tuple[Buffer, Buffer]:
        """The queries, keys and values, and a buffer for what comes of them."""
        qkv = self.buffer("qkv", mixer.input_width)
        self._norm(self.x, weights.vectors["attn_norm"], out=self._normed)
        self._kernels.linear(self._batch, self._normed, weights.matrices["qkv"], out=qkv)
        return qkv, self.buffer("mixed", mixer.output_width)

    def _end_mixing(
        self, weights: LayerWeights, mixed: Buffer, width: int, activation: Activation
    ) -> None:
        k, batch, matrices = self._kernels, self._batch, weights.matrices
        if "output_gate" in matrices:
            gate = self.buffer("output gate", width)
            k.linear(batch, self._normed, matrices["output_gate"], out=gate)
            k.modulate(batch, gate, activation, mixed, out=mixed)
        self._add(mixed, matrices["o"], weights.vectors.get("attn_post_norm"))

    def _route(self, matrices: Mapping[str, Matrix], mlp: Mlp, scale: float = 1.0) -> Buffer:
        assert mlp.experts is not None
        logits = self.buffer("router", mlp.experts.count)
        self._kernels.linear(self._batch, self._normed, matrices["router"], out=logits, scale=scale)
        return logits

    def _experts(
        self, weights: LayerWeights, mlp: Mlp, logits: Buffer, out: Buffer, add: bool
    ) -> None:
        matrices, scales = (weights.gate_ups, weights.downs), weights.vectors.get("expert_scales")
        scale = self._spec.residual_scale
        self._kernels.experts(
            self._batch, self._normed, logits, mlp, *matrices, scale, out, add, scales
        )

    def _join_normed(self, weights: LayerWeights, mlp: Mlp, gated: Buffer) -> None:
        """The shared MLP and the experts are normed apart, and again as a sum."""
        vectors, hidden = weights.vectors, self._spec.hidden_size
        total, routed = self.buffer("total", hidden), self.buffer("routed", hidden)
        self._kernels.linear(self._batch, gated, weights.matrices["down"], out=total)
        self._norm(total, vectors["shared_post_norm"], out=total)
        self._norm(self.x, vectors["router_norm"], out=self._normed)
        logits = self._route(weights.matrices, mlp, scale=hidden**-0.5)
        self._norm(self.x, vectors["experts_norm"], out=self._normed)
        self._experts(weights, mlp, logits, routed, add=False)
        self._norm(routed, vectors["experts_post_norm"], out=total, add=True)
        self._norm(total, vectors["mlp_post_norm"], out=self.x, add=True)

    def _add(self, x: Buffer, matrix: Matrix, post_norm: Vector | None) -> None:
        """A branch's last product, added to the residual stream."""
        k, batch = self._kernels, self._batch
        if post_norm is None:
            k.linear(batch, x, matrix, out=self.x, add=True, scale=self._spec.residual_scale)
        else:
            k.linear(batch, x, matrix, out=self._normed)
            self._norm(self._normed, post_norm, out=self.x, add=True)

    def _norm(self, x: Buffer, weight: Vector, out: Buffer, add: bool = False) -> None:
        self._kernels.norm(self._batch, x, weight, self._spec.norm_eps, out, add)
