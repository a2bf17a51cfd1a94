"""What a layer remembers, in the terms that the rest of the system needs: addressing and size.

State is kept in pages. What a page means is known only to the mixer and its operations.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from stages.step import Addressing
from stages.tensors.weight_types import WeightType


@dataclass(frozen=True)
class StateSpec:
    """One thing that a mixer keeps between Steps."""

    name: str  # tells apart the states of one layer, in files and messages
    addressing: Addressing
    page_shape: tuple[int, ...]  # as a page is exported, whatever the kernels
    window: int | None = None  # with WINDOW: a token reads this many positions, its own included
    dtype: WeightType | None = None  # a float type; None is the model's KV type

    def __post_init__(self) -> None:
        assert (self.addressing is Addressing.WINDOW) == (self.window is not None)

    def type_with(self, kv_type: WeightType) -> WeightType:
        return self.dtype or kv_type

    def page_bytes(self, kv_type: WeightType) -> int:
        return self.type_with(kv_type).row_bytes(math.prod(self.page_shape))


class LayerState(NamedTuple):
    """A state in its place in a model. Messages know it by its index in `ModelSpec.states`."""

    layer: int
    spec: StateSpec
