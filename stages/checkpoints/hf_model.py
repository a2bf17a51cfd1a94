"""Hugging Face checkpoints: config.json and safetensors files."""

import re

from stages.checkpoints.checkpoint import assemble, unread_tensor
from stages.checkpoints.files import Files, read_fields
from stages.checkpoints.hf_config import read_spec
from stages.checkpoints.safetensors_file import read_header
from stages.checkpoints.source import ModelSource
from stages.checkpoints.tensor import Tensor
from stages.checkpoints.weight_types import NATIVE_TYPES
from stages.errors import StagelineError

_INDEX = "model.safetensors.index.json"
_OUTER_NAMES = {"embed_tokens": "embedding", "norm": "final_norm", "lm_head": "head"}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "q",
    "self_attn.k_proj": "k",
    "self_attn.v_proj": "v",
    "self_attn.o_proj": "o",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "gate",
    "mlp.up_proj": "up",
    "mlp.down_proj": "down",
}
_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
_SKIPPED = re.compile(r".*\.rotary_emb\.inv_freq")


def open_safetensors(files: Files, named: str) -> ModelSource:
    if "config.json" not in files.names:
        raise StagelineError(
            f"{files.label} has no config.json beside {named}. Download the whole model."
        )
    config = read_fields(files, "config.json")
    spec = read_spec(config)  # before any download, so that an unknown model costs nothing
    found, file_names = {}, {}
    for file_name, tensor in _read_headers(files, named).items():
        if _SKIPPED.fullmatch(file_name):
            continue
        name = _canonical_name(file_name)
        if name is None:
            raise unread_tensor(files.label, file_name)
        if tensor.type not in NATIVE_TYPES.values():
            raise StagelineError(
                f"In {tensor.path}, {file_name} has the type {tensor.type.name}, which is not "
                "supported. Use float32, float16 or bfloat16 weights, or a GGUF file."
            )
        found[name], file_names[name] = tensor, file_name
    if config.get("tie_word_embeddings", False):
        for name, twin in (("head", "embedding"), ("embedding", "head")):
            if twin in found:
                found.setdefault(name, found[twin])
    stop_ids = config.token_ids("eos_token_id")
    stop_ids |= read_fields(files, "generation_config.json").token_ids("eos_token_id")
    return ModelSource(assemble(files.label, spec, found, file_names), files, frozenset(stop_ids))


def _read_headers(files: Files, named: str) -> dict[str, Tensor]:
    """Read the files that make up the model, and no strays beside them."""
    present = [name for name in files.names if name.endswith(".safetensors") and "/" not in name]
    if named in present and "-of-" not in named:
        shards = [named]
    elif "model.safetensors" in present:
        shards = ["model.safetensors"]
    elif _INDEX in files.names:
        index = read_fields(files, _INDEX)
        weight_map = index.get("weight_map")
        if not isinstance(weight_map, dict):
            raise index.invalid("weight_map", "an object", weight_map)
        shards = sorted({str(name) for name in weight_map.values()})
    else:
        shards = [name for name in present if name.startswith("model")] or present
    for shard in shards:
        if shard not in files.names:
            raise StagelineError(
                f"{files.label} lacks {shard}, which {_INDEX} lists. Download that part."
            )
    return {name: t for shard in shards for name, t in read_header(files.fetch(shard)).items()}


def _canonical_name(file_name: str) -> str | None:
    match = _NAME.fullmatch(file_name)
    if match is None:
        return None
    layer, module, kind = match.groups()
    name = _OUTER_NAMES.get(module) if layer is None else _LAYER_NAMES.get(module)
    if name is None:
        return None
    return ("" if layer is None else f"{layer}.") + name + (".bias" if kind == "bias" else "")
