"""From the bytes of a weight type to float32 and back, in numpy."""

import functools

import numpy as np

from stages.tensors.weight_types import (
    BF16,
    F16,
    F32,
    FP8_E5M2,
    GGUF_TYPES,
    INT4_BF16,
    INT4_TYPES,
    INT8_TYPES,
    NATIVE_TYPES,
    NVFP4,
    NVFP4_TYPES,
    Q1_0,
    Q2_0,
    WeightType,
)


def decode(rows: np.ndarray, weight_type: WeightType) -> np.ndarray:
    """From uint8 [rows, row bytes] to float32 [rows, width]."""
    if weight_type == F32:
        return rows.view(np.float32)
    if weight_type == F16:
        return rows.view(np.float16).astype(np.float32)
    if weight_type == BF16:
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if weight_type in (Q1_0, Q2_0) or weight_type not in GGUF_TYPES.values():
        blocks, kind = rows.reshape(-1, weight_type.block_bytes), weight_type.scale.format
        scales, rest = np.hsplit(blocks, [NATIVE_TYPES[kind].block_bytes])
        values = decode(scales, NATIVE_TYPES[kind]) * _unscaled(rest, weight_type)
        return values.reshape(*rows.shape[:-1], -1)
    import gguf  # slow to import, and most loads never get here

    return gguf.dequantize(rows, gguf.GGMLQuantizationType[weight_type.name])


def _unscaled(data: np.ndarray, weight_type: WeightType) -> np.ndarray:
    """What follows the scale in each block, for the types that the gguf package lacks."""
    if weight_type == Q1_0:
        return 2 * _fields(data, 1, 1) - 1
    if weight_type == Q2_0:
        return _fields(data, 2, 1) - 1
    if weight_type == INT4_BF16:
        return _fields(data, 4, 16) - 8
    if weight_type in INT4_TYPES:
        return _fields(data[:, :-1], 4, 16) - data[:, -1:]
    if weight_type in INT8_TYPES:
        return data[:, :-1].astype(np.float32) - data[:, -1:]
    if weight_type in NVFP4_TYPES:
        return decode(np.ascontiguousarray(data), NVFP4)
    return fp8_values(2 if weight_type == FP8_E5M2 else 3)[data]


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes yields the lowest field of all its bytes, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(data), -1).astype(np.float32)


@functools.cache
def fp8_values(mantissa_bits: int) -> np.ndarray:
    """What the 256 codes mean in E4M3 or E5M2. Infinity is no use as a weight, and gives NaN."""
    bits, codes = mantissa_bits, np.arange(128)
    exponents, fractions = codes >> bits, (codes & (1 << bits) - 1) / (1 << bits)
    bias = (1 << 6 - bits) - 1
    sizes = np.ldexp(fractions + (exponents > 0), np.maximum(exponents, 1) - bias)
    sizes[127 if bits == 3 else 124 :] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def encode(values: np.ndarray, weight_type: WeightType) -> np.ndarray:
    """From float32 [rows, width] to uint8 [rows, row bytes], rounding as llama.cpp does."""
    import gguf

    return gguf.quantize(values, gguf.GGMLQuantizationType[weight_type.name]).view(np.uint8)
