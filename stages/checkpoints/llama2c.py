"""llama2.c checkpoints: the original format, and export versions 1 and 2."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from stages.checkpoints.checkpoint import assemble
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.config.mixers import head_size_of
from stages.checkpoints.config.spec import read_spec
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Files
from stages.errors import StagelineError, unreadable
from stages.model.families.llama import LLAMA
from stages.model.spec import ModelSpec
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import F32, Q8_0

_MAGIC = struct.pack("<I", 0x616B3432)
_VERSIONED_HEADER_BYTES = 256
_BOS, _EOS = 1, 2
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
)
# The order in the file. A name that begins with a dot stands for that tensor of every layer.
_ORIGINAL = "embedding .attn_norm .q .k .v .o .mlp_norm .gate .down .up final_norm rope head"
_VERSIONED = ".attn_norm .mlp_norm final_norm embedding .q .k .v .o .gate .down .up head"


@dataclass(frozen=True)
class Int8Tensor(Tensor):
    """All the int8 values, then a float32 scale for each group. A group may span two rows."""

    group_size: int = 1

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) + 4 * (math.prod(self.shape) // self.group_size)

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        width, size = self.shape[1], self.group_size
        codes = self._read(self.offset + start * width, count * width)
        step = self.stored_type.block_size
        groups = np.arange(start * width, (start + count) * width, step) // size
        at = self.offset + math.prod(self.shape) + 4 * int(groups[0])
        scales = self._read(at, 4 * int(groups[-1] - groups[0] + 1)).view(np.float32)
        scales = scales[groups - groups[0]]
        if self.stored_type == F32:
            return (codes.view(np.int8) * scales).view(np.uint8).reshape(count, -1)
        halves = scales.astype(np.float16).view(np.uint8).reshape(-1, 2)
        return np.hstack([halves, codes.reshape(-1, step)]).reshape(count, -1)


def is_checkpoint(path: Path) -> bool:
    """Tells a checkpoint from a tokenizer, whose first token has the score 0 in this place."""
    try:
        with path.open("rb") as file:
            return any(file.read(8)[4:])
    except OSError as error:
        raise unreadable(path, error) from None


def open_llama2c(files: Files, name: str, start: bytes, theta: float | None) -> ModelSource:
    """`start` is the file's first bytes. The format does not store RoPE's theta."""
    path, start = files.fetch(name), start.ljust(64, b"\0")
    if start.startswith(_MAGIC):
        version, *sizes, is_tied, group_size = struct.unpack_from("<8i?i", start, len(_MAGIC))
        if version not in (1, 2):
            raise _refusal(path, f"its version is {version}, and only 1 and 2 exist")
        order, offset = _VERSIONED, _VERSIONED_HEADER_BYTES
    else:
        version, group_size, sizes = 0, 0, list(struct.unpack_from("<7i", start))
        is_tied, sizes[5] = sizes[5] > 0, abs(sizes[5])
        order, offset = _ORIGINAL, 4 * len(sizes)
    settings = dict(zip(_KEYS, sizes), rms_norm_eps=1e-5, rope_theta=theta or 10000)
    try:
        spec = read_spec(LLAMA, Fields(path, settings))
    except StagelineError:
        raise _refusal(path, f"its header gives the impossible sizes {sizes}") from None
    if version == 2 and (group_size < 1 or spec.hidden_size % group_size):
        raise _refusal(path, f"its group size of {group_size} does not divide {spec.hidden_size}")

    # Q8_0 has the same values with a float16 scale. Sizes that do not fit it become float32.
    fits_q8_0 = math.gcd(group_size, spec.mlps[0].size) % Q8_0.block_size == 0
    found = []
    for tensor_name, shape in _walk(spec, order, is_tied):
        tensor = Tensor(str(path), offset, shape, F32)
        if version == 2 and len(shape) == 2:
            held_as = Q8_0 if fits_q8_0 else F32
            tensor = Int8Tensor(str(path), offset, shape, held_as, group_size=group_size)
        if tensor_name.endswith((".q", ".k")):
            tensor = replace(tensor, paired_head_size=head_size_of(spec))
        offset += tensor.stored_bytes
        if tensor_name != "rope":
            found.append((tensor_name, tensor_name, tensor))
    if offset != (size := path.stat().st_size):
        raise _refusal(path, f"its header implies {offset:,} bytes, and it has {size:,}")
    return ModelSource(assemble(path, spec, found, is_tied), files, frozenset({_BOS, _EOS}))


def _walk(spec: ModelSpec, order: str, is_tied: bool) -> Iterator[tuple[str, tuple[int, ...]]]:
    shapes = dict(spec.shapes(), rope=(spec.context * head_size_of(spec),))
    for name in order.split()[: -1 if is_tied else None]:
        for layer in range(spec.num_layers) if name.startswith(".") else [""]:
            yield f"{layer}{name}", shapes[f"{layer}{name}"]


def _refusal(path: Path, reason: str) -> StagelineError:
    return StagelineError(
        f"{path} is not a GGUF file, nor a whole llama2.c checkpoint: {reason}. "
        "Download it again, or give the model's folder."
    )
