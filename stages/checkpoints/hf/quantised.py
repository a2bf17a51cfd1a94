"""Quantised safetensors models: which kinds are read, and which scales belong to which weights."""

import re
from collections.abc import Mapping
from dataclasses import replace

from stages.checkpoints.config.fields import Fields
from stages.errors import StagelineError
from stages.tensors.scaled import (
    BYTES,
    EXPONENTS,
    FP4_CODES,
    FP4_EXPONENTS,
    FP8_TYPES,
    Fp8Tensor,
    Mxfp4Tensor,
)
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import BF16, F16, F32, MXFP4, Q8_0

REMEDY = (
    "Get the model as a GGUF file, such as Q4_K_M, or as safetensors in bfloat16, float16, "
    "float32 or FP8 with scales."
)
_METHODS = ("fp8", "fbgemm_fp8", "mxfp4")
# An FP8 engine rounds activations and KV by these. Here neither is ever held as FP8.
_RUN_TIME_SCALE = re.compile(r".*[._](input|activation|[qkv]|kv|prob)_scale(_ub)?")


def refuse_unsupported(label: str, config: Fields) -> None:
    """Judges the whole of config.json, so that a model that cannot run is never downloaded."""
    settings = _settings(config)
    method = settings.get("quant_method")
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        method = "bitsandbytes"
    elif method is None and config.section("quantization").get("bits"):
        method = "mlx"
    if method is None or method in _METHODS:
        return
    kinds = {f"{s.get('type')!s:.9}{s.get('num_bits')!s:.3}" for s in _schemes(settings)}
    if method == "compressed-tensors" and kinds <= {"float8"}:
        return
    detail = f" as {' and '.join(sorted(kinds))}" if kinds else ""
    raise StagelineError(
        f"{label} is quantised with {method!r:.40}{detail}, which is not supported. {REMEDY}"
    )


def join_scales(config: Fields, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Make one tensor of each pair of weights and scales. What has no partner is left as it is."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        stem = name.removesuffix("_blocks")
        if stem != name and f"{stem}_scales" in joined:
            joined[stem] = _mxfp4(name, joined.pop(name), joined.pop(f"{stem}_scales"))
        for partner in (f"{name}_scale_inv", f"{name}_scale"):  # both multiply
            if tensor.type in FP8_TYPES and len(tensor.shape) > 1 and partner in joined:
                joined[name] = _fp8(name, tensor, joined.pop(partner), _stated_cell(config))
                break
    if any(isinstance(tensor, Fp8Tensor) for tensor in joined.values()):
        return {name: t for name, t in joined.items() if not _RUN_TIME_SCALE.fullmatch(name)}
    return joined


def _settings(config: Fields) -> Fields:
    owner = config if config.get("quantization_config") else config.section("text_config")
    return owner.section("quantization_config")


def _schemes(settings: Fields) -> list[Fields]:
    """How compressed-tensors describes the weights of each group of layers."""
    groups = settings.section("config_groups")
    each = [groups.section(name) for name in settings.get("config_groups", ())]
    return [group.section("weights") for group in each if group.get("weights")]


def _stated_cell(config: Fields) -> list[int]:
    """The rows and columns that share a scale, if the config says."""
    settings = _settings(config)
    cells = [settings.items("weight_block_size", int, 2)]
    cells += [scheme.items("block_structure", int, 2) for scheme in _schemes(settings)]
    return next((cell for cell in cells if cell and min(cell) > 0), [])


def _mxfp4(name: str, blocks: Tensor, scales: Tensor) -> Tensor:
    fits = len(scales.shape) > 1 and blocks.shape == (*scales.shape, FP4_CODES.block_bytes)
    if not fits or blocks.type != BYTES or scales.type not in (BYTES, EXPONENTS):
        raise _mismatch(name, blocks, scales)
    shape = (*scales.shape[:-1], scales.shape[-1] * MXFP4.block_size)
    scales = replace(scales, shape=shape, stored_type=FP4_EXPONENTS)
    return Mxfp4Tensor(blocks.path, blocks.offset, shape, FP4_CODES, MXFP4, scales=scales)


def _fp8(name: str, weights: Tensor, scales: Tensor, stated: list[int]) -> Tensor:
    shape = weights.shape
    grid = scales.shape + (1,) * (len(shape) - len(scales.shape))
    is_readable = scales.type in (F32, F16, BF16, BYTES, EXPONENTS)
    if not is_readable or len(grid) > len(shape) or 0 in (*shape, *grid):
        raise _mismatch(name, weights, scales)
    cell = []
    for size, count, hint in zip(shape, grid, [1] * (len(shape) - 2) + (stated or [0, 0])):
        # Only a stated size can leave a smaller cell at the edge.
        if hint and count == -(-size // hint):
            cell.append(hint)
        elif count in (1, size) or (not hint and size % count == 0):
            cell.append(size // count)
        else:
            raise _mismatch(name, weights, scales)
    return Fp8Tensor(
        weights.path,
        weights.offset,
        shape,
        weights.type,
        BF16 if shape[-1] % Q8_0.block_size else Q8_0,
        scales=replace(scales, shape=grid),
        whole=weights,
        cell=tuple(cell),
    )


def _mismatch(name: str, weights: Tensor, scales: Tensor) -> StagelineError:
    found = [f"{t.type.name:.20} {list(t.shape[:8])}" for t in (weights, scales)]
    return StagelineError(
        f"In {weights.path}, {name[:100]!r} is {found[0]}, and its scales of {found[1]} do not "
        "fit that. Download the model again, with the config.json that belongs to it."
    )
