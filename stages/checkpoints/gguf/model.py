"""Opens a model that is in GGUF files."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from stages.checkpoints.adapters import refuse_gguf_adapter
from stages.checkpoints.checkpoint import assemble
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.config.generation import read_gguf_generation
from stages.checkpoints.config.mixers import head_size_of
from stages.checkpoints.config.mtp import read_mtp
from stages.checkpoints.config.spec import read_spec
from stages.checkpoints.gguf.config import translate_header
from stages.checkpoints.gguf.factors import join_factors
from stages.checkpoints.gguf.merged import unmerged
from stages.checkpoints.gguf.names import expert_scale_names, mtp_naming, mtp_tensors, naming_of
from stages.checkpoints.gguf.parts import read_parts
from stages.checkpoints.mtp import Found, find_mtp
from stages.checkpoints.names import Naming
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Files
from stages.model.families import Family
from stages.model.spec import ModelSpec
from stages.tensors.tensor import Tensor
from stages.tensors.views import LogOfNegated


def open_gguf(files: Files, file: str) -> ModelSource:
    label, gguf = f"{files.label}/{file}", read_parts(files, file)
    refuse_gguf_adapter(label, gguf)
    family, config = translate_header(label, gguf)
    spec = read_spec(family, config)
    naming = naming_of(spec, gguf.tensors, config.count("num_blocks"))
    checkpoint = assemble(label, spec, _read(label, family, naming, gguf.tensors, spec), True)
    tokens = Fields(label, gguf.metadata, "tokenizer.ggml.")
    stop_ids = {i for end in ("eos", "eot", "eom") for i in tokens.token_ids(f"{end}_token_id")}
    generation = read_gguf_generation(Fields(label, gguf.metadata))
    own = mtp_tensors(gguf.tensors, spec.num_layers)
    read = partial(_read, label, family, mtp_naming(naming, own), own)
    mtp = find_mtp(label, checkpoint, read_mtp(family, config, spec), read)
    return ModelSource(checkpoint, files, frozenset(stop_ids), gguf.metadata, generation, mtp)


def _read(
    label: str, family: Family, naming: Naming, stored: Mapping[str, Tensor], spec: ModelSpec
) -> Found:
    found, tensors = [], join_factors(stored, expert_scale_names(spec))
    for name, file_name, tensor in naming.translate(label, spec, tensors):
        if family.gguf_pairs_rope and re.fullmatch(r"\d+\.[qk](\.bias)?", name):
            tensor = replace(tensor, paired_head_size=head_size_of(spec))
        if name.endswith("log_rates"):
            tensor = LogOfNegated(**vars(tensor))
        if name.endswith("_places") and not tensor.type.is_float:  # quantised as if a matrix
            tensor = replace(tensor, shape=(math.prod(tensor.shape),))
        found += [(part, file_name, piece) for part, piece in unmerged(spec, name, tensor)]
    return found
