"""The definition of each weight type: from GGUF's bytes to floats, on any device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from stages.tensors.weight_types import WeightType

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# What the sixteen codes stand for. MXFP4's values are doubled, and its scale is halved.
IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def decode(rows: Tensor, weight_type: WeightType) -> Tensor:
    """From uint8 [rows, row bytes] to float32 [rows, width]."""
    if weight_type.name in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[weight_type.name]).float()
    blocks = rows.reshape(-1, weight_type.block_bytes)
    codes = CODES[weight_type.name](blocks)
    return _SCALINGS[weight_type.name](blocks, codes).reshape(len(rows), -1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    return blocks[:, offset : offset + 2].view(torch.float16).float()


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes yields the lowest field of all its bytes, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _five_bits(data: Tensor) -> Tensor:
    return _fields(data[:, 4:], 4, 16) | _fields(data[:, :4], 1, 1) << 4


def small_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Q4_K and Q5_K have a 6-bit scale and min for every 32 weights, packed into 12 bytes."""
    first, second, rest = blocks[:, 4:16].chunk(3, dim=1)
    scales = torch.cat([first & 63, rest & 15 | first >> 6 << 4], dim=1)
    return scales, torch.cat([second & 63, rest >> 4 | second >> 6 << 4], dim=1)


def _with_small_scales(blocks: Tensor, codes: Tensor) -> Tensor:
    scales, mins = small_scales(blocks)
    scales, mins = scales * _half(blocks, 0), mins * _half(blocks, 2)
    return scales[..., None] * codes.unflatten(1, (8, 32)) - mins[..., None]


def signed_scales(blocks: Tensor, name: str) -> tuple[Tensor, int]:
    """Q3_K, Q6_K and IQ4_XS have int8 scales. With them comes the place of their float16 factor."""
    if name == "Q6_K":
        return blocks[:, 192:208].view(torch.int8), 208
    if name == "Q3_K":
        low, high, at = _fields(blocks[:, 96:104], 4, 8), _fields(blocks[:, 104:108], 2, 4), 108
    else:
        low, high, at = _fields(blocks[:, 4:8], 4, 1), _fields(blocks[:, 2:4], 2, 1), 0
    return (low | high << 4).view(torch.int8) - 32, at


def _with_signed_scales(blocks: Tensor, values: Tensor, name: str) -> Tensor:
    scales, at = signed_scales(blocks, name)
    return (scales * _half(blocks, at))[..., None] * values.unflatten(1, (scales.shape[1], -1))


def _look_up(values: tuple[int, ...], codes: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.int()]


def _mxfp4(blocks: Tensor, codes: Tensor) -> Tensor:
    """The scale is 2 ** (byte - 128). The two smallest are below float32's normal range: zero."""
    scales = ((blocks[:, :1].int() - 1).clamp(min=0) << 23).view(torch.float32)
    return scales * _look_up(_FP4_VALUES, codes)


def _centred(blocks: Tensor, codes: Tensor, centre: int) -> Tensor:
    return _half(blocks, 0) * (codes.float() - centre)


def _with_min(blocks: Tensor, codes: Tensor) -> Tensor:
    return _half(blocks, 0) * codes + _half(blocks, 2)


# From uint8 [blocks, block bytes] to one unsigned code for each weight, in order.
CODES: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": lambda b: b[:, 2:] ^ 128,
    "Q4_0": lambda b: _fields(b[:, 2:], 4, 16),
    "Q4_1": lambda b: _fields(b[:, 4:], 4, 16),
    "Q5_0": lambda b: _five_bits(b[:, 2:]),
    "Q5_1": lambda b: _five_bits(b[:, 4:]),
    "Q3_K": lambda b: _fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2,
    "Q4_K": lambda b: _fields(b[:, 16:], 4, 32),
    "Q5_K": lambda b: _fields(b[:, 48:], 4, 32) | _fields(b[:, 16:48], 1, 32) << 4,
    "Q6_K": lambda b: _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4,
    "IQ4_NL": lambda b: _fields(b[:, 2:], 4, 16),
    "IQ4_XS": lambda b: _fields(b[:, 8:], 4, 16),
    "MXFP4": lambda b: _fields(b[:, 1:], 4, 16),
}
_SCALINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # each takes blocks and their codes
    "Q8_0": partial(_centred, centre=128),
    "Q4_0": partial(_centred, centre=8),
    "Q4_1": _with_min,
    "Q5_0": partial(_centred, centre=16),
    "Q5_1": _with_min,
    "Q3_K": lambda b, codes: _with_signed_scales(b, codes.float() - 4, "Q3_K"),
    "Q4_K": _with_small_scales,
    "Q5_K": _with_small_scales,
    "Q6_K": lambda b, codes: _with_signed_scales(b, codes.float() - 32, "Q6_K"),
    "IQ4_NL": lambda b, codes: _half(b, 0) * _look_up(IQ4_VALUES, codes),
    "IQ4_XS": lambda b, codes: _with_signed_scales(b, _look_up(IQ4_VALUES, codes), "IQ4_XS"),
    "MXFP4": _mxfp4,
}
