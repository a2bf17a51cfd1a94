"""A checkpoint: a spec and the place of each tensor. It is small, and holds no weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from stages.checkpoints.names import unread_tensor
from stages.errors import StagelineError
from stages.model.spec import MTP, ModelSpec
from stages.step import Addressing
from stages.tensors.fp8 import FP8_TYPES
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import F16, F32, Q8_0, WeightType

# Small matrices that choose experts or keys, or share out the residual streams.
CHOOSERS = ("router", "expert_ids", "index_weights", "_hc", "_hc_inject")
# Converting a table that stays on disk saves nothing. The input table's rows are still converted
# as they are read, since saved prefixes and batch jobs know a model by the types of its tensors.
_KEPT = (*CHOOSERS, "ngram_table")
_FP8 = {*FP8_TYPES}.union(*FP8_TYPES.values())  # in a file, and as random weights


@dataclass(frozen=True)
class Checkpoint:
    spec: ModelSpec
    tensors: Mapping[str, Tensor]  # by canonical name; a tied head equals the embedding
    chosen_kv_type: WeightType | None = None

    @property
    def kv_type(self) -> WeightType:
        return self.chosen_kv_type or self.default_kv_type

    @property
    def default_kv_type(self) -> WeightType:
        """Float32 weights keep float32 KV."""
        names = (f"{layer}.{mixer.key_tensor}" for layer, mixer in enumerate(self.spec.mixers))
        keys = next((self.tensors[name] for name in names if name in self.tensors), None)
        return F32 if keys and keys.type == F32 else F16

    def with_mtp(self, head: "Checkpoint") -> "Checkpoint":
        """Its embedding is listed again for the last stage, unless that has it as the head."""
        shared = [name for name, t in head.tensors.items() if t == self.tensors["head"]]
        own = {MTP + name: t for name, t in head.tensors.items() if name not in shared}
        return replace(
            self, spec=replace(self.spec, mtp=head.spec), tensors={**self.tensors, **own}
        )

    def without_mtp(self) -> "Checkpoint":
        """All that the output depends on."""
        if self.spec.mtp is None:
            return self
        tensors = {name: t for name, t in self.tensors.items() if not name.startswith(MTP)}
        return replace(self, spec=replace(self.spec, mtp=None), tensors=tensors)

    def tensors_of(self, layers: range) -> dict[str, Tensor]:
        """What the stage with these layers reads."""
        layer_of = self.spec.reading_layer
        return {name: t for name, t in self.tensors.items() if layer_of(name) in layers}

    def page_bytes(self, layer: int, addressing: Addressing) -> int:
        """What one page of this pool takes, in all the states of a layer."""
        states = self.spec.states_of(layer)
        return sum(s.page_bytes(self.kv_type) for s in states if s.addressing is addressing)

    def added_bytes(self, layer: int) -> int:
        """What loading adds to the size of a layer's tensors, on any device."""

        def of_parts(spec: ModelSpec, index: int, owner: str) -> int:
            def tensor(name: str) -> Tensor:
                return self.tensors[f"{owner}{index}.{name}"]

            return sum(part.added_bytes(tensor) for part in spec.parts(index))

        head = self.spec.mtp if layer == self.spec.num_layers - 1 else None
        return of_parts(self.spec, layer, "") + (of_parts(head, 0, MTP) if head else 0)

    def moved(self, paths: Mapping[str, str]) -> "Checkpoint":
        """The same checkpoint, where these files have other paths."""
        return replace(self, tensors={name: t.moved(paths) for name, t in self.tensors.items()})

    def converted(self, weight_type: WeightType) -> "Checkpoint":
        """Hold the float matrices as `weight_type`, where their rows are whole blocks.

        Errors in a choice or the head matter most, so `CHOOSERS` are never quantised, and the
        embeddings and head never below Q8_0. FP8 can be rounded to Q8_0, and to nothing else.
        """

        def convert(name: str, tensor: Tensor) -> Tensor:
            fits = len(tensor.shape) == 2 and tensor.shape[1] % weight_type.block_size == 0
            rounds_fp8 = tensor.stored_type in _FP8 and weight_type == Q8_0
            if not (fits and (tensor.type.is_float or rounds_fp8)) or name.endswith(_KEPT):
                return tensor
            is_table = (
                name.endswith(("embedding", "input_table", "head")) and not weight_type.is_float
            )
            return replace(tensor, converted_type=Q8_0 if is_table else weight_type)

        return replace(self, tensors={name: convert(name, t) for name, t in self.tensors.items()})


def assemble(
    source: object, spec: ModelSpec, found: Sequence[tuple[str, str, Tensor]], is_tied: bool
) -> Checkpoint:
    """Check that the tensors found are the ones that the spec needs, no fewer and no more.

    Each comes with its canonical name and its name in the file.
    """
    tensors = {name: tensor for name, _, tensor in found}
    for name, twin in (("head", "embedding"), ("embedding", "head")):
        if is_tied and twin in tensors:
            tensors.setdefault(name, tensors[twin])
    shapes = {}
    for name, shape in spec.shapes():
        if name not in tensors:
            raise StagelineError(
                f"{source} lacks the tensor {name!r}, which a {spec.family} model with "
                f"{spec.num_layers} layers needs. Download the whole model again."
            )
        shapes[name] = shape
        if name[0].isdigit() and len(shape) == 2 and name not in spec.tables:
            shapes[f"{name}.bias"] = shape[:1]
    for name, file_name, tensor in found:
        if name not in shapes:
            raise unread_tensor(source, file_name)
        if tensor.shape != shapes[name]:
            raise StagelineError(
                f"In {source}, {file_name} gives the shape {list(tensor.shape)}, but the model's "
                f"settings imply {list(shapes[name])}. Use the config that belongs to it."
            )
    return Checkpoint(spec, tensors)
