"""The part of a layer that looks at other tokens, and so has something to remember."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stages.model.part import Cost, LayerWeights, Part, Shape
from stages.model.rope import Rope
from stages.tensors.tensor import Tensor

if TYPE_CHECKING:
    from stages.model.spec import ModelSpec
    from stages.model.workspace import Workspace


class Mixer(Part):
    """Nothing else knows one mixer from another. The rest of the system sees its `states`."""

    @property
    @abstractmethod
    def key_tensor(self) -> str:
        """The tensor whose type chooses the model's KV type, if this is its first mixer."""

    @property
    def source(self) -> int | None:
        """An earlier layer whose states or choice of keys it reads. No split parts the two."""
        return None

    @property
    def ropes(self) -> tuple[Rope, ...]:
        """Their angles are computed once for all the layers of a stage."""
        return ()

    def record_states(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        """As `record`, for rows whose output nothing reads. It may stop once states are kept."""
        self.record(work, weights, layer)


@dataclass(frozen=True)
class NoMixer(Mixer):
    """Of a layer that is only an MLP."""

    key_tensor = ""

    def shapes(self, model: "ModelSpec") -> dict[str, Shape]:
        return {}

    def cost(self, model: "ModelSpec") -> Cost:
        return Cost(0)

    def unfuse(self, name: str, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Files have one name for such a layer's only norm, whatever follows it."""
        return [("mlp_norm" if name == "attn_norm" else name, tensor)]

    def record(self, work: "Workspace", weights: LayerWeights, layer: int) -> None:
        pass
