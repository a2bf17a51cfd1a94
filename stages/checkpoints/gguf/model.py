"""Opens a model that is in GGUF files."""

import logging
import re
from dataclasses import replace

from stages.checkpoints.adapters import refuse_gguf_adapter
from stages.checkpoints.checkpoint import Checkpoint, assemble
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.config.generation import read_gguf_generation
from stages.checkpoints.config.mixers import head_size_of
from stages.checkpoints.config.spec import read_spec
from stages.checkpoints.gguf.config import translate_header
from stages.checkpoints.gguf.names import naming_of
from stages.checkpoints.gguf.parts import read_parts
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Files
from stages.errors import describe_bytes
from stages.tensors.views import LogOfNegated
from stages.tensors.weight_types import Q8_0, TYPE_NUMBERS

logger = logging.getLogger("stageline")


def open_gguf(files: Files, file: str) -> ModelSource:
    label, gguf = f"{files.label}/{file}", read_parts(files, file)
    refuse_gguf_adapter(label, gguf)
    family, config = translate_header(label, gguf)
    spec = read_spec(family, config)
    naming = naming_of(spec, gguf.tensors, config.count("num_blocks"))
    found = []
    for name, file_name, tensor in naming.translate(label, spec, gguf.tensors):
        if family.gguf_pairs_rope and re.fullmatch(r"\d+\.[qk](\.bias)?", name):
            tensor = replace(tensor, paired_head_size=head_size_of(spec))
        if name.endswith("log_rates"):
            tensor = LogOfNegated(**vars(tensor))
        if tensor.type not in TYPE_NUMBERS:
            tensor = replace(tensor, converted_type=Q8_0)
        found.append((name, file_name, tensor))
    checkpoint = assemble(label, spec, found, is_tied=True)
    _report_conversions(checkpoint)
    tokens = Fields(label, gguf.metadata, "tokenizer.ggml.")
    stop_ids = {i for end in ("eos", "eot", "eom") for i in tokens.token_ids(f"{end}_token_id")}
    generation = read_gguf_generation(Fields(label, gguf.metadata))
    return ModelSource(checkpoint, files, frozenset(stop_ids), gguf.metadata, generation)


def _report_conversions(checkpoint: Checkpoint) -> None:
    if converted := {tensor for tensor in checkpoint.tensors.values() if tensor.converted_type}:
        logger.warning(
            "%s weights have no kernels of their own, so they are converted to Q8_0 as they load. "
            "They take %s instead of %s, and load and decode more slowly.",
            " and ".join(sorted({tensor.stored_type.name for tensor in converted})),
            describe_bytes(sum(tensor.num_bytes for tensor in converted)),
            describe_bytes(sum(tensor.stored_bytes for tensor in converted)),
        )
