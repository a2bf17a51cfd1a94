"""What a layer is made of: parts, each of which adds to the residual stream in its turn."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu_tanh", "sigmoid"]
# The kernels' matrices and vectors, by canonical name without the layer's number.
LayerWeights: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Cost:
    """What the planner needs to know of a part, for one token."""

    work: int  # multiplications, however long the sequence is
    work_per_key: int = 0  # and for each token before it
    # Floats in its buffers, by purpose and width. Parts that give the same key share the buffer.
    buffers: Mapping[tuple[str, int], int] = field(default_factory=dict)
    input_widths: tuple[int, ...] = ()  # of what it multiplies by weights, besides the stream


class Part(ABC):
    """A frozen dataclass of settings. Those that are not at their defaults identify the model."""

    @abstractmethod
    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        """Its tensors, by canonical name. Matrices are [outputs, inputs]."""

    @abstractmethod
    def cost(self, model: "ModelSpec") -> Cost: ...

    def load(self, reader: "Reader") -> LayerWeights:
        """Read the tensors that need stacking or other preparation. The rest load as they are."""
        return {}

    @abstractmethod
    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        """Call its operations, while the kernels record. It must not branch on a Step."""
