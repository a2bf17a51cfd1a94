"""Random weights from a spec alone, so that a model of any size can be timed with no download."""

import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stages.checkpoints.checkpoint import CHOOSERS, Checkpoint
from stages.checkpoints.config.mtp import is_mtp_named, read_mtp
from stages.checkpoints.config.spec import find_family, read_spec
from stages.checkpoints.hf.quantised.config import read_quantisation
from stages.checkpoints.hf.quantised.modules import expected_types
from stages.checkpoints.mtp import Mtp
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Files, read_fields
from stages.errors import StagelineError
from stages.model.spec import MTP, ModelSpec
from stages.tensors.codec import encode
from stages.tensors.random_blocks import random_blocks
from stages.tensors.tensor import MadeTensor, Tensor
from stages.tensors.views import split_columns
from stages.tensors.weight_types import BF16, BY_SETTING, F16, F32, WeightType

_POOL_WEIGHTS = 1 << 20


@dataclass(frozen=True)
class RandomTensor(MadeTensor):
    """`path` is only its name. Each row is a run out of one pool, so reading costs one copy."""

    slab_weights = 1 << 21  # with fewer, Python takes longer than the copy

    def read_floats(self) -> np.ndarray:
        return np.full(self.shape, not self.path.endswith(".bias"), np.float32)

    def make_rows(self, rows: np.ndarray) -> np.ndarray:
        width = self._strides[0]  # of the matrix that this is a part of
        first, skipped = divmod(self.offset, self.stored_type.row_bytes(width))
        own = slice(skipped, skipped + self.stored_type.row_bytes(self.shape[1]))
        runs = _runs(self.stored_type, width)[:, own]
        rows = (first + rows).astype(np.uint64) + zlib.crc32(self.path.encode())
        return runs[(rows * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)) % len(runs)]


@dataclass(frozen=True, kw_only=True)
class _RandomExperts(Tensor):
    """A table that sends each token id to a few of so many experts."""

    count: int

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        width = self.shape[1]
        experts = np.arange(start * width, (start + count) * width) % self.count
        return experts.astype(np.float32).reshape(count, width).view(np.uint8)


@functools.lru_cache(maxsize=8)
def _runs(weight_type: WeightType, width: int) -> np.ndarray:
    """Every row-long run of a pool whose spread keeps a product's output near its input."""
    rng, spread = np.random.default_rng(width), 1 / math.sqrt(width)
    num_blocks = (_POOL_WEIGHTS + width) // weight_type.block_size
    if weight_type.is_float:
        even = rng.random((1, num_blocks), np.float32) - 0.5  # normal ones would come from libm
        pool = encode(even * (math.sqrt(12) * spread), weight_type)
    else:
        pool = random_blocks(weight_type, num_blocks, rng, spread)
    runs = np.lib.stride_tricks.sliding_window_view(pool.ravel(), weight_type.row_bytes(width))
    return runs[:: weight_type.block_bytes]


def random_checkpoint(
    spec: ModelSpec, weight_type: WeightType, is_tied: bool, expert_type: WeightType | None = None
) -> Checkpoint:
    """A matrix whose rows are not whole blocks of its type is float16."""
    types = {}
    for name, shape in spec.shapes():
        own = expert_type if expert_type and ".experts." in name else weight_type
        own = F16 if shape[-1] % own.block_size else own
        types[name] = F32 if len(shape) == 1 or name.endswith(CHOOSERS) else own
    return of_types(spec, types, is_tied)


def of_types(spec: ModelSpec, types: Mapping[str, WeightType], is_tied: bool) -> Checkpoint:
    tensors: dict[str, Tensor] = {
        name: RandomTensor(name, 0, shape, types[name]) for name, shape in spec.shapes()
    }
    if spec.layer_input_size:  # as in a file, the layers share one table
        shape = (spec.vocab_size, spec.num_layers * spec.layer_input_size)
        parts = split_columns(replace(tensors["0.input_table"], shape=shape), spec.num_layers)
        tensors |= {f"{layer}.input_table": part for layer, part in enumerate(parts)}
    for layer, mlp in enumerate(spec.mlps):
        if mlp.experts and (table := tensors.get(name := f"{layer}.expert_ids")):
            tensors[name] = _RandomExperts(name, 0, table.shape, F32, count=mlp.experts.count)
    if is_tied:
        tensors["head"] = tensors["embedding"]
    return Checkpoint(spec, tensors)


def open_random(files: Files, config_name: str | None, type_name: str) -> ModelSource:
    """`type_name` is a weight type's name, or "auto" for the one that the config gives."""
    config_name = config_name if config_name and config_name.endswith(".json") else "config.json"
    if config_name not in files.names:
        raise StagelineError(f"{files.label} has no config.json, which random weights need.")
    whole = read_fields(files, config_name)
    family, config = find_family(whole)
    if type_name != "auto" and type_name not in BY_SETTING:
        raise StagelineError(
            f"random_weights={type_name!r} is no weight type; use auto, {', '.join(BY_SETTING)}."
        )
    spec, is_tied = read_spec(family, config), bool(config.get("tie_word_embeddings"))
    head = read_mtp(family, config, spec) if is_mtp_named(config) else None
    if type_name != "auto":
        return _source(random_checkpoint(spec, BY_SETTING[type_name], is_tied), head, files)
    stated = (str(own.get(key)) for own in (whole, config) for key in ("dtype", "torch_dtype"))
    dtype = next((BY_SETTING[name] for name in stated if name in BY_SETTING), BF16)
    types = expected_types(read_quantisation(files, whole), family, spec, dtype)
    is_tied &= types["head"] in (types["embedding"], dtype)  # a quantised head is stored apart
    return _source(of_types(spec, types, is_tied), head, files)


def _source(model: Checkpoint, head: ModelSpec | None, files: Files) -> ModelSource:
    """The head's tensors have the types of the last layer that has the like."""
    if head is None:
        return ModelSource(model, files)
    by_name = {name.partition(".")[2]: tensor.type for name, tensor in model.tensors.items()}
    tensors = {name: model.tensors[name] for name in ("embedding", "head")}
    for name, shape in head.shapes():
        usual = F32 if len(shape) == 1 else tensors["embedding"].type
        own = by_name.get(name[2:], usual)
        own = F16 if shape[-1] % own.block_size else own
        tensors.setdefault(name, RandomTensor(MTP + name, 0, shape, own))
    return ModelSource(model, files, mtp=Mtp(model.with_mtp(Checkpoint(head, tensors)), ""))
