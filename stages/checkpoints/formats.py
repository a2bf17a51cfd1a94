"""Opens a model in whichever format it has."""

import re

from stages.checkpoints.adapters import refuse_adapter_folder, refuse_gguf_adapter_beside
from stages.checkpoints.gguf.header import MAGIC
from stages.checkpoints.gguf.model import open_gguf
from stages.checkpoints.gguf.parts import choose_gguf
from stages.checkpoints.hf.model import open_safetensors
from stages.checkpoints.llama2c import open_llama2c
from stages.checkpoints.random_weights import open_random
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.files import Files, locate
from stages.checkpoints.storage.small_files import refuse_lfs_pointer
from stages.errors import StagelineError, unreadable

_START_BY_SUFFIX = {".gguf": MAGIC, ".safetensors": b"", ".json": b""}  # empty means safetensors
_PICKLE_NAME = re.compile(r".*\.(pt|pth|ckpt|pkl)|(.*/)?pytorch_model.*\.bin")
# A zip archive, or a bare pickle. A llama2.c width of 640 also begins 80 02, but then has zeros.
_PICKLE_START = re.compile(rb"PK\x03\x04|\x80[\x02-\x05][^\x00]")


def open_model(
    model: str,
    revision: str | None = None,
    rope_theta: float | None = None,
    random_weights: str | None = None,
) -> ModelSource:
    """Read the headers of a Hub id, a folder or a file. No weights are read or downloaded."""
    files, name, tag = locate(model, revision)
    if random_weights is not None:
        return open_random(files, name, random_weights)
    if tag is None:
        refuse_adapter_folder(files, name)
    if name is None and tag is None:
        refuse_gguf_adapter_beside(files)
    name = name or choose_file(files, tag)
    start = _start(files, name)
    if start and not start.startswith(MAGIC):
        return open_llama2c(files, name, start, rope_theta)
    if rope_theta is not None:
        raise StagelineError(
            f"rope_theta={rope_theta:g} is for llama2.c checkpoints, and {model} stores its own. "
            "Leave it out."
        )
    return open_gguf(files, name) if start else open_safetensors(files, name)


def choose_file(files: Files, tag: str | None) -> str:
    """The file that stands for the model in a folder."""
    has_safetensors = any(name.endswith(".safetensors") for name in files.names)
    if tag is None and has_safetensors and "config.json" in files.names:
        return "config.json"
    if gguf := choose_gguf(files, tag):
        return gguf
    pickles = [name for name in files.names if _PICKLE_NAME.fullmatch(name)]
    bins = [
        n for n in files.names if re.fullmatch(r"(?!tok|training).*\.bin", n) and n not in pickles
    ]
    if len(bins) == 1:
        return bins[0]
    if pickles and not bins:
        raise _pickle_refusal(files, pickles[0])
    if bins:
        raise StagelineError(
            f"{files.label} holds several checkpoints ({', '.join(bins[:8])}). Name one of them."
        )
    raise StagelineError(
        f"{files.label} holds no model. It needs config.json with safetensors files, a GGUF file "
        "or a llama2.c checkpoint."
    )


def is_gguf(files: Files, name: str) -> bool:
    """Some tools keep GGUF files under a bare hash, so the content decides as well."""
    return _start(files, name).startswith(MAGIC)


def _start(files: Files, name: str) -> bytes:
    """A file's first bytes. They are read only if its name does not tell its format."""
    for suffix, start in _START_BY_SUFFIX.items():
        if name.lower().endswith(suffix):
            return start
    if _PICKLE_NAME.fullmatch(name):
        raise _pickle_refusal(files, name)
    path = files.fetch(name)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, start)
    if _PICKLE_START.match(start):
        raise _pickle_refusal(files, name)
    if not start:
        raise StagelineError(f"{path} is empty. Download or copy it again.")
    return start


def _pickle_refusal(files: Files, name: str) -> StagelineError:
    return StagelineError(
        f"{files.label}/{name} is a PyTorch pickle, which can run code and is never loaded. "
        "Use the model's safetensors or GGUF files."
    )
