"""Blocks of any quantised type in which every code, small scale and zero point is random."""

import numpy as np

from stages.tensors.codec import decode, encode, fp8_values
from stages.tensors.weight_types import (
    FP8_E4M3_TYPES,
    FP8_E5M2,
    INT4_TYPES,
    NATIVE_TYPES,
    NVFP4,
    NVFP4_TYPES,
    WeightType,
)

_SAMPLE_BLOCKS = 64


def random_blocks(
    weight_type: WeightType, count: int, rng: np.random.Generator, spread: float, varies: float = 0
) -> np.ndarray:
    """uint8 [count, block bytes], whose weights deviate from zero by about `spread`.

    The blocks' scales differ from their mean by up to the share `varies`.
    """
    blocks = rng.integers(0, 256, (count, weight_type.block_bytes), np.uint8)
    _make_valid(blocks, weight_type)
    _set_scales(blocks, weight_type, np.ones((count, 1)))
    sample = decode(blocks[:_SAMPLE_BLOCKS], weight_type)
    scales = spread / sample.std() * rng.uniform(1 - varies, 1 + varies, (count, 1))
    if abs(sample.mean()) > sample.std() / 3:  # as where codes stand for -1, 0, 1 and 2
        scales *= rng.choice([-1, 1], scales.shape)
    if weight_type == NVFP4:
        scales = scales * rng.uniform(1 - varies, 1 + varies, (count, 4))
    _set_scales(blocks, weight_type, scales)
    return blocks


def _make_valid(blocks: np.ndarray, weight_type: WeightType) -> None:
    if weight_type in INT4_TYPES:
        blocks[:, -1] %= 17  # GPTQ stores each zero point less one, so it may be 16
    elif weight_type in NVFP4_TYPES:  # whose small scales are never negative or NaN
        for at in range(4, weight_type.block_bytes, NVFP4.block_bytes):
            blocks[:, at : at + 4] %= 127
    elif weight_type in (*FP8_E4M3_TYPES, FP8_E5M2):
        codes = blocks[:, 4:]
        codes[np.isnan(fp8_values(2 if weight_type == FP8_E5M2 else 3))[codes]] &= 128


def _set_scales(blocks: np.ndarray, weight_type: WeightType, scales: np.ndarray) -> None:
    """`scales` is [blocks, 1], or [blocks, 4] for NVFP4."""
    kind, at, centring_min = weight_type.scale
    if kind == "E8M0":
        blocks[:, at : at + 1] = 127 + np.frexp(scales * np.sqrt(2))[1]  # the nearest power of two
    elif kind == "E4M3":
        blocks[:, at : at + 4] = np.searchsorted(fp8_values(3)[:126], scales)
    elif kind == "nibbles":
        nibbles = scales.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[:, at + 1 : at + 8 : 2] = blocks[:, at + 1 : at + 8 : 2] & 15 | nibbles << 4
    else:
        values = scales if centring_min is None else scales * [1, centring_min]
        data = encode(values.astype(np.float32), NATIVE_TYPES[kind])
        blocks[:, at : at + data.shape[1]] = data
