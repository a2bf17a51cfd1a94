"""Opens a model in whichever format it has."""

from pathlib import Path

from stages.checkpoints.files import Files, locate
from stages.checkpoints.gguf_file import MAGIC
from stages.checkpoints.gguf_model import open_gguf
from stages.checkpoints.hf_model import open_safetensors
from stages.checkpoints.source import ModelSource
from stages.checkpoints.tensor import unreadable
from stages.errors import StagelineError


def open_model(model: str, revision: str | None = None) -> ModelSource:
    """Read the headers of a Hub id, a folder or a file. No weights are read."""
    files, name = locate(model, revision)
    name = name or choose_file(files)
    if is_gguf(files, name):
        return open_gguf(files, name)
    if name.endswith((".safetensors", ".json")):
        return open_safetensors(files, name)
    raise StagelineError(
        f"{files.label}/{name} is neither a safetensors nor a GGUF file. Give the model's folder, "
        "its GGUF file or its Hub id."
    )


def choose_file(files: Files) -> str:
    """The file that stands for the model in a folder."""
    if any(name.endswith(".safetensors") for name in files.names) and "config.json" in files.names:
        return "config.json"
    ggufs = [name for name in files.names if name.lower().endswith(".gguf")]
    if len(ggufs) > 1:
        raise StagelineError(
            f"{files.label} holds several GGUF files ({', '.join(ggufs[:8])}). Name one of them."
        )
    if not ggufs:
        raise StagelineError(
            f"{files.label} holds no model. It needs config.json with safetensors files, "
            "or a GGUF file."
        )
    return ggufs[0]


def is_gguf(files: Files, name: str) -> bool:
    """Some tools keep GGUF files under a bare hash, so the content decides as well."""
    if name.lower().endswith((".gguf", ".safetensors", ".json")):
        return name.lower().endswith(".gguf")
    return _first_bytes(files.fetch(name)).startswith(MAGIC)


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(64)
    except OSError as error:
        raise unreadable(path, error) from None
