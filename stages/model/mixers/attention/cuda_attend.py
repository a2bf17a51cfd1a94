"""Paged attention. One program serves some tokens of one sequence, for all the heads of a KV head.

Keys are walked in tiles of absolute position, and tile i belongs to part i % parts. Decode gives
each part to a program of its own, so the launch does not depend on any length. Exact prefill walks
the same parts in turn, with the same tile, and merges them in the same order.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor as Array

from stages.kernels.cuda.arithmetic import (
    UNFUSED,
    ceil_div,
    dot,
    narrow,
    only_if,
    power_of_two,
    soft_cap,
)
from stages.kernels.cuda.batch import LADDER, CudaBatch
from stages.model.mixers.attention.mixer import Attention
from stages.step import BLOCK_SIZE

_MAX_PARTS = 16
_DECODE_PROGRAMS = 1024  # enough to fill any card
_LOG2_E = math.log2(math.e)  # scores are kept in powers of two
_NO_SCORE = tl.constexpr(-1e30)  # finite, so that merging two empty states gives no NaN


def attend(
    batch: CudaBatch,
    qkv: Array,
    attention: Attention,
    kv: Array,
    sinks: Array | None,
    out: Array,
    is_exact: bool,
) -> None:
    heads, size = attention.num_heads, attention.head_size
    inputs = (qkv, kv, sinks, batch.positions, batch.table_starts, batch.tables)
    numbers = (attention.scale * _LOG2_E, attention.cap and attention.cap * _LOG2_E)

    options = _options(attention, kv.element_size(), is_wide=True)
    tiles = batch.tiles(options["QUERIES"] // options["GROUP"])
    if tiles is not None:
        _attend[len(tiles), attention.num_kv_heads, 1](
            *inputs, tiles, out, None, None, *numbers, _MAX_PARTS if is_exact else 1,
            MERGES=is_exact, **options,
        )  # fmt: skip

    options = _options(attention, kv.element_size(), is_wide=is_exact)
    shape = (min(batch.max_rows, LADDER[-1]), heads, _MAX_PARTS)
    sums, weights = batch.scratch("sums", *shape, size), batch.scratch("weights", *shape, 2)
    for start in range(0, batch.num_lone, shape[0]):
        count, rows = min(shape[0], batch.num_lone - start), batch.lone_rows[start:]
        num_parts = ceil_div(_DECODE_PROGRAMS, count * attention.num_kv_heads)
        num_parts = _MAX_PARTS if is_exact else min(num_parts, _MAX_PARTS)
        _attend[count, attention.num_kv_heads, num_parts](
            *inputs, rows, None, sums, weights, *numbers, num_parts, MERGES=False, **options
        )
        some_heads = max(1, 512 // options["COLUMNS"])
        _merge_parts[count, ceil_div(heads, some_heads)](
            sums, weights, sinks, rows, out, num_parts, heads, size, _MAX_PARTS, some_heads,
            options["COLUMNS"], **UNFUSED,
        )  # fmt: skip


def _options(attention: Attention, item_bytes: int, is_wide: bool) -> dict[str, Any]:
    """A wide tile has room for several tokens' queries."""
    group = attention.num_heads // attention.num_kv_heads
    columns = max(16, power_of_two(attention.head_size))
    queries = 16 if not is_wide or columns > 256 else 64 if item_bytes == 2 else 32
    return {
        **UNFUSED,
        "WIDTH": attention.input_width,
        "KV_HEADS": attention.num_kv_heads,
        "GROUP": group,
        "SIZE": attention.head_size,
        "WINDOW": attention.window,
        "BLOCK": BLOCK_SIZE,
        "QUERIES": max(queries, power_of_two(group)),
        "KEYS": max(16, min(64, (1 << 14) // (columns * item_bytes))),
        "COLUMNS": columns,
        "num_warps": 4,
        "num_stages": 1 if item_bytes > 2 else 2 if columns > 256 else 3,
    }


@triton.jit(do_not_specialize=["num_parts"])
def _attend(
    qkv, kv, sinks, positions, table_starts, tables, work, out, sums, weights, scale, cap,
    num_parts, MERGES: tl.constexpr, WIDTH: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `out`, work is [first row, count]. Without, it is one row, and a part is written."""
    item, kv_head = tl.program_id(0), tl.program_id(1)
    if out is None:
        row, count = tl.load(work + item), 1
    else:
        row, count = tl.load(work + 2 * item), tl.load(work + 2 * item + 1)
    token = tl.arange(0, QUERIES) // GROUP
    head = kv_head * GROUP + tl.arange(0, QUERIES) % GROUP
    columns = tl.arange(0, COLUMNS)[None, :]
    is_there = (token < count)[:, None] & (columns < SIZE)
    rows = (row + token).to(tl.int64)
    at = rows * WIDTH + head * SIZE
    queries = tl.load(qkv + at[:, None] + columns, is_there, other=0.0).to(kv.dtype.element_ty)

    position, table = tl.load(positions + row), tables + tl.load(table_starts + row)
    kv += kv_head * (BLOCK * SIZE)
    if MERGES:
        top, weight, total = _empty(QUERIES, COLUMNS)
        for part in range(num_parts):
            part_top, part_weight, part_total = _walk(
                queries, kv, table, position, token, count, part, num_parts, scale, cap,
                KV_HEADS, SIZE, WINDOW, BLOCK, KEYS,
            )  # fmt: skip
            top, weight, total = _merge(top, weight, total, part_top, part_weight, part_total)
    else:
        top, weight, total = _walk(
            queries, kv, table, position, token, count, tl.program_id(2), num_parts, scale, cap,
            KV_HEADS, SIZE, WINDOW, BLOCK, KEYS,
        )  # fmt: skip

    if out is None:
        state = (item * (KV_HEADS * GROUP) + head) * num_parts + tl.program_id(2)
        tl.store(sums + state[:, None] * SIZE + columns, total, is_there)
        tl.store(weights + 2 * state, top, token < count)
        tl.store(weights + 2 * state + 1, weight, token < count)
    else:
        at = (rows * (KV_HEADS * GROUP) + head) * SIZE
        weight = _with_sinks(weight, top, sinks, head, token < count)
        _store_mean(out + at[:, None] + columns, weight, total, is_there)


@triton.jit
def _walk(
    queries, kv, table, position, token, count, part, num_parts, scale, cap,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WINDOW: tl.constexpr, BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    """One part's state: the top score, the sum of weights, and the weighted sum of values."""
    top, weight, total = _empty(queries.shape[0], queries.shape[1])
    columns = tl.arange(0, queries.shape[1])[None, :]
    oldest, stop, first_tile = 0, position + count, part
    if WINDOW is not None:
        oldest = tl.maximum(position - WINDOW + 1, 0)
        first_tile += (oldest // KEYS - part + num_parts - 1) // num_parts * num_parts
    for tile in range(first_tile, (stop + KEYS - 1) // KEYS, num_parts):
        seen = tile * KEYS + tl.arange(0, KEYS)
        is_key = (seen >= oldest) & (seen < stop)  # other slots may hold anything, even NaN
        block = tl.load(table + seen // BLOCK, is_key, other=0).to(tl.int64)
        at = kv + ((block * (2 * KV_HEADS * BLOCK) + seen % BLOCK) * SIZE)[:, None] + columns
        is_there = is_key[:, None] & (columns < SIZE)
        keys = tl.load(at, is_there, other=0.0)
        values = tl.load(at + KV_HEADS * BLOCK * SIZE, is_there, other=0.0)

        scores = dot(queries, tl.trans(keys), tl.full((queries.shape[0], KEYS), 0, tl.float32))
        scores *= scale
        if cap is not None:
            scores = soft_cap(scores, cap)
        age = (position + token)[:, None] - seen[None, :]
        is_seen = age >= 0
        if WINDOW is not None:
            is_seen &= age < WINDOW
        scores = tl.where(is_seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        fade, shares = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        weight = weight * fade + tl.sum(shares, 1)
        total = dot(shares.to(values.dtype), values, total * fade[:, None])
        top = new_top
    return top, weight, total


@triton.jit(do_not_specialize=["num_parts"])
def _merge_parts(
    sums, weights, sinks, rows, out, num_parts, HEADS: tl.constexpr, SIZE: tl.constexpr,
    MAX_PARTS: tl.constexpr, SOME_HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    item, head = tl.program_id(0), tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS)
    columns = tl.arange(0, COLUMNS)[None, :]
    top, weight, total = _empty(SOME_HEADS, COLUMNS)
    for part in tl.static_range(MAX_PARTS):  # unrolled, so that the loads do not wait in turn
        state = (item * HEADS + head) * num_parts + part
        is_part = only_if(part < num_parts, head < HEADS)
        part_top = tl.load(weights + 2 * state, is_part, other=_NO_SCORE)
        part_weight = tl.load(weights + 2 * state + 1, is_part, other=0.0)
        is_there = is_part[:, None] & (columns < SIZE)
        part_total = tl.load(sums + state[:, None] * SIZE + columns, is_there, other=0.0)
        top, weight, total = _merge(top, weight, total, part_top, part_weight, part_total)
    at = (tl.load(rows + item).to(tl.int64) * HEADS + head[:, None]) * SIZE + columns
    weight = _with_sinks(weight, top, sinks, head, head < HEADS)
    _store_mean(out + at, weight, total, (head < HEADS)[:, None] & (columns < SIZE))


@triton.jit
def _empty(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return top, tl.full((ROWS,), 0, tl.float32), tl.full((ROWS, COLUMNS), 0, tl.float32)


@triton.jit
def _merge(top, weight, total, other_top, other_weight, other_total):
    new_top = tl.maximum(top, other_top)
    fade, other_fade = tl.exp2(top - new_top), tl.exp2(other_top - new_top)
    total = total * fade[:, None] + other_total * other_fade[:, None]
    return new_top, weight * fade + other_weight * other_fade, total


@triton.jit
def _with_sinks(weight, top, sinks, head, is_head):
    """A sink takes its share of the weight, and has no value."""
    if sinks is not None:
        weight += tl.exp2(tl.load(sinks + head, is_head, other=0.0) * 1.4426950408889634 - top)
    return weight


@triton.jit
def _store_mean(out, weight, total, is_there):
    weight = tl.where(weight == 0, 1.0, weight)  # a row of padding
    mean = tl.div_rn(total, tl.broadcast_to(weight[:, None], total.shape))
    tl.store(out, narrow(mean, out.dtype.element_ty), is_there)
