"""Matrix products in Triton, for every weight type.

A few tokens cannot fill a card, so the width is cut into parts that separate programs sum. The cuts
depend on the matrix alone. An exact product of many tokens makes the same cuts inside one program,
and adds the parts in the same order.
"""
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor as Array

from stages.kernels.cuda.arithmetic import TRITON_TYPES, UNFUSED, ceil_div, dot, narrow
from stages.kernels.cuda.batch import CudaBatch
from stages.kernels.cuda.matmul.layout import TILE_WIDTH
from stages.kernels.cuda.matmul.matrix import Segment
from stages.kernels.cuda.matmul.unpacking import load_weights

_MAX_SPLIT_ROWS = 128
_MAX_PARTS = 8
_ROOMY_BYTES = 160 << 10
_SUM_COLUMNS = 512


class Groups(NamedTuple):
    """Which choices of expert went to each one. Choice i writes row i of the output."""

    members: Array  # [experts, max tokens]
    counts: Array  # [experts]
    offsets: Array  # [experts]: from the first expert's weights to its own, in units of 16 bytes
    choices_per_row: int  # of the input
    num_chosen: int


@dataclass(frozen=True)
class Product:
    """One segment's columns of (x @ matrix.T + bias) * scale."""

    segment: Segment
    bias: Array | None  # for the whole matrix
    operand_type: torch.dtype
    shared_bytes: int
    add: bool = False
    scale: float = 1.0

    def run(self, batch: CudaBatch, x: Array, out: Array, is_exact: bool) -> None:
        count, segment, part_width = batch.num_launched, self.segment, self._part_width()
        num_parts, options = ceil_div(segment.width, part_width), self._options(count, out)
        parts = None
        if num_parts > 1 and count <= _MAX_SPLIT_ROWS:
            shape = (min(batch.max_rows, _MAX_SPLIT_ROWS), num_parts, segment.num_rows)
            parts = batch.scratch("parts", *shape)
        elif not is_exact:
            part_width = segment.width
        grid = (*self._grid(count, options), 1 if parts is None else num_parts)
        _multiply[grid](
            x, segment.data, self.bias, out, parts, None, None, None, count, 0, self.scale,
            PART_WIDTH=part_width, CHOICES_PER_ROW=1, **options,
        )  # fmt: skip
        if parts is not None:
            _sum_parts[count, ceil_div(segment.num_rows, _SUM_COLUMNS)](
                parts, self.bias, out, self.scale, num_parts, segment.num_rows,
                segment.first_row, out.shape[1], self.add, _SUM_COLUMNS, **UNFUSED,
            )  # fmt: skip

    def run_grouped(self, count: int, x: Array, out: Array, groups: Groups) -> None:
        """Each expert multiplies the rows that chose it. Programs with none end at once."""
        num_experts, capacity = groups.members.shape
        options = self._options(ceil_div(count * groups.num_chosen, num_experts), out)
        _multiply[(*self._grid(count, options), num_experts)](
            x, self.segment.data, self.bias, out, None, *groups[:3], count, capacity, self.scale,
            PART_WIDTH=self.segment.width, CHOICES_PER_ROW=groups.choices_per_row, **options,
        )  # fmt: skip

    def _part_width(self) -> int:
        # Unpacking has more latency to hide than loading has, so it wants more programs.
        programs = 384 if self.segment.type.is_float else 768
        num_parts = min(_MAX_PARTS, ceil_div(programs, ceil_div(self.segment.num_rows, 64)))
        return max(4, ceil_div(self.segment.width, num_parts * TILE_WIDTH)) * TILE_WIDTH

    def _grid(self, count: int, options: dict[str, Any]) -> tuple[int, int]:
        """Programs that share weights are neighbours, so the weights come from memory once."""
        outputs = ceil_div(self.segment.num_rows, options["OUTPUTS"])
        return ceil_div(count, options["TOKENS"]), outputs

    def _options(self, count: int, out: Array) -> dict[str, Any]:
        """The tile. Its columns, and so the order of a sum, do not depend on `count`."""
        is_roomy = self.shared_bytes >= _ROOMY_BYTES
        tokens = 16 if count <= 16 else 64 if count <= _MAX_SPLIT_ROWS else 128
        if self.operand_type == torch.float32:
            tokens, columns, stages = min(tokens, 64), 32, 3
        elif self.segment.type.is_float:
            columns, stages = 64, 6 if tokens == 16 else 3 + is_roomy
        else:
            tokens = tokens if is_roomy else min(tokens, 64)
            columns, stages = TILE_WIDTH, 3 if is_roomy or tokens == 16 else 2
        return {
            **self.segment.constants,
            **UNFUSED,
            "FIRST_OUTPUT": self.segment.first_row,
            "OUT_WIDTH": out.shape[1],
            "ADD": self.add,
            "OPERAND": TRITON_TYPES[self.operand_type],
            "TOKENS": tokens,
            "OUTPUTS": max(tokens, 64),
            "COLUMNS": columns,
            "num_warps": 8 if tokens == 128 else 4,
            "num_stages": stages,
        }


