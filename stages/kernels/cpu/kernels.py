"""The operations, each recorded as calls into the C library."""

from collections.abc import Callable, Sequence

import numpy as np

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import F32, TYPE_NUMBERS, WeightType
from stages.kernels.cpu.batch import TILE_TOKENS, CpuBatch
from stages.kernels.cpu.library import Pool, Program, Struct, load_library
from stages.kernels.cpu.matrix import PackedMatrix
from stages.kernels.cpu.memory import Arena, zeros
from stages.kernels.cpu.sampler import CpuSampler
from stages.model.rope import Rope
from stages.model.spec import Attention
from stages.step import BLOCK_SIZE


class CpuKV(Struct):
    """`Cache` in csrc/kv_cache.h."""

    def __init__(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> None:
        size = attention.head_size
        shape = (num_blocks, attention.num_kv_heads, BLOCK_SIZE * (2 * size + -size % 8))
        self.pages = zeros(shape, np.float32 if kv_type == F32 else np.float16)
        super().__init__(
            self.pages, TYPE_NUMBERS[kv_type], attention.num_heads, attention.num_kv_heads, size
        )


class CpuKernels:
    name = "cpu"
    is_exact = True

    def __init__(self, threads: int, is_portable: bool = False) -> None:
        self._library = load_library()
        self._pool = Pool(threads, use_avx2=not is_portable and bool(self._library.sl_has_avx2()))
        self._arena = Arena()
        self._quantised: dict[tuple[int, ...], np.ndarray] = {}

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> PackedMatrix:
        return PackedMatrix(parts, None if bias is None else self.vector(bias), self._arena)

    def vector(self, values: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(values, np.float32)

    def buffer(self, max_rows: int, width: int) -> np.ndarray:
        return zeros((max_rows, width), np.float32)

    def kv_cache(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> CpuKV:
        return CpuKV(attention, kv_type, num_blocks)

    def batch(self, max_rows: int) -> CpuBatch:
        return CpuBatch(max_rows)

    def write(self, buffer: np.ndarray, rows: np.ndarray) -> None:
        buffer[: len(rows)] = rows

    def read(self, buffer: np.ndarray, num_rows: int) -> np.ndarray:
        return buffer[:num_rows].copy()

    def sampler(self, logits: np.ndarray) -> CpuSampler:
        return CpuSampler(self._pool, logits)

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        program = Program(self._pool)
        self._add = program.add
        operations()
        del self._add
        return program.replay

    def embed(self, batch: CpuBatch, table: PackedMatrix, out: np.ndarray) -> None:
        batch.limit_indices(table.num_rows)
        self._add("embed", batch, table, 1.0, out)

    def gather(self, batch: CpuBatch, x: np.ndarray, out: np.ndarray) -> None:
        batch.limit_indices(len(x))
        self._add("gather", batch, x, x.shape[1], out)

    def norm(
        self, batch: CpuBatch, x: np.ndarray, weight: np.ndarray, eps: float, out: np.ndarray
    ) -> None:
        self._add("norm", batch, x, weight, x.shape[1], float(eps), False, out)

    def linear(
        self,
        batch: CpuBatch,
        x: np.ndarray,
        matrix: PackedMatrix,
        out: np.ndarray,
        add: bool = False,
    ) -> None:
        assert (x.shape[1], out.shape[1]) == (matrix.width, matrix.num_rows)
        quantised = self._quantize(batch, x) if matrix.is_quantised else None
        self._add("linear", batch, Struct(matrix), None, None, x, quantised, 1.0, add, out)

    def angles(self, batch: CpuBatch, rope: Rope, out: np.ndarray) -> None:
        frequencies = np.array([rope.frequencies], np.float32)
        self._add("angles", batch, frequencies, *frequencies.shape[::-1], 1.0, out)

    def rotate_and_store(
        self, batch: CpuBatch, qkv: np.ndarray, angles: np.ndarray, attention: Attention, kv: CpuKV
    ) -> None:
        batch.limit_blocks(len(kv.pages))
        self._add("rotate", batch, qkv, angles, attention.rope.width // 2, kv)

    def attend(
        self, batch: CpuBatch, qkv: np.ndarray, attention: Attention, kv: CpuKV, out: np.ndarray
    ) -> None:
        self._add("attend", batch, qkv, kv, float(attention.scale), 0.0, 0, TILE_TOKENS, out)

    def gate(self, batch: CpuBatch, gate_up: np.ndarray, out: np.ndarray) -> None:
        self._add("gate", batch, gate_up, out.shape[1], False, out)

    def _quantize(self, rows: Struct, x: np.ndarray) -> np.ndarray:
        """The result lasts until the next input of the same shape is quantised."""
        if x.shape not in self._quantised:
            row_bytes = self._library.sl_input_bytes(x.shape[1])
            self._quantised[x.shape] = zeros((len(x), row_bytes), np.uint8)
        self._add("quantize", rows, x, x.shape[1], self._quantised[x.shape])
        return self._quantised[x.shape]
