"""The n-gram tables of safetensors, which come in shards, and the numbers that hash into them."""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate

from stages.checkpoints.storage.files import Ensure
from stages.errors import StagelineError, damaged
from stages.model.ngrams.part import NgramInput
from stages.model.spec import ModelSpec
from stages.tensors.fp8 import FP8_TYPES, Fp8Tensor
from stages.tensors.scaled import I64, PackedTensor
from stages.tensors.shards import Shards
from stages.tensors.tensor import Tensor

_TABLE = re.compile(r"(.*\.ngram_embedding)(?:\.shard_(0|[1-9]\d{0,8}))?\.weight", re.ASCII)
_HASHING = re.compile(
    r".*layers\.(\d{1,9})\.ple\.ple_embedding\."
    r"(layer_multipliers|ngram_heads_vocab_sizes|ngram_heads_offsets)",
    re.ASCII,
)


def take_hashing(
    spec: ModelSpec, tensors: Mapping[str, Tensor], ensures: Mapping[str, Ensure]
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """The spec with the files' own numbers, which hold over a config's, and the other tensors."""
    by_layer, rest = {ngrams.layer: ngrams for ngrams in spec.ngrams}, dict(tensors)
    found = [match for name in tensors if (match := _HASHING.fullmatch(name))] if by_layer else []
    for match in sorted(found, key=lambda match: match[2].endswith("offsets")):
        if ngrams := by_layer.get(int(match[1])):
            tensor = rest.pop(match[0])
            by_layer[ngrams.layer] = _with_stored(ngrams, match[0], tensor, ensures[tensor.path])
    return replace(spec, ngrams=tuple(by_layer.values())), rest


def _with_stored(ngrams: NgramInput, name: str, tensor: Tensor, ensure: Ensure) -> NgramInput:
    is_multipliers = name.endswith("multipliers")
    count = len(ngrams.multipliers if is_multipliers else ngrams.head_rows)
    if (tensor.stored_type, tensor.shape) != (I64, (count,)):
        raise _misfit(tensor, name, _describe(tensor), f"I64 [{count}]")
    ensure(tensor.offset, tensor.offset + tensor.stored_bytes)
    values = tuple(tensor._read_all().view("<i8").tolist())
    if is_multipliers:
        return replace(ngrams, multipliers=values)
    if name.endswith("sizes"):
        if min(values) < 1 or sum(values) > ngrams.num_rows:
            raise _misfit(tensor, name, values, f"positive sizes within {ngrams.num_rows:,} rows")
        return replace(ngrams, head_rows=values)
    if values != (offsets := (0, *accumulate(ngrams.head_rows[:-1]))):
        raise _misfit(tensor, name, values, offsets)
    return ngrams


def _misfit(tensor: Tensor, name: str, found: object, expected: object) -> StagelineError:
    return StagelineError(
        f"In {tensor.path}, {name[:100]} is {found!s:.100}, but the model's settings imply "
        f"{expected!s:.100}. Use the config that belongs to it."
    )


def share_out_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An FP8 table has one `weight_scale` for all of its shards. Give each shard its own."""
    shared = dict(tensors)
    for module, shards in _find_shards(tensors).items():
        scale = tensors.get(f"{module}.weight_scale")
        own = {f"{name}_scale": tensors[name] for name in shards.values()}
        is_fp8 = all(shard.type in FP8_TYPES for shard in own.values())
        if scale and scale.shape in ((), (1,), (1, 1)) and is_fp8 and not own.keys() & tensors:
            del shared[f"{module}.weight_scale"]
            shared |= dict.fromkeys(own, scale)
    return shared


def join_shards(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """After their scales have been joined to them. A lost last one shows in the shape."""
    joined = dict(tensors)
    for name, tensor in tensors.items():
        if isinstance(tensor, PackedTensor) and _TABLE.fullmatch(name):
            raise StagelineError(
                f"In {tensor.path}, {name[:100]} is packed as {tensor.type.name}, which cannot be "
                "read by row. Use a model whose n-gram table is floats or FP8."
            )
    for module, names in _find_shards(tensors).items():
        first = tensors[names[min(names)]]
        if f"{module}.weight" in tensors:
            raise damaged(first.path, f"{module[:100]} is there both whole and in shards")
        if gaps := set(range(len(names))).difference(names):
            raise StagelineError(
                f"The model of {first.path} lacks {module[:100]}.shard_{min(gaps)}.weight, though "
                f"it has shard_{max(names)}. Download the whole model again."
            )
        parts = [joined.pop(names[index]) for index in range(len(names))]
        for index, part in enumerate(parts):
            if len(part.shape) != 2 or _form(part) != _form(first):
                raise StagelineError(
                    f"In {part.path}, {names[index][:100]} is {_describe(part)}, and shard_0 is "
                    f"{_describe(first)}. Shards must be matrices of one type and width. Download "
                    "the whole model again."
                )
        joined[f"{module}.weight"] = Shards.of(parts)
    return joined


def _find_shards(tensors: Mapping[str, Tensor]) -> dict[str, dict[int, str]]:
    """Their names, by their table's module and their number."""
    shards: dict[str, dict[int, str]] = {}
    for name in tensors:
        if ".shard_" in name and (match := _TABLE.fullmatch(name)) and match[2]:
            shards.setdefault(match[1], {})[int(match[2])] = name
    return shards


def _form(shard: Tensor) -> tuple[object, ...]:
    """What the shards of a table have in common."""
    scaling = (_form(shard.scales), shard.cell[1:]) if isinstance(shard, Fp8Tensor) else None
    return shard.stored_type, shard.shape[1:], scaling


def _describe(tensor: Tensor) -> str:
    scales = f" with scales of {_describe(tensor.scales)}" if isinstance(tensor, Fp8Tensor) else ""
    return f"{tensor.stored_type.name:.20} {list(tensor.shape[:8])}{scales}"
