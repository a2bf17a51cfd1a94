"""Opens a model that is a config.json and safetensors files."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from stages.checkpoints.adapters import refuse_adapter_tensors
from stages.checkpoints.checkpoint import assemble
from stages.checkpoints.config.generation import read_hf_generation
from stages.checkpoints.config.mtp import read_mtp
from stages.checkpoints.config.spec import find_family, read_spec
from stages.checkpoints.hf.mtp_names import mtp_name, mtp_naming
from stages.checkpoints.hf.names import naming_of
from stages.checkpoints.hf.ngram_tables import join_shards, share_out_scales, take_hashing
from stages.checkpoints.hf.quantised.config import read_quantisation
from stages.checkpoints.hf.quantised.joined_heads import join_heads
from stages.checkpoints.hf.quantised.joining import join_parts
from stages.checkpoints.hf.quantised.schemes import REMEDY, Quantisation
from stages.checkpoints.hf.safetensors_file import read_header
from stages.checkpoints.mtp import Found, find_mtp
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Ensure, Files, read_fields
from stages.errors import StagelineError
from stages.model.families import Family
from stages.model.spec import ModelSpec
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import NATIVE_TYPES

_INDEX = "model.safetensors.index.json"


def open_safetensors(files: Files, named: str) -> ModelSource:
    if "config.json" not in files.names:
        if named.endswith(".safetensors"):
            refuse_adapter_tensors(files, read_header(*files.peek(named)))
        raise StagelineError(
            f"{files.label} has no config.json beside {named}. Download the whole model."
        )
    # The config is judged before any download, so that an unknown model costs nothing.
    whole = read_fields(files, "config.json")
    family, config = find_family(whole)
    quantisation = read_quantisation(files, whole)
    spec = read_spec(family, config)
    stored, ensures = _read_headers(files, named)
    refuse_adapter_tensors(files, stored)
    num_mtp = config.count("num_nextn_predict_layers", config.get("num_mtp_layers", 0), 16, least=0)
    naming = naming_of(family, range(spec.num_layers, spec.num_layers + num_mtp))
    skipped = {name: tensor for name, tensor in stored.items() if naming.skips(name)}
    # A tower may be quantised in a way that cannot be held.
    stored = {name: tensor for name, tensor in stored.items() if name not in skipped}
    spec, stored = take_hashing(spec, stored, ensures)
    tensors = join_shards(join_parts(quantisation, share_out_scales(join_heads(spec, stored))))
    found = _as_loaded(family, naming.translate(files.label, spec, tensors))
    checkpoint = assemble(files.label, spec, found, bool(config.get("tie_word_embeddings")))
    if checkpoint.tensors["embedding"].is_reordered:
        raise StagelineError(
            f"The embedding of {files.label} is quantised in the order of its activations, which "
            "is not supported. Use a model whose embedding is left out of that."
        )
    generation = read_fields(files, "generation_config.json")
    settings = (whole, config, generation)
    stop_ids = frozenset(i for fields in settings for i in fields.token_ids("eos_token_id"))
    read = partial(_read_mtp, files.label, family, quantisation, spec.num_layers, skipped)
    mtp = find_mtp(files.label, checkpoint, read_mtp(family, config, spec), read)
    return ModelSource(checkpoint, files, stop_ids, None, read_hf_generation(generation), mtp)


def _as_loaded(family: Family, translated: Iterable[tuple[str, str, Tensor]]) -> Found:
    found = []
    for name, file_name, tensor in translated:
        if tensor.type not in NATIVE_TYPES.values():
            raise StagelineError(
                f"In {tensor.path}, {file_name} has the type {tensor.type.name:.40}, which is not "
                f"supported. {REMEDY}"
            )
        if family.shifts_norms and name.endswith("norm") and not name.endswith("output_norm"):
            tensor = replace(tensor, shift=1.0)
        found.append((name, file_name, tensor))
    return found


def _read_mtp(
    source: object,
    family: Family,
    quantisation: Quantisation,
    num_layers: int,
    stored: Mapping[str, Tensor],
    head: ModelSpec,
) -> Found:
    """Parts are joined under the file's names, which the config's rules go by."""
    rename = partial(mtp_name, family, num_layers)
    own = {name: tensor for name, tensor in stored.items() if rename(name)}
    joined = join_parts(quantisation, join_heads(head, own, "model.mtp.layers"))
    file_names = {str(rename(name)): name for name in joined}
    tensors = {name: joined[file_name] for name, file_name in file_names.items()}
    translated = mtp_naming(family).translate(source, head, tensors)
    return _as_loaded(family, ((name, file_names[key], t) for name, key, t in translated))


def _read_headers(files: Files, named: str) -> tuple[dict[str, Tensor], dict[str, Ensure]]:
    """Of the files that make up the model, and no strays beside them. Each path has an Ensure."""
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
    tensors: dict[str, Tensor] = {}
    ensures = {}
    for path, ensure in map(files.peek, shards):
        tensors |= read_header(path, ensure)
        ensures[str(path)] = ensure
    return tensors, ensures
