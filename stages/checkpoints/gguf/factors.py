"""NVFP4 and FP8 matrices of a GGUF file, whose factor is a tensor of its own."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

import numpy as np

from stages.errors import damaged
from stages.tensors.blocks import join_fields
from stages.tensors.codec import encode, fp8_values
from stages.tensors.fp4 import nvfp4_type
from stages.tensors.fp8 import FP8_TYPES, fp8_type
from stages.tensors.scaled import E4M3
from stages.tensors.tensor import Extent, Tensor
from stages.tensors.weight_types import F32, NVFP4


@dataclass(frozen=True, kw_only=True)
class FactoredTensor(Tensor):
    """It reads as a type whose every block begins with the factor."""

    name: str  # in the file, for messages
    factors: Tensor | None  # one for each matrix of a stack. A file leaves out a factor of 1.

    @property
    def extents(self) -> list[Extent]:
        return super().extents + (self.factors.extents if self.factors else [])

    def moved(self, paths: Mapping[str, str]) -> Tensor:
        factors = self.factors and self.factors.moved(paths)
        return replace(self, path=paths.get(self.path, self.path), factors=factors)

    def item(self, index: int) -> Tensor:
        own = replace(self, factors=self.factors and self.factors.rows(index, index + 1))
        return Tensor.item(own, index)

    def read_floats(self) -> np.ndarray:
        raise damaged(self.path, f"{self.name[:100]!r} is quantised, where floats belong")

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        factor = self.factors.read_floats() if self.factors else np.ones(1, np.float32)
        is_fp8 = self.stored_type == E4M3
        if not np.isfinite(factor).all() or (is_fp8 and (rows & 0x7F).max() == 0x7F):
            raise damaged(self.path, f"{self.name[:100]!r} has a weight or scale that is NaN")
        if is_fp8 and self.type not in FP8_TYPES[E4M3]:
            return encode(fp8_values(3).take(rows) * factor, self.type)
        num_blocks = self.shape[1] // self.type.block_size
        return join_fields(num_blocks, np.broadcast_to(factor, (len(rows), num_blocks)), rows)


def join_factors(tensors: Mapping[str, Tensor], kept_apart: Container[str]) -> dict[str, Tensor]:
    """Each X.weight takes its X.scale, unless the model itself applies that."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if tensor.stored_type not in (NVFP4, E4M3):
            continue
        own, width = f"{name.removesuffix('.weight')}.scale", tensor.shape[-1]
        factors = None if own in kept_apart else joined.pop(own, None)
        if factors is None and tensor.stored_type == NVFP4:
            continue
        count = tensor.shape[0] if len(tensor.shape) > 2 else 1
        if factors and (factors.shape != (count,) or factors.type != F32):
            found = f"{factors.type.name} of shape {list(factors.shape)}"
            raise damaged(factors.path, f"{own[:100]!r} is {found}, and not F32 of shape [{count}]")
        held = nvfp4_type(width) if tensor.stored_type == NVFP4 else fp8_type(E4M3, width)
        fields = vars(replace(tensor, converted_type=held))
        joined[name] = FactoredTensor(**fields, name=name, factors=factors)
    return joined
