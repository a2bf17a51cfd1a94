"""Turns settings into a plan, before any process starts or any weight is read."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from cluster.pipeline import Seat
from coordinator.settings import Settings
from coordinator.split import balanced_counts, check_counts, layer_ranges
from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.weight_types import BF16, F16, F32, Q4_0, Q8_0
from stages.errors import StagelineError
from stages.kernels.choice import choose_kernels
from stages.machine import count_cores, count_gpus
from stages.model.spec import ModelSpec

logger = logging.getLogger("stageline")

_WEIGHT_TYPES = {"q8_0": Q8_0, "q4_0": Q4_0, "float32": F32, "float16": F16, "bfloat16": BF16}
_FULL_CHUNKS_UNTIL = 4096  # past this position attention costs enough that chunks shrink


@dataclass(frozen=True)
class Plan:
    checkpoint: Checkpoint  # with its weights as they will be held
    layers: tuple[range, ...]
    runtime: str
    seat: Seat
    chunk: int
    budget: float  # for a Step's prompt tokens, in the unit of `token_cost`
    max_rows: int


def make_plan(checkpoint: Checkpoint, settings: Settings) -> Plan:
    spec = checkpoint.spec
    if settings.context is not None and settings.context > spec.context:
        raise StagelineError(
            f"context={settings.context} is more than the {spec.context} tokens that this model "
            f"was trained for; use {spec.context} or less."
        )
    if settings.quantize is not None:
        stored, checkpoint = checkpoint, checkpoint.converted(_WEIGHT_TYPES[settings.quantize])
        if checkpoint == stored:
            logger.warning("quantize=%s changes nothing in this model.", settings.quantize)
    if settings.dtype != "auto":
        checkpoint = checkpoint.converted(_WEIGHT_TYPES[settings.dtype])

    device, num_devices = _choose_device(settings)
    if settings.layers is None:
        num_stages = settings.stages or min(num_devices, spec.num_layers)
        head_cost = spec.vocab_size * spec.hidden_size / spec.layer_work(spec.num_layers - 1)
        layers = layer_ranges(balanced_counts(spec.num_layers, num_stages, head_cost))
    else:
        check_counts(settings.layers, spec.num_layers, settings.stages)
        layers = layer_ranges(settings.layers)

    runtime = _choose_runtime(settings, len(layers))
    num_parallel = len(layers) if runtime == "ray" else 1
    threads = settings.threads or max(1, count_cores() // num_parallel)
    seat = Seat(device, choose_kernels(settings.kernels, device, settings.exact), threads)
    # Short chunks fill a pipeline sooner, and a CPU loses little by them.
    chunk = settings.chunk or (512 if device != "cpu" else 256 if num_parallel == 1 else 64)
    budget = float("inf") if settings.chunk else token_cost(spec)(chunk, _FULL_CHUNKS_UNTIL)
    return Plan(checkpoint, layers, runtime, seat, chunk, budget, chunk + settings.max_running)


def token_cost(spec: ModelSpec) -> Callable[[int, int], float]:
    """The multiplications for so many tokens, from a given position on."""
    products = sum(map(spec.layer_work, range(spec.num_layers)))
    per_key = sum(2 * attention.q_width for attention in spec.attention)
    return lambda count, start: count * (products + per_key * (start + count / 2))


def _choose_device(settings: Settings) -> tuple[str, int]:
    """The kind of device, and how many of them there are."""
    needs_cpu = settings.kernels == "cpu" or settings.exact
    if settings.device == "cpu" or (settings.device == "auto" and needs_cpu):
        return "cpu", 1
    num_gpus = count_gpus()
    if settings.device == "auto":
        return ("cuda", num_gpus) if num_gpus else ("cpu", 1)
    if int(settings.device.partition(":")[2] or 0) >= num_gpus:
        raise StagelineError(
            f"device={settings.device!r} is not there: torch sees {num_gpus} GPUs. Use "
            "device='cpu', or install the NVIDIA driver and a CUDA build of torch."
        )
    return settings.device, num_gpus if settings.device == "cuda" else 1


def _choose_runtime(settings: Settings, num_stages: int) -> str:
    if settings.runtime == "inline" and settings.address is not None:
        raise StagelineError(
            f"address={settings.address!r} needs Ray, but runtime='inline'; drop one of the two."
        )
    if settings.runtime != "auto":
        return settings.runtime
    return "ray" if num_stages > 1 or settings.address is not None else "inline"