@triton.jit(do_not_specialize=["count", "capacity"])
def _multiply(
    x, data, bias, out, parts, members, counts, offsets, count, capacity, scale,
    NUM_OUTPUTS: tl.constexpr, WIDTH: tl.constexpr, HIGH_BITS: tl.constexpr, SCALING: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr, OUT_WIDTH: tl.constexpr, ADD: tl.constexpr, OPERAND: tl.constexpr,
    PART_WIDTH: tl.constexpr, CHOICES_PER_ROW: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, whose tile is tall however few the tokens are."""
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    layer = tl.program_id(2)  # the expert, or the part
    if members is not None:
        count = tl.load(counts + layer)
        if tl.program_id(0) * TOKENS >= count:
            return
    is_row = rows < count
    if members is not None:
        rows = tl.load(members + layer * capacity + rows, is_row, other=0)
        data += tl.load(offsets + layer) * (128 // data.dtype.element_ty.primitive_bitwidth)
        if bias is not None:
            bias += layer * OUT_WIDTH
    rows = rows.to(tl.int64)
    x += (rows // CHOICES_PER_ROW * WIDTH)[:, None]
    weight_rows = outputs if NUM_OUTPUTS % OUTPUTS == 0 else tl.minimum(outputs, NUM_OUTPUTS - 1)

    first, stop = 0, WIDTH
    if parts is not None:
        first = layer * PART_WIDTH
        stop = tl.minimum(first + PART_WIDTH, WIDTH)
    total = tl.full((OUTPUTS, TOKENS), 0, tl.float32)
    earlier = total
    for start in range(first, stop, COLUMNS):
        columns = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
        is_there = is_row[:, None]
        if WIDTH % COLUMNS != 0:
            is_there &= columns < WIDTH
        inputs = narrow(tl.load(x + columns, is_there, other=0.0), OPERAND)
        weights = load_weights(
            data, weight_rows, start, NUM_OUTPUTS, WIDTH, HIGH_BITS, SCALING, COLUMNS
        )
        total = dot(narrow(weights, OPERAND), tl.trans(inputs), total)
        if parts is None and PART_WIDTH < WIDTH:  # noqa: SIM102 (decided when compiling)
            if (start + COLUMNS) % PART_WIDTH == 0:
                earlier += total
                total = tl.full((OUTPUTS, TOKENS), 0, tl.float32)
    if parts is None and PART_WIDTH < WIDTH:
        total += earlier

    rows, outputs = rows[None, :], outputs[:, None]
    is_output = outputs < NUM_OUTPUTS
    if parts is None:
        at = FIRST_OUTPUT + outputs
        _finish(total, bias, out + rows * OUT_WIDTH, at, is_row[None, :], is_output, scale, ADD)
    else:
        parts += (rows * tl.num_programs(2) + layer) * NUM_OUTPUTS
        tl.store(parts + outputs, total, is_row[None, :] & is_output)


@triton.jit
def _sum_parts(
    parts, bias, out, scale, NUM_PARTS: tl.constexpr, NUM_OUTPUTS: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr, OUT_WIDTH: tl.constexpr, ADD: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    row, outputs = tl.program_id(0), tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_output = outputs < NUM_OUTPUTS
    total = tl.full((OUTPUTS,), 0, tl.float32)
    for part in tl.static_range(NUM_PARTS):
        total += tl.load(parts + (row * NUM_PARTS + part) * NUM_OUTPUTS + outputs, is_output)
    at = FIRST_OUTPUT + outputs
    _finish(total, bias, out + row * OUT_WIDTH, at, is_output, is_output, scale, ADD)


@triton.jit
def _finish(total, bias, out, outputs, is_row, is_output, scale, ADD: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + outputs, is_output)
    total *= scale
    if ADD:
        total += tl.load(out + outputs, is_row & is_output)
    tl.store(out + outputs, narrow(total, out.dtype.element_ty), is_row & is_output)
