"""The definition of each weight type: from its bytes to floats, on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stages.kernels.reference.bits import FLOAT_TYPES, fields, scales_of
from stages.kernels.reference.codebooks import ENTRIES, look_up_entries
from stages.tensors.codec import fp8_values
from stages.tensors.weight_types import (
    FP8_E4M3_TYPES,
    INT4_TYPES,
    INT8_TYPES,
    MXFP4,
    NVFP4,
    NVFP4_TYPES,
    WeightType,
)

# What the sixteen codes stand for. FP4's values are doubled, and its scales are halved.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_E4M3_VALUES, _E5M2_VALUES = (tuple(fp8_values(bits).tolist()) for bits in (3, 2))
# NVFP4 ignores a scale's sign, and takes NaN for zero.
_NVFP4_SCALES = (*(value / 2 for value in _E4M3_VALUES[:127]), 0) * 2

Part = Callable[[Tensor], Tensor]  # from uint8 [blocks, block bytes] to [blocks, some number]


class Definition(NamedTuple):
    """A weight is scale * small scale * (its code's value - zero), and then comes the min."""

    codes: Part  # unsigned, one for each weight
    zero: int | Part = 0
    values: tuple[float, ...] | None = None  # without them a code is its own value
    small_scales: Part | None = None  # each for an equal share of the block
    small_mins: Part | None = None  # these times the block's min are subtracted; else it is added


def decode(rows: Tensor, weight_type: WeightType) -> Tensor:
    """From uint8 [rows, row bytes] to float32 [rows, width]."""
    if weight_type.is_float:
        return rows.view(FLOAT_TYPES[weight_type.name]).float()
    blocks = rows.reshape(-1, weight_type.block_bytes)
    if weight_type.name in ENTRIES:
        weights = scales_of(blocks, weight_type) * look_up_entries(blocks, weight_type.name)
    else:
        weights = _weights(blocks, weight_type, DEFINITIONS[weight_type.name])
    return weights.reshape(len(rows), -1)


def _weights(blocks: Tensor, weight_type: WeightType, kind: Definition) -> Tensor:
    codes = kind.codes(blocks)
    values = codes.float() if kind.values is None else _look_up(kind.values, codes)
    if kind.zero:
        values -= kind.zero(blocks) if callable(kind.zero) else kind.zero
    scales, mins = _scales(blocks, weight_type).split([1, _has_min(weight_type)], dim=1)
    if kind.small_scales:
        small = kind.small_scales(blocks)
        if kind.values is _FP4_VALUES:  # the factor comes last, so that only one product rounds
            values = _look_up(_NVFP4_SCALES, small)[..., None] * values.view(*small.shape, -1)
            return scales * values.flatten(1)
        scales = scales * small
    weights = scales[..., None] * values.view(*scales.shape, -1)
    if kind.small_mins:
        return weights - (mins * kind.small_mins(blocks))[..., None]
    return weights + mins[..., None] if _has_min(weight_type) else weights


def _has_min(weight_type: WeightType) -> bool:
    return weight_type.scale.centring_min is not None


def _scales(blocks: Tensor, weight_type: WeightType) -> Tensor:
    if weight_type == MXFP4:  # 2 ** (byte - 128). The two smallest are below float32's normals.
        return ((blocks[:, :1].int() - 1).clamp(min=0) << 23).view(torch.float32)
    if weight_type == NVFP4:  # which has small scales only
        return torch.ones(len(blocks), 1, device=blocks.device)
    return scales_of(blocks, weight_type)


def _look_up(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.int()]


def _five_bits(data: Tensor) -> Tensor:
    return fields(data[:, 4:], 4, 16) | fields(data[:, :4], 1) << 4


def _six_bits(first: Tensor, nibbles: Tensor) -> Tensor:
    """Q4_K and Q5_K pack a 6-bit scale and min for every 32 weights into 12 bytes."""
    return torch.cat([first & 63, nibbles | first >> 6 << 4], dim=1)


def _signed(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).view(torch.int8) - 32


def _trits(data: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256, whose first digits in base 3 are the codes."""
    powers = 3 ** torch.arange(count, device=data.device)[:, None]
    return ((data[:, None] * powers & 255) * 3 >> 8).flatten(1).to(torch.uint8)


def _tq1_0(b: Tensor) -> Tensor:
    return torch.cat([_trits(b[:, :32], 5), _trits(b[:, 32:48], 5), _trits(b[:, 48:52], 4)], dim=1)


def _k_quant(codes: Part) -> Definition:
    return Definition(
        codes,
        small_scales=lambda b: _six_bits(b[:, 4:8], b[:, 12:16] & 15),
        small_mins=lambda b: _six_bits(b[:, 8:12], b[:, 12:16] >> 4),
    )


def _nvfp4(skipped: int) -> Definition:
    def inner(blocks: Tensor) -> Tensor:
        return blocks[:, skipped:].unflatten(1, (-1, NVFP4.block_bytes))

    return Definition(
        lambda b: fields(inner(b)[..., 4:].flatten(1), 4, 8),
        values=_FP4_VALUES,
        small_scales=lambda b: inner(b)[..., :4].flatten(1),
    )


_INT4 = Definition(lambda b: fields(b[:, 4:-1], 4, 16), zero=lambda b: b[:, -1:])
_INT8 = Definition(lambda b: b[:, 4:-1], zero=lambda b: b[:, -1:])
_FP8 = Definition(lambda b: b[:, 4:], values=_E4M3_VALUES)
# codebooks.py has the IQ1 to IQ3 types.
DEFINITIONS = {
    "Q1_0": Definition(lambda b: fields(b[:, 2:], 1), values=(-1, 1)),
    "Q2_0": Definition(lambda b: fields(b[:, 2:], 2), zero=1),
    "Q4_0": Definition(lambda b: fields(b[:, 2:], 4, 16), zero=8),
    "Q4_1": Definition(lambda b: fields(b[:, 4:], 4, 16)),
    "Q5_0": Definition(lambda b: _five_bits(b[:, 2:]), zero=16),
    "Q5_1": Definition(lambda b: _five_bits(b[:, 4:])),
    "Q8_0": Definition(lambda b: b[:, 2:] ^ 128, zero=128),
    "Q2_K": Definition(
        lambda b: fields(b[:, 16:80], 2, 32),
        small_scales=lambda b: b[:, :16] & 15,
        small_mins=lambda b: b[:, :16] >> 4,
    ),
    "Q3_K": Definition(
        lambda b: fields(b[:, 32:96], 2, 32) | fields(b[:, :32], 1, 32) << 2,
        zero=4,
        small_scales=lambda b: _signed(fields(b[:, 96:104], 4, 8), fields(b[:, 104:108], 2, 4)),
    ),
    "Q4_K": _k_quant(lambda b: fields(b[:, 16:], 4, 32)),
    "Q5_K": _k_quant(lambda b: fields(b[:, 48:], 4, 32) | fields(b[:, 16:48], 1, 32) << 4),
    "Q6_K": Definition(
        lambda b: fields(b[:, :128], 4, 64) | fields(b[:, 128:192], 2, 32) << 4,
        zero=32,
        small_scales=lambda b: b[:, 192:208].view(torch.int8),
    ),
    "IQ4_NL": Definition(lambda b: fields(b[:, 2:], 4, 16), values=IQ4_VALUES),
    "IQ4_XS": Definition(
        lambda b: fields(b[:, 8:], 4, 16),
        values=IQ4_VALUES,
        small_scales=lambda b: _signed(fields(b[:, 4:8], 4), fields(b[:, 2:4], 2)),
    ),
    "TQ1_0": Definition(_tq1_0, zero=1),
    "TQ2_0": Definition(lambda b: fields(b[:, :64], 2, 32), zero=1),
    "MXFP4": Definition(lambda b: fields(b[:, 1:], 4, 16), values=_FP4_VALUES),
    "NVFP4": _nvfp4(skipped=0),
    "INT4_BF16": Definition(lambda b: fields(b[:, 2:], 4, 16), zero=8),
    "FP8_E5M2": _FP8._replace(values=_E5M2_VALUES),
    **{weight_type.name: _INT4 for weight_type in INT4_TYPES},
    **{weight_type.name: _INT8 for weight_type in INT8_TYPES},
    **{weight_type.name: _nvfp4(skipped=4) for weight_type in NVFP4_TYPES},
    **{weight_type.name: _FP8 for weight_type in FP8_E4M3_TYPES},
}
