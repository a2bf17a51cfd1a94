"""Reads a tile of weights, in any of the layouts that layout.py describes."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import struct

import triton
import triton.language as tl

from stages.kernels.cuda.arithmetic import IS_INTERPRETED
from stages.kernels.reference.decoding import IQ4_VALUES

# Each value plus 128 is a byte, and each of these words holds four.
_IQ4_0, _IQ4_4, _IQ4_8, _IQ4_12 = map(
    tl.constexpr, struct.unpack("<4i", bytes(value + 128 for value in IQ4_VALUES))
)


@triton.jit
def load_weights(
    data,
    rows,
    start,
    NUM_OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    SCALING: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """[rows, COLUMNS] from column `start`, and zeros past the width. Every row must exist."""
    if SCALING == "float":
        columns = start + tl.arange(0, COLUMNS)[None, :]
        at = data + rows[:, None].to(tl.int64) * WIDTH + columns
        weights = tl.load(at) if WIDTH % COLUMNS == 0 else tl.load(at, columns < WIDTH, other=0.0)
    else:
        tl.static_assert(COLUMNS == 128)
        weights = _unpack(data, rows[:, None], start // 128, NUM_OUTPUTS, WIDTH, HIGH_BITS, SCALING)
    return weights


@triton.jit
def _unpack(
    data,
    rows,
    tile,
    NUM_OUTPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    HIGH_BITS: tl.constexpr,
    SCALING: tl.constexpr,
):
    PADDED: tl.constexpr = (NUM_OUTPUTS + 3) // 4 * 4
    COUNT: tl.constexpr = (WIDTH + 127) // 128 * PADDED
    LOW_BITS: tl.constexpr = 2 if SCALING == "nested narrow" else 4
    IS_TABLE: tl.constexpr = (SCALING == "table") | (SCALING == "nested table")
    RANGE: tl.constexpr = 256 if IS_TABLE else 1 << (LOW_BITS + HIGH_BITS)
    item = tile * PADDED + rows
    if LOW_BITS == 4:
        low = tl.load(data + item * 16 + tl.arange(0, 16)[None, :])  # a word has 8 weights
    else:
        low = _fields(data, item, 16, 16)
    high = low
    if HIGH_BITS > 0:
        high = _fields(data + 4 * LOW_BITS * COUNT, item, 16, 8 * HIGH_BITS)

    scales = data + 4 * (LOW_BITS + HIGH_BITS) * COUNT
    if (SCALING == "centred") | (SCALING == "table"):
        scale = _half(_fields(scales, item, 4, 16))
        least = scale * -(RANGE // 2)
    elif SCALING == "min":
        pair = _fields(scales, item, 4, 32)
        scale, least = _half(pair), _half(pair >> 16)
    elif SCALING == "exponent":
        exponent = tl.maximum((_fields(scales, item, 4, 8) & 255) - 1, 0)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
        least = scale  # unused, since these codes have signs
    else:
        WORDS: tl.constexpr = 1 if IS_TABLE else 2
        supers = tl.load(scales + WORDS * COUNT + tile // 2 * PADDED + rows)
        if SCALING == "nested min":
            pair = _fields(scales, item, 4, 16)
            scale = _half(supers) * (pair & 255).to(tl.float32)
            least = -_half(supers >> 16) * (pair >> 8 & 255).to(tl.float32)
        else:
            scale = _half(supers) * (_fields(scales, item, 4 * WORDS, 8) << 24 >> 24).to(tl.float32)
            least = scale * -(RANGE // 2)
    bias = _for_each_word(least - scale * RANGE)
    scale = _for_each_word(scale)

    # Joins keep a word's weights in the thread that loaded it.
    even = tl.join(
        _pair(low, high, scale, bias, 0, LOW_BITS, HIGH_BITS, SCALING),
        _pair(low, high, scale, bias, 2, LOW_BITS, HIGH_BITS, SCALING),
    )
    odd = tl.join(
        _pair(low, high, scale, bias, 1, LOW_BITS, HIGH_BITS, SCALING),
        _pair(low, high, scale, bias, 3, LOW_BITS, HIGH_BITS, SCALING),
    )
    return tl.reshape(tl.join(even, odd), (rows.shape[0], 128))


@triton.jit
def _fields(plane, item, COUNT: tl.constexpr, BITS: tl.constexpr):
    """[rows, COUNT], each in the low bits of a word. Whole words load ahead; bytes would not."""
    index = tl.arange(0, COUNT)[None, :]
    PER_WORD: tl.constexpr = 32 // BITS
    words = tl.load(plane + item * (COUNT // PER_WORD) + index // PER_WORD)
    return words >> (index % PER_WORD * BITS)


@triton.jit
def _half(word):
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _for_each_word(x):
    spread = tl.broadcast_to(x[:, :, None], (x.shape[0], x.shape[1], 16 // x.shape[1]))
    return tl.reshape(spread, (x.shape[0], 16))


@triton.jit
def _pair(
    low, high, scale, bias,
    INDEX: tl.constexpr, LOW_BITS: tl.constexpr, HIGH_BITS: tl.constexpr, SCALING: tl.constexpr,
):  # fmt: skip
    """Weights INDEX and INDEX + 4 of each word."""
    if SCALING == "exponent":
        first, second = _fp4(low, INDEX) * scale, _fp4(low, INDEX + 4) * scale
    elif (SCALING == "table") | (SCALING == "nested table"):
        first = tl.fma(_raised_entry(low >> 4 * INDEX), scale, bias)
        second = tl.fma(_raised_entry(low >> 4 * INDEX + 16), scale, bias)
    else:
        first = tl.fma(_raised_code(low, high, INDEX, LOW_BITS, HIGH_BITS), scale, bias)
        second = tl.fma(_raised_code(low, high, INDEX + 4, LOW_BITS, HIGH_BITS), scale, bias)
    return tl.join(first, second)


@triton.jit
def _raised_code(low, high, INDEX: tl.constexpr, LOW_BITS: tl.constexpr, HIGH_BITS: tl.constexpr):
    """2 ** bits + code, built in a float's mantissa, because converting an integer is slow."""
    BITS: tl.constexpr = LOW_BITS + HIGH_BITS
    AT: tl.constexpr = 23 - BITS
    moved = _shifted(low, AT - LOW_BITS * INDEX)
    bits = _and_or(moved, ((1 << LOW_BITS) - 1) << AT, (127 + BITS) << 23)
    if HIGH_BITS > 0:
        moved = _shifted(high, AT + LOW_BITS - HIGH_BITS * INDEX)
        bits |= moved & (((1 << HIGH_BITS) - 1) << (AT + LOW_BITS))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _raised_entry(code):
    """Likewise 256 + the byte that the lowest four bits stand for in the IQ4 types."""
    is_odd = (code & 4) != 0
    below, above = tl.where(is_odd, _IQ4_4, _IQ4_0), tl.where(is_odd, _IQ4_12, _IQ4_8)
    entry = tl.where((code & 8) != 0, above, below) >> ((code & 3) << 3)
    return _and_or(entry << 15, 255 << 15, 135 << 23).to(tl.float32, bitcast=True)


@triton.jit
def _fp4(low, INDEX: tl.constexpr):
    """Twice a code's value. Its bits, put in the places of a float32's, give 2 ** -126 of it."""
    size = _shifted(low, 22 - 4 * INDEX) & (7 << 22)
    return (size | (low >> (4 * INDEX + 3) << 31)).to(tl.float32, bitcast=True) * 2.0**127


@triton.jit
def _shifted(x, LEFT: tl.constexpr):
    return x << LEFT if LEFT >= 0 else x >> -LEFT


@triton.jit
def _and_or(x, MASK: tl.constexpr, BITS: tl.constexpr):
    """x & MASK | BITS in one instruction. With two constants the compiler would spend two."""
    mask, bits = tl.full(x.shape, MASK, tl.int32), tl.full(x.shape, BITS, tl.int32)
    if IS_INTERPRETED:
        x = x & mask | bits
    else:
        x = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", [x, mask, bits], tl.int32, True, 1
        )
    return x
