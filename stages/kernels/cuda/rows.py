"""The operations that treat each row alone: lookups, norms, gates and the cap."""
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor as Array

from stages.kernels.cuda.arithmetic import (
    TILE_SIZE,
    UNFUSED,
    ceil_div,
    narrow,
    power_of_two,
    soft_cap,
    tile_rows,
)
from stages.kernels.cuda.matmul.layout import TILE_WIDTH
from stages.kernels.cuda.matmul.unpacking import load_weights
from stages.model.mlp import Mlp
from stages.model.part import Activation


def look_up(
    count: int, indices: Array, data: Array, constants: dict[str, object], scale: float, out: Array
) -> None:
    """`constants` describe `data`, as a Segment's do."""
    rows = tile_rows(TILE_WIDTH)
    _look_up[ceil_div(count, rows), ceil_div(out.shape[1], TILE_WIDTH)](
        indices, data, out, count, scale, ROWS=rows, COLUMNS=TILE_WIDTH, **constants, **UNFUSED
    )


def gather(count: int, indices: Array, x: Array, out: Array) -> None:
    as_weights = {"NUM_OUTPUTS": len(x), "WIDTH": x.shape[1], "HIGH_BITS": 0, "SCALING": "float"}
    look_up(count, indices, x, as_weights, 1.0, out)


def norm(
    count: int, x: Array, weight: Array, eps: float, out: Array, add: bool, heads: range = range(1)
) -> None:
    """A row is cut into heads as wide as `weight`, and each of `heads` gets its own norm."""
    columns = power_of_two(len(weight))
    rows, count = tile_rows(columns), count * len(heads)
    _norm[(ceil_div(count, rows),)](
        x, weight, out, count, eps, x.shape[1], len(weight), heads.start, len(heads), add,
        rows, columns, num_warps=8 if columns > TILE_SIZE else 4, **UNFUSED,
    )  # fmt: skip


def gate(count: int, gate_up: Array, mlp: Mlp, out: Array) -> None:
    grid, tile = _tiling(count, mlp.size)
    clamp = (float(mlp.clamp.limit), float(mlp.clamp.steepness)) if mlp.clamp else (None, None)
    _gate[grid](gate_up, out, count, *clamp, mlp.size, mlp.activation, *tile, **UNFUSED)


def modulate(
    count: int, gates: Array, activation: Activation, x: Array, start: int, out: Array
) -> None:
    grid, tile = _tiling(count, out.shape[1])
    widths = (gates.shape[1], x.shape[1], out.shape[1])
    _modulate[grid](gates, x, out, count, start, *widths, activation, *tile, **UNFUSED)


def scale(count: int, x: Array, factor: float) -> None:
    size = count * x.shape[1]
    _scale[(ceil_div(size, TILE_SIZE),)](x, size, factor, TILE_SIZE, **UNFUSED)


def cap(count: int, x: Array, limit: float) -> None:
    size = count * x.shape[1]
    _cap[(ceil_div(size, TILE_SIZE),)](x, size, limit, TILE_SIZE, **UNFUSED)


def _tiling(count: int, width: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The grid and the tile of a kernel that reads two values for each that it writes."""
    columns = min(power_of_two(width), TILE_SIZE // 2)
    rows = tile_rows(2 * columns)
    return (ceil_div(count, rows), ceil_div(width, columns)), (rows, columns)


@triton.jit(do_not_specialize=["count"])
def _look_up(
    indices, data, out, count, scale,
    NUM_OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, HIGH_BITS: tl.constexpr, SCALING: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows, start = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1) * COLUMNS
    chosen = tl.load(indices + rows, rows < count, other=0)
    values = load_weights(data, chosen, start, NUM_OUTPUTS, WIDTH, HIGH_BITS, SCALING, COLUMNS)
    values = narrow(values.to(tl.float32) * scale, out.dtype.element_ty)
    rows, columns = rows[:, None].to(tl.int64), start + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows * WIDTH + columns, values, (rows < count) & (columns < WIDTH))


@triton.jit(do_not_specialize=["count"])
def _norm(
    x, weight, out, count, eps, WIDTH: tl.constexpr, SIZE: tl.constexpr, FIRST_HEAD: tl.constexpr,
    HEADS: tl.constexpr, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    items = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    at = items // HEADS * WIDTH + (FIRST_HEAD + items % HEADS) * SIZE + columns
    is_there = (items < count) & (columns < SIZE)
    values = tl.load(x + at, is_there, other=0.0)
    mean = tl.sum(values * values, 1)[:, None] / SIZE
    mean += mean * 0  # an overflow must become NaN, not a row of zeros
    values = values / tl.sqrt(mean + eps) * tl.load(weight + columns, columns < SIZE)
    if ADD:
        values += tl.load(out + at, is_there)
    tl.store(out + at, narrow(values, out.dtype.element_ty), is_there)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    # GELU is x * sigmoid(steep), as SiLU is, since 1 + tanh(y) is 2 * sigmoid(2 * y).
    steep = 1.5957691216057308 * (x + 0.044715 * x * x * x) if ACTIVATION == "gelu_tanh" else x
    return (1.0 if ACTIVATION == "sigmoid" else x) / (1 + tl.exp(-steep))


@triton.jit(do_not_specialize=["count"])
def _gate(
    gate_up, out, count, limit, steepness,
    SIZE: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_there = (rows < count) & (columns < SIZE)
    gate_up += rows * (2 * SIZE) + columns
    x = tl.load(gate_up, is_there).to(tl.float32)
    up = tl.load(gate_up + SIZE, is_there).to(tl.float32)
    if limit is None:
        gated = _activate(x, ACTIVATION) * up
    else:  # with `where`, which keeps a NaN
        x, up = tl.where(x > limit, limit, x), tl.where(up > limit, limit, up)
        gated = x * _activate(x * steepness, "sigmoid") * (tl.where(up < -limit, -limit, up) + 1)
    tl.store(out + rows * SIZE + columns, narrow(gated, out.dtype.element_ty), is_there)


@triton.jit(do_not_specialize=["count", "start"])
def _modulate(
    gates, x, out, count, start, GATE_WIDTH: tl.constexpr, X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_there = (rows < count) & (columns < WIDTH)
    gates += rows * GATE_WIDTH + (columns * 0 if GATE_WIDTH == 1 else columns)
    gated = _activate(tl.load(gates, is_there).to(tl.float32), ACTIVATION)
    gated *= tl.load(x + rows * X_WIDTH + start + columns, is_there)
    tl.store(out + rows * WIDTH + columns, narrow(gated, out.dtype.element_ty), is_there)


@triton.jit(do_not_specialize=["size"])
def _scale(x, size, factor, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(x + at, tl.load(x + at, at < size) * factor, at < size)


@triton.jit(do_not_specialize=["size"])
def _cap(x, size, limit, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(x + at, soft_cap(tl.load(x + at, at < size), limit), at < size)
