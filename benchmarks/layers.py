"""A few layers of a large model at their published width, with random 4-bit weights."""

import json
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.demand import demand_of
from benchmarks.limits import measure_limits
from stageline import Coordinator
from stageline.cli.timers import time_one_stream
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.formats import open_model
from stages.kernels.cpu.kernels import CpuKernels
from stages.model.decoder import Decoder
from stages.model.weights import load_weights
from stages.step import Capacity, Span, block_table, blocks_for

CHUNK = 64
_SHAPES = Path(__file__).parents[1] / "configs" / "shapes"
_WEIGHTS, _VOCAB = "q4_0", 1024  # the head is small, so that only the layers count


def write_shape(folder: Path, name: str, layers: range, changes: Mapping[str, Any]) -> str:
    """Whatever its config lists by layer is cut down to these."""
    whole = json.loads((_SHAPES / name / "config.json").read_text())
    config = whole.get("text_config", whole)
    count = config.get("num_hidden_layers") or len(config["hybrid_override_pattern"])
    for section in (config, config.get("sparse_attention_config", {})):
        for key, value in section.items():
            if isinstance(value, list | str) and count <= len(value) <= count + 1:
                section[key] = value[layers.start : layers.stop]
    config |= {"num_hidden_layers": len(layers), "vocab_size": _VOCAB, "eos_token_id": 1, **changes}
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(whole))
    return str(folder / name)


def open_shape(model: str) -> Checkpoint:
    return open_model(model, random_weights=_WEIGHTS).checkpoint


def start(model: str, stages: int, threads: int) -> Coordinator:
    sizes: dict[str, Any] = {"stages": stages, "threads": threads, "kv_tokens": 4096}
    return Coordinator(model, device="cpu", random_weights=_WEIGHTS, speculate="off", **sizes)


def time_decode(llm: Coordinator, model: str, threads: int, rounds: int) -> tuple[float, float]:
    """One stream's bytes of weights for each second, and their share of the memory's limit."""
    read = demand_of(open_shape(model), 1, 0, False).memory_bytes
    rates = [
        (read * time_one_stream(llm, 8, 32)[1], measure_limits(threads).memory_bytes)
        for _ in range(rounds)
    ]
    share = statistics.median(rate / limit for rate, limit in rates)
    return statistics.median(rate for rate, _ in rates), share


class Layers:
    """Without an engine, and with caches that are full of noise."""

    def __init__(self, model: str, threads: int, capacity: Capacity) -> None:
        checkpoint, kernels = open_shape(model), CpuKernels(threads)
        spec, self._rng = checkpoint.spec, np.random.default_rng(0)
        weights = load_weights(checkpoint, range(spec.num_layers), kernels, lambda _: None)
        self._decoder = Decoder(spec, weights, kernels, checkpoint.kv_type, capacity, CHUNK)
        self._num_window_blocks = capacity.num_window_blocks or capacity.num_blocks
        for index, pages in self._decoder.shard.pages.items():
            state = spec.states[index].spec
            for page in range(capacity[state.addressing]):
                pages.write([page], self._rng.random((1, *state.page_shape), np.float32) - 0.5)

    def time_step(self, count: int, start: int) -> float:
        """In seconds, for so many tokens from a position."""
        blocks = range(blocks_for(start + count))
        window = block_table(block % self._num_window_blocks for block in blocks)
        span = Span(self._rng.integers(_VOCAB, size=count).tolist(), start, block_table(blocks))
        began = time.perf_counter()
        self._decoder.forward([span._replace(window_blocks=window)], None)
        return time.perf_counter() - began
