"""A checkpoint: a spec and the place of each tensor. It is small, and holds no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import F16, F32, WeightType
from stages.errors import StagelineError
from stages.model.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tensors: Mapping[str, Tensor]  # by canonical name; a tied head equals the embedding

    @property
    def kv_type(self) -> WeightType:
        """Float32 weights keep float32 KV."""
        return F32 if self.tensors["0.k"].type == F32 else F16

    def tensors_of(self, layers: range) -> dict[str, Tensor]:
        """What the stage with these layers reads."""
        owners = {str(layer) for layer in layers}
        if layers.start == 0:
            owners.add("embedding")
        if layers.stop == self.spec.num_layers:
            owners |= {"final_norm", "head"}
        return {name: t for name, t in self.tensors.items() if name.partition(".")[0] in owners}

    def weight_bytes(self, layers: range) -> int:
        return sum(tensor.num_bytes for tensor in set(self.tensors_of(layers).values()))

    def kv_bytes_per_token(self, layers: range) -> int:
        return sum(self.kv_type.row_bytes(2 * self.spec.attention[i].kv_width) for i in layers)

    def converted(self, weight_type: WeightType) -> "Checkpoint":
        """Hold the float matrices as `weight_type`, where their rows are whole blocks."""

        def convert(tensor: Tensor) -> Tensor:
            fits = len(tensor.shape) == 2 and tensor.shape[1] % weight_type.block_size == 0
            if fits and tensor.type.is_float:
                return replace(tensor, converted_type=weight_type)
            return tensor

        return Checkpoint(self.spec, {name: convert(t) for name, t in self.tensors.items()})


def assemble(
    source: object, spec: ModelSpec, found: Mapping[str, Tensor], file_names: Mapping[str, str]
) -> Checkpoint:
    """Check that the tensors found are the ones that the spec needs, no fewer and no more.

    `file_names` maps a canonical name to what the file calls it, for messages.
    """
    shapes = spec.shapes()
    for name in shapes:
        if name not in found:
            raise StagelineError(
                f"{source} lacks the tensor {name!r}, which a {spec.family} model with "
                f"{spec.num_layers} layers needs. Download the whole model again."
            )
    for name, tensor in found.items():
        matrix = shapes.get(name.removesuffix(".bias"), ())
        is_bias = name.endswith(".bias") and name[0].isdigit() and len(matrix) == 2
        expected = matrix[:1] if is_bias else shapes.get(name)
        if expected is None:
            raise unread_tensor(source, file_names.get(name, name))
        if tensor.shape != expected:
            raise StagelineError(
                f"In {source}, {file_names.get(name, name)} has shape {list(tensor.shape)}, but "
                f"the model's settings imply {list(expected)}. Use the config that belongs to "
                "these weights."
            )
    return Checkpoint(spec, found)


def unread_tensor(source: object, name: str) -> StagelineError:
    return StagelineError(
        f"{source} has the tensor {name!r}, which nothing in this architecture reads, so the "
        "output could be wrong. Use the model's original safetensors or a GGUF file of it."
    )
