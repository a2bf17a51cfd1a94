"""What the cuda kernels allocate, and the copies to and from it."""

from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor as Array

from stages.kernels.cuda.batch import CudaBatch
from stages.kernels.cuda.buffer import Buffer
from stages.kernels.cuda.device import Device
from stages.kernels.cuda.matrix import CudaMatrix, Room
from stages.kernels.cuda.recurrence import CudaRuns
from stages.kernels.cuda.sampler import CudaSampler
from stages.kernels.interface import MatrixSource
from stages.kernels.reference.decoding import FLOAT_TYPES
from stages.kernels.reference.pages import from_pages, to_pages
from stages.model.layers import Attention, Recurrence
from stages.step import BLOCK_SIZE
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType


class CudaStorage:
    """Keeps nothing that it hands out, so a Decoder's memory and graphs are freed with it."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def matrix(self, parts: Sequence[Tensor], bias: np.ndarray | None) -> CudaMatrix:
        return next(self.matrices([(parts, bias)]))

    def matrices(self, sources: Sequence[MatrixSource]) -> Iterator[CudaMatrix]:
        with self._device.selected():
            room = Room(self._device, (part for parts, _ in sources for part in parts))
        for parts, bias in sources:
            with self._device.selected():
                matrix = CudaMatrix(room, parts, None if bias is None else self.vector(bias))
            yield matrix

    def vector(self, values: np.ndarray) -> Array:
        with self._device.selected():
            return torch.tensor(values, dtype=torch.float32, device=self._device.place)

    def buffer(self, max_rows: int, width: int) -> Buffer:
        return Buffer(self._device, max_rows, width)

    def kv_cache(self, attention: Attention, kv_type: WeightType, num_blocks: int) -> Array:
        """In each block, the heads of the keys come before those of the values."""
        shape = (num_blocks, 2 * attention.num_kv_heads, BLOCK_SIZE, attention.head_size)
        with self._device.selected():
            return torch.empty(shape, dtype=FLOAT_TYPES[kv_type.name], device=self._device.place)

    def read_kv(self, kv: Array, blocks: Sequence[int]) -> np.ndarray:
        with self._device.selected():
            return to_pages(*kv[list(blocks)].chunk(2, dim=1))

    def write_kv(self, kv: Array, blocks: Sequence[int], pages: np.ndarray) -> None:
        with self._device.selected():
            kv[list(blocks)] = torch.cat(from_pages(pages, kv), dim=1)

    def states(self, recurrence: Recurrence, num_slots: int) -> Array:
        with self._device.selected():
            return self._device.zeros(num_slots, recurrence.state_size)

    def copy_state(self, states: Array, source: int | None, target: int) -> None:
        with self._device.selected():
            states[target] = 0 if source is None else states[source]

    def batch(self, max_rows: int) -> CudaBatch:
        return CudaBatch(self._device, max_rows)

    def runs(self, batch: CudaBatch) -> CudaRuns:
        return CudaRuns(self._device, batch)

    def write(self, buffer: Buffer, rows: np.ndarray) -> None:
        with self._device.selected():
            self._device.receive(rows, buffer.given.array[: len(rows)])

    def read(self, buffer: Buffer, num_rows: int) -> npt.ArrayLike:
        with self._device.selected():
            return self._device.send(buffer.contents.array[:num_rows])

    def sampler(self, logits: Buffer) -> CudaSampler:
        with self._device.selected():
            return CudaSampler(self._device, logits)
