"""Between the pages of `Kernels.read_kv` and tensors of [blocks, KV heads, 16, head size]."""

import numpy as np
import torch
from torch import Tensor as Array

from stages.step import BLOCK_SIZE


def to_pages(keys: Array, values: Array) -> np.ndarray:
    return torch.stack([keys.mT.flatten(2), values.flatten(2)], dim=2).cpu().numpy()


def from_pages(pages: np.ndarray, like: Array) -> tuple[Array, Array]:
    """Keys and values, with the device and type of `like`."""
    keys, values = torch.tensor(pages, device=like.device).to(like.dtype).unbind(2)
    return keys.unflatten(2, (-1, BLOCK_SIZE)).mT, values.unflatten(2, (BLOCK_SIZE, -1))
