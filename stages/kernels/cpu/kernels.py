"""The operations, each recorded as calls into the C library."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy import ndarray as Array

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import F32, TYPE_NUMBERS, WeightType
from stages.kernels.cpu.batch import TILE_TOKENS, CpuBatch
from stages.kernels.cpu.library import Pool, Program, Struct, load_library, uses_avx2
from stages.kernels.cpu.matrix import PackedMatrix
from stages.kernels.cpu.memory import Arena, zeros
from stages.kernels.cpu.sampler import CpuSampler
from stages.kernels.interface import HEAD_ROWS
from stages.model.rope import Rope
from stages.model.spec import Attention, Experts, Mlp
from stages.step import BLOCK_SIZE


class CpuKV(Struct):
    """`Cache` in csrc/kv_cache.h."""

    def __init__(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> None:
        self.head_size = size = attention.head_size
        shape = (num_blocks, attention.num_kv_heads, BLOCK_SIZE * (2 * size + -size % 8))
        self.pages = zeros(shape, np.float32 if kv_type == F32 else np.float16)
        super().__init__(
            self.pages, TYPE_NUMBERS[kv_type], attention.num_heads, attention.num_kv_heads, size
        )

    def read(self, blocks: Sequence[int]) -> Array:
        pages, size = self.pages[list(blocks)], self.head_size
        if size % 8:
            keys, values = np.split(pages, [BLOCK_SIZE * size], axis=2)
            values = values.reshape(*pages.shape[:2], BLOCK_SIZE, -1)[..., :size]
            pages = np.concatenate([keys, values.reshape(keys.shape)], axis=2)
        return pages.reshape(*pages.shape[:2], 2, -1)

    def write(self, blocks: Sequence[int], pages: Array) -> None:
        shape, size = pages.shape[:2], self.head_size
        if size % 8:
            values = pages[:, :, 1].reshape(*shape, BLOCK_SIZE, size)
            values = np.pad(values, [(0, 0)] * 3 + [(0, -size % 8)])
            pages = np.concatenate([pages[:, :, 0], values.reshape(*shape, -1)], axis=2)
        self.pages[list(blocks)] = pages.reshape(*shape, -1)


class _Routing(Struct):
    """`Routing` in csrc/experts.h."""

    def __init__(self, experts: Experts, max_tokens: int) -> None:
        self.max_rows = max_tokens * experts.num_chosen
        chosen, weights, rows, self.tokens = zeros((4, self.max_rows), np.int32)
        runs = zeros((self.max_rows, 3), np.int32)
        sizes = (experts.count, experts.num_chosen)
        super().__init__(0, 0, *sizes, chosen, weights, rows, self.tokens, runs)


class CpuKernels:
    name = "cpu"
    is_exact = True
    head_rows = HEAD_ROWS["cpu"]

    def __init__(self, threads: int, is_portable: bool = False) -> None:
        self._library = load_library()
        self._pool = Pool(threads, use_avx2=not is_portable and uses_avx2())
        self._arena = Arena()
        self._spares: dict[tuple[object, ...], Array] = {}

    def matrix(self, parts: Sequence[Tensor], bias: Array | None) -> PackedMatrix:
        return PackedMatrix(parts, None if bias is None else self.vector(bias), self._arena)

    def vector(self, values: Array) -> Array:
        return np.ascontiguousarray(values, np.float32)

    def buffer(self, max_rows: int, width: int) -> Array:
        return zeros((max_rows, width), np.float32)

    def kv_cache(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> CpuKV:
        return CpuKV(attention, kv_type, num_blocks)

    def read_kv(self, kv: CpuKV, blocks: Sequence[int]) -> Array:
        return kv.read(blocks)

    def write_kv(self, kv: CpuKV, blocks: Sequence[int], pages: Array) -> None:
        kv.write(blocks, pages)

    def batch(self, max_rows: int) -> CpuBatch:
        return CpuBatch(max_rows)

    def write(self, buffer: Array, rows: Array) -> None:
        buffer[: len(rows)] = rows

    def read(self, buffer: Array, num_rows: int) -> Array:
        return buffer[:num_rows].copy()

    def sampler(self, logits: Array) -> CpuSampler:
        return CpuSampler(self._pool, logits)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        program = Program(self._pool)
        self._add = program.add
        operations()
        del self._add
        return program.replay

    def embed(self, batch: CpuBatch, table: PackedMatrix, scale: float, out: Array) -> None:
        batch.limit_indices(table.num_rows)
        self._add("embed", batch, table, float(scale), out)

    def gather(self, batch: CpuBatch, x: Array, out: Array) -> None:
        batch.limit_indices(len(x))
        self._add("gather", batch, x, x.shape[1], out)

    def norm(
        self, batch: CpuBatch, x: Array, weight: Array, eps: float, out: Array, add: bool = False
    ) -> None:
        self._add("norm", batch, x, weight, x.shape[1], float(eps), add, out)

    def linear(
        self,
        batch: CpuBatch,
        x: Array,
        matrix: PackedMatrix,
        out: Array,
        add: bool = False,
        scale: float = 1.0,
    ) -> None:
        assert (x.shape[1], out.shape[1]) == (matrix.width, matrix.num_rows)
        inputs = self._inputs(batch, x, [matrix])
        self._add("linear", batch, Struct(matrix), None, None, *inputs, float(scale), add, out)

    def norm_heads(
        self,
        batch: CpuBatch,
        qkv: Array,
        attention: Attention,
        q_weight: Array,
        k_weight: Array,
        eps: float,
    ) -> None:
        sizes = (attention.num_heads, attention.num_kv_heads, attention.head_size)
        self._add("norm_heads", batch, qkv, q_weight, k_weight, float(eps), *sizes)

    def angles(self, batch: CpuBatch, rope: Rope, out: Array) -> None:
        variants = np.array(rope.variants, np.float32)
        self._add("angles", batch, variants, rope.width // 2, len(variants), float(rope.scale), out)

    def rotate_and_store(
        self, batch: CpuBatch, qkv: Array, angles: Array, attention: Attention, kv: CpuKV
    ) -> None:
        batch.limit_blocks(len(kv.pages))
        self._add("rotate", batch, qkv, angles, attention.rope.width // 2, kv)

    def attend(
        self,
        batch: CpuBatch,
        qkv: Array,
        attention: Attention,
        kv: CpuKV,
        out: Array,
        sinks: Array | None = None,
    ) -> None:
        scoring = (float(attention.scale), float(attention.cap or 0), attention.window or 0)
        self._add("attend", batch, qkv, qkv.shape[1], kv, sinks, *scoring, TILE_TOKENS, out)

    def gate(self, batch: Struct, gate_up: Array, mlp: Mlp, out: Array) -> None:
        self._add("gate", batch, gate_up, mlp.size, mlp.activation == "gelu_tanh", out)

    def experts(
        self,
        batch: CpuBatch,
        x: Array,
        logits: Array,
        mlp: Mlp,
        gate_up: Sequence[PackedMatrix],
        down: Sequence[PackedMatrix],
        scale: float,
        out: Array,
    ) -> None:
        assert mlp.experts is not None
        routing = _Routing(mlp.experts, len(x))
        both = self._spare("gate_up", routing.max_rows, 2 * mlp.size)
        gated = self._spare("gated", routing.max_rows, mlp.size)
        outputs = self._spare("outputs", routing.max_rows, out.shape[1])
        self._add("route", batch, logits, routing, mlp.experts.renormalises, float(scale))
        self._add("sort", batch, routing)
        inputs = (routing.tokens, *self._inputs(batch, x, gate_up))
        self._add("linear", routing, Struct(*gate_up), routing, *inputs, 1.0, False, both)
        self.gate(routing, both, mlp, gated)
        sorted_inputs = (None, *self._inputs(routing, gated, down))
        self._add("linear", routing, Struct(*down), routing, *sorted_inputs, 1.0, False, outputs)
        self._add("mix", batch, routing, outputs, out.shape[1], out)

    def cap(self, batch: CpuBatch, x: Array, cap: float) -> None:
        self._add("cap", batch, x, x.shape[1], float(cap))

    def _inputs(
        self, rows: Struct, x: Array, matrices: Sequence[PackedMatrix]
    ) -> tuple[Array, Array | None]:
        """x as floats, and as 8-bit blocks if any of the matrices wants those."""
        if not any(matrix.is_quantised for matrix in matrices):
            return x, None
        blocks = self._spare("blocks", len(x), self._library.sl_input_bytes(x.shape[1]) // 4)
        self._add("quantize", rows, x, x.shape[1], blocks)
        return x, blocks

    def _spare(self, purpose: str, max_rows: int, width: int) -> Array:
        """A buffer for use within one operation, and so shared by all."""
        key = (purpose, max_rows, width)
        if key not in self._spares:
            self._spares[key] = self.buffer(max_rows, width)
        return self._spares[key]
