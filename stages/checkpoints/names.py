"""From a format's tensor names to canonical ones, with fused tensors taken apart."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from stages.checkpoints.tensor import Tensor
from stages.errors import StagelineError
from stages.model.spec import ModelSpec

_NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.|$)")


@dataclass(frozen=True)
class Naming:
    """In the tables, "{}" stands for an expert's number. Fused tensors get these names:

    "qkv" and "gate_up", and "experts.gate" and the like for all experts in one stack.
    """

    pattern: str  # its groups are the layer's number or None, the module, and ".bias" or None
    outer: Mapping[str, str]
    inner: Mapping[str, str]  # within a layer
    skipped: str  # known extras, which the text model does not need

    def translate(
        self, source: object, spec: ModelSpec, tensors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each tensor's canonical name, its name in the file, and itself."""
        for file_name, tensor in tensors.items():
            if re.match(self.skipped, file_name):
                continue
            match = re.fullmatch(self.pattern, file_name, re.ASCII)
            layer, module, bias = match.groups() if match else (None, "", None)
            name = (self.outer if layer is None else self.inner).get(_NUMBER.sub("{}", module))
            if name is None or int(layer or 0) >= spec.num_layers:
                raise unread_tensor(source, file_name)
            name = name.format(*_NUMBER.findall(module))
            if layer is None:
                yield name + (bias or ""), file_name, tensor
                continue
            for part, piece in _unfuse(spec, int(layer), name, tensor):
                yield f"{layer}.{part}{bias or ''}", file_name, piece


def _unfuse(spec: ModelSpec, layer: int, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A tensor of the wrong size is left for the check of shapes, which says what is wrong."""
    attention, mlp = spec.attention[layer], spec.mlps[layer]
    prefix, _, last = name.rpartition(".")
    if prefix == "experts" and mlp.experts and tensor.shape[:-2] == (mlp.experts.count,):
        for index in range(mlp.experts.count):
            yield from _unfuse(spec, layer, f"experts.{index}.{last}", tensor.item(index))
        return
    sizes = {
        "qkv": {"q": attention.q_width, "k": attention.kv_width, "v": attention.kv_width},
        "gate_up": {"gate": mlp.size, "up": mlp.size},
    }.get(last)
    if sizes is None or not tensor.shape:
        yield name, tensor
        return
    start = 0
    for index, (part, size) in enumerate(sizes.items(), 1):
        stop = tensor.shape[0] if index == len(sizes) else min(start + size, tensor.shape[0])
        yield name.removesuffix(last) + part, tensor.rows(start, stop)
        start = stop


def unread_tensor(source: object, name: str) -> StagelineError:
    return StagelineError(
        f"{source} has the tensor {name[:100]!r}, which nothing in this architecture reads, so "
        "the output could be wrong. Use the model's original safetensors or a GGUF file of it."
    )
