"""What a layer is made of: parts, each of which adds to the residual stream in its turn."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from stages.errors import StagelineError
from stages.state import StateSpec
from stages.step import Span
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import WeightType

if TYPE_CHECKING:
    from stages.kernels.interface import Buffer, Kernels, Pages
    from stages.model.spec import ModelSpec
    from stages.model.weights import Reader
    from stages.model.workspace import Workspace

Shape = tuple[int, ...]
Activation = Literal["silu", "gelu_tanh", "sigmoid", "relu2"]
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


class Feed(NamedTuple):
    """A buffer that the host fills before each Step, with a row for each token."""

    buffer: "Buffer"
    rows: Callable[[Sequence[Span]], np.ndarray]


def operations_in(package: str, kernels: "Kernels", owner: object) -> Any:
    """The package has reference.py, cpu.py and cuda.py, each with a class `Operations`.

    Each is imported only when it is used.
    """
    module = f"{package}.{kernels.name}"
    if find_spec(module) is None:
        raise StagelineError(
            f"{type(owner).__name__} layers have no {kernels.name} kernels; "
            "use kernels='reference'."
        )
    return import_module(module).Operations(kernels)


class Part(ABC):
    """A frozen dataclass of settings. Those that are not at their defaults identify the model."""

    package: ClassVar[str]  # of the operations that it adds to the kernels' own, if any
    # Among its tensors: those that are only looked up, which stay on disk, and those that a part
    # of layer 0 reads in its place.
    tables: ClassVar[tuple[str, ...]] = ()
    read_by_first_layer: ClassVar[tuple[str, ...]] = ()

    @property
    def states(self) -> tuple[StateSpec, ...]:
        """What it remembers between Steps."""
        return ()

    @abstractmethod
    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        """Its tensors, by canonical name. Matrices are [outputs, inputs]."""

    @abstractmethod
    def cost(self, model: "ModelSpec") -> Cost: ...

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """A tensor of its layer as a file has it, turned into those that `shapes` names."""
        return [(name, tensor)]

    def allocate(
        self, kernels: "Kernels", state: StateSpec, dtype: WeightType, count: int
    ) -> "Pages":
        """Override this where the operations want another layout than the state's page shape."""
        return kernels.pages(state.page_shape, dtype, count)

    def operations(self, kernels: "Kernels") -> Any:
        return operations_in(self.package, kernels, self)

    def feeds(self, work: "Workspace", weights: LayerWeights, layer: int) -> list[Feed]:
        """The buffers that it needs the host to fill, such as with a table's rows."""
        return []

    def load(self, reader: "Reader") -> LayerWeights:
        """Read the tensors that need stacking or other preparation. The rest load as they are."""
        return {}

    def added_bytes(self, tensor: Callable[[str], Tensor]) -> int:
        """What `load` adds to the size of its tensors, which are found by name."""
        return 0

    @abstractmethod
    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        """Call its operations, while the kernels record. It must not branch on a Step."""
