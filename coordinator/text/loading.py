"""Finds a tokenizer in whichever form it has."""

import os
from pathlib import Path

from coordinator.text.gguf_tokenizer import read_gguf_tokenizer
from coordinator.text.hf_tokenizer import read_hf_tokenizer
from coordinator.text.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer
from stages.checkpoints.fields import read_text
from stages.checkpoints.files import Files, locate
from stages.checkpoints.formats import choose_file, is_gguf
from stages.checkpoints.gguf_file import read_gguf
from stages.checkpoints.source import ModelSource
from stages.errors import StagelineError


def load_tokenizer(path: str | os.PathLike[str], revision: str | None = None) -> Tokenizer:
    """The tokenizer of a Hub id, a folder, a GGUF file or a tokenizer's own file."""
    files, name = locate(os.fspath(path), revision)
    if name is None and not any(n.lower().endswith(".gguf") for n in files.names):
        tokenizer = _from_folder(files)
    elif name is None:
        tokenizer = _from_folder(files) or _from_file(files, choose_file(files))
    else:
        tokenizer = _from_file(files, name)
    if tokenizer is None:
        raise StagelineError(
            f"{os.fspath(path)} has no tokenizer. Give a folder with tokenizer.json, a GGUF file "
            "or a Hub id."
        )
    return tokenizer


def tokenizer_for(source: ModelSource, other: str | None, template: str | None) -> Tokenizer | None:
    """The model's own tokenizer unless another is named, or None if it has none."""
    tokenizer: Tokenizer | None
    if other is not None:
        tokenizer = load_tokenizer(other)
    elif source.gguf_metadata is not None:
        tokenizer = read_gguf_tokenizer(
            source.checkpoint.tensors["embedding"].path, source.gguf_metadata
        )
    else:
        tokenizer = _from_folder(source.files)
    if tokenizer is not None and template is not None:
        is_source = "{{" in template or "{%" in template
        tokenizer.template = ChatTemplate(
            template if is_source else read_text(Path(template).expanduser())
        )
    return tokenizer


def _from_folder(files: Files) -> Tokenizer | None:
    return read_hf_tokenizer(files) if "tokenizer.json" in files.names else None


def _from_file(files: Files, name: str) -> Tokenizer | None:
    if is_gguf(files, name):
        path = files.fetch(name)
        return read_gguf_tokenizer(str(path), read_gguf(path).metadata)
    if name.endswith(".json") and not name.endswith(("config.json", ".index.json")):
        return read_hf_tokenizer(files, name)
    return _from_folder(files)
