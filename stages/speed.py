"""Times a model's layers and head on a device, with random weights of the same types."""

import hashlib
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stages.caches import SPEEDS, recall, remember
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.random_weights import of_types
from stages.kernels.interface import Kernels
from stages.model.decoder import Decoder
from stages.model.mlp import NO_MLP, Mlp
from stages.model.weights import load_weights
from stages.step import Capacity, Pick, Span, blocks_for

_SAMPLE_BYTES = 64 << 20  # more than a processor's cache holds
_WINDOW_S = 0.4  # long enough to feel a container's CPU quota
_CHUNK, NUM_STREAMS = 64, 16
_NOISE = 1.35


class Speed(NamedTuple):
    """Seconds for one multiplication of one token."""

    prefill: float = 1e-11
    batch: float = 1e-11  # decoding many streams
    single: float = 1e-11  # decoding one
    head_batch: float = 1e-11
    head_single: float = 1e-11


def measure_speed(checkpoint: Checkpoint, kernels: Kernels, device_name: str) -> Speed:
    """A result close to this node's last one gives way to it.

    Otherwise noise would move a layer at every start, and its weights would be fetched again.
    """
    sample = _sample_of(checkpoint.without_mtp())
    fresh = _time(sample, kernels)
    tensors = sorted((name, t.shape, t.type.name) for name, t in sample.tensors.items())
    key = hashlib.sha256(json.dumps([tensors, kernels.name, device_name]).encode()).hexdigest()
    if _distance(fresh, known := recall(SPEEDS, key)) < _NOISE:
        return Speed(*known)
    remember(SPEEDS, key, fresh)
    return fresh


def _distance(fresh: Speed, stored: Any) -> float:
    """The factor between them, which is infinite if what was stored is no speed."""
    try:
        ratio = statistics.geometric_mean(np.divide(fresh, Speed(*stored)).tolist())
    except (TypeError, ValueError):
        return math.inf
    return max(ratio, 1 / ratio)


def _sample_of(checkpoint: Checkpoint) -> Checkpoint:
    """The first few layers but for dense MLPs that come before experts, and part of the head."""
    spec, tensors, head = checkpoint.spec, checkpoint.tensors, checkpoint.tensors["head"]
    skipped = next((layer for layer, mlp in enumerate(spec.mlps) if mlp.experts), 0)
    first = {name: t for name, t in tensors.items() if name.startswith(f"{skipped}.")}
    layer_bytes = sum(t.num_bytes for name, t in first.items() if name not in spec.tables)
    count = max(-(-_SAMPLE_BYTES // layer_bytes), 2 if NO_MLP in spec.mlps else 1)
    mlps = tuple(map(_with_few_experts, spec.mlps[skipped:][:count]))
    vocab_size = min(spec.vocab_size, _SAMPLE_BYTES // head.type.row_bytes(spec.hidden_size))
    mixers, last = spec.mixers[: len(mlps)], spec.num_layers - 1
    spec = replace(spec, vocab_size=vocab_size, mixers=mixers, mlps=mlps, ngrams=())
    originals = {
        f"{layer}.{name}": f"{last if name.startswith('head_') else layer + skipped}.{name}"
        for layer in range(len(mlps))
        for part in spec.later_parts(layer)
        for name in part.shapes(spec)
    }
    types = {name: tensors[originals.get(name, name)].type for name, _ in spec.shapes()}
    return of_types(spec, types | {"embedding": head.type}, is_tied=True)


def _with_few_experts(mlp: Mlp) -> Mlp:
    """All of a large model's would take more than ten gigabytes."""
    num_chosen = mlp.experts.num_chosen if mlp.experts else 0
    if mlp.experts is None or mlp.experts.count <= (count := num_chosen + 3 * min(num_chosen, 8)):
        return mlp
    return replace(mlp, experts=replace(mlp.experts, count=count, num_groups=1, num_open_groups=1))


def _time(sample: Checkpoint, kernels: Kernels) -> Speed:
    spec, layers = sample.spec, range(sample.spec.num_layers)
    weights = load_weights(sample, layers, kernels, lambda _: None)
    capacity = Capacity(NUM_STREAMS, num_slots=NUM_STREAMS)
    decoder = Decoder(spec, weights, kernels, sample.kv_type, capacity, _CHUNK)
    token_ids = [i % spec.vocab_size for i in range(_CHUNK)]

    def layers_s(spans: list[Span]) -> float:
        def run() -> None:
            decoder.forward(spans, None)
            np.asarray(decoder.read_hidden())

        work = sum(map(spec.layer_work, layers)) * sum(len(span.token_ids) for span in spans)
        return _mean_s(run) / work

    def head_s(count: int) -> float:
        picks = [Pick(row) for row in range(count)]
        return _mean_s(lambda: decoder.sample(picks)) / (count * spec.vocab_size * spec.hidden_size)

    streams = [Span(token_ids[i : i + 1], 0, [i], slots=(i, i)) for i in range(NUM_STREAMS)]
    prefill = layers_s([Span(token_ids, 0, list(range(blocks_for(_CHUNK))))])
    return Speed(prefill, layers_s(streams), layers_s(streams[:1]), head_s(NUM_STREAMS), head_s(1))


def _mean_s(run: Callable[[], object]) -> float:
    run()
    began_s, count = time.perf_counter(), 0
    while (elapsed_s := time.perf_counter() - began_s) < _WINDOW_S or not count:
        run()
        count += 1
    return elapsed_s / count
