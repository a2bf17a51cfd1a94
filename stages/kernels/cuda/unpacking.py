"""Reads a tile of weights, in any of the layouts that matrix.py describes."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from stages.kernels.cuda.arithmetic import IS_INTERPRETED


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
    item = tile * PADDED + rows
    low = tl.load(data + item * 16 + tl.arange(0, 16)[None, :])  # a word has 8 weights
    high = low
    if HIGH_BITS > 0:
        high = _fields(data + 16 * COUNT, item, 16, 8 * HIGH_BITS)

    scales = data + (16 + 4 * HIGH_BITS) * COUNT
    if SCALING == "centred":
        scale = _half(_fields(scales, item, 4, 16))
        least = scale * -(8 << HIGH_BITS)
    elif SCALING == "min":
        pair = _fields(scales, item, 4, 32)
        scale, least = _half(pair), _half(pair >> 16)
    else:
        supers = tl.load(scales + 2 * COUNT + tile // 2 * PADDED + rows)
        if SCALING == "nested min":
            pair = _fields(scales, item, 4, 16)
            scale = _half(supers) * (pair & 255).to(tl.float32)
            least = -_half(supers >> 16) * (pair >> 8 & 255).to(tl.float32)
        else:
            scale = _half(supers) * (_fields(scales, item, 8, 8) << 24 >> 24).to(tl.float32)
            least = scale * -(8 << HIGH_BITS)
    bias = _for_each_word(least - scale * (16 << HIGH_BITS))
    scale = _for_each_word(scale)

    # Joins keep a word's weights in the thread that loaded it.
    even = tl.join(
        _pair(low, high, scale, bias, 0, HIGH_BITS), _pair(low, high, scale, bias, 2, HIGH_BITS)
    )
    odd = tl.join(
        _pair(low, high, scale, bias, 1, HIGH_BITS), _pair(low, high, scale, bias, 3, HIGH_BITS)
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
def _pair(low, high, scale, bias, INDEX: tl.constexpr, HIGH_BITS: tl.constexpr):
    """Weights INDEX and INDEX + 4 of each word."""
    first = tl.fma(_raised_code(low, high, INDEX, HIGH_BITS), scale, bias)
    return tl.join(first, tl.fma(_raised_code(low, high, INDEX + 4, HIGH_BITS), scale, bias))


@triton.jit
def _raised_code(low, high, INDEX: tl.constexpr, HIGH_BITS: tl.constexpr):
    """2 ** bits + code, built in a float's mantissa, because converting an integer is slow."""
    AT: tl.constexpr = 19 - HIGH_BITS
    moved = low << (AT - 4 * INDEX) if AT >= 4 * INDEX else low >> (4 * INDEX - AT)
    bits = _and_or(moved, 15 << AT, (131 + HIGH_BITS) << 23)
    if HIGH_BITS > 0:
        SHIFT: tl.constexpr = AT + 4 - HIGH_BITS * INDEX
        moved = high << SHIFT if SHIFT >= 0 else high >> -SHIFT
        bits |= moved & (((1 << HIGH_BITS) - 1) << (AT + 4))
    return bits.to(tl.float32, bitcast=True)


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
