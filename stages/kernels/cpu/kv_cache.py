"""One layer's KV cache. csrc/kv_cache.h describes the layout."""

from collections.abc import Sequence

import numpy as np
from numpy import ndarray as Array

from stages.kernels.cpu.library import Struct
from stages.kernels.cpu.memory import zeros
from stages.model.spec import Attention
from stages.step import BLOCK_SIZE
from stages.tensors.weight_types import F32, TYPE_NUMBERS, WeightType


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
