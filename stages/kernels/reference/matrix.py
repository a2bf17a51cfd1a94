"""Weights that keep the file's bytes, and are decoded a slab at a time when they are used."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import WeightType

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _half(blocks: torch.Tensor, offset: int) -> torch.Tensor:
    return blocks[:, offset : offset + 2].contiguous().view(torch.float16).float()


def _q8_0(blocks: torch.Tensor) -> torch.Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


# From uint8 [blocks, block bytes] to float32 [blocks, block size].
_DECODERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {"Q8_0": _q8_0}


def decode(rows: torch.Tensor, weight_type: WeightType) -> torch.Tensor:
    """From uint8 [rows, row bytes] to float32 [rows, width]."""
    if weight_type.name in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[weight_type.name]).float()
    blocks = rows.reshape(-1, weight_type.block_bytes)
    return _DECODERS[weight_type.name](blocks).reshape(len(rows), -1)


class RawMatrix:
    def __init__(
        self, parts: Sequence[Tensor], bias: np.ndarray | None, device: torch.device
    ) -> None:
        self._parts = [(self._read(part, device), part.type) for part in parts]
        self._bias = None if bias is None else torch.tensor(bias, device=device)
        slab_weights = 1 << (20 if device.type == "cpu" else 24)  # within a CPU's cache
        self._slab_rows = max(1, slab_weights // parts[0].shape[1])

    @staticmethod
    def _read(tensor: Tensor, device: torch.device) -> torch.Tensor:
        shape = (tensor.shape[0], tensor.type.row_bytes(tensor.shape[1]))
        rows = torch.empty(shape, dtype=torch.uint8, device=device)
        for start, slab in tensor.read_slabs():
            rows[start : start + len(slab)] = torch.from_numpy(slab)
        return rows

    def lookup(self, indices: torch.Tensor) -> torch.Tensor:
        ((rows, weight_type),) = self._parts
        return decode(rows[indices], weight_type)

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        products = [
            x @ decode(slab, weight_type).T
            for rows, weight_type in self._parts
            for slab in rows.split(self._slab_rows)
        ]
        y = torch.cat(products, dim=1)
        return y if self._bias is None else y + self._bias
