"""What makes two runs the same job, so that one may continue the other's output."""

import hashlib
import os
from pathlib import Path
from typing import Any

from coordinator.settings import Settings
from stageline.batch.input_file import InputFile
from stageline.batch.rows import Defaults
from stages.checkpoints.tensor import unreadable

# The other settings say where and how fast the model runs, and may differ between runs.
_MODEL_SETTINGS = {"dtype", "quantize", "random_weights", "revision", "rope_theta"}
_MODEL_FILES = ("*.safetensors", "*.gguf", "*.bin", "*.jinja", "*config.json", "tokenizer.*")
_NUM_SAMPLES, _SAMPLE_BYTES = 16, 1 << 16


def describe_job(
    source: InputFile, model: str, settings: Settings, defaults: Defaults
) -> dict[str, Any]:
    """Defaults are left out, so that an option added later does not make an old job another."""
    job = {
        "input": f"sha256:{source.digest()}",
        "format": source.format,
        "encoding": source.encoding,
        "model": _identify(model),
        "tokenizer": settings.tokenizer and _identify(settings.tokenizer),
        "chat_template": settings.chat_template and _identify(settings.chat_template),
        "chat": defaults.chat or None,
        "system": defaults.system,
        **settings.model_dump(mode="json", include=_MODEL_SETTINGS, exclude_defaults=True),
        **defaults.sampling.model_dump(mode="json", exclude_defaults=True),
    }
    return {name: value for name, value in job.items() if value is not None}


def _identify(name: str) -> str:
    """A Hub id is its name. Local files are known by samples of their bytes, so they may move."""
    path = Path(os.path.expanduser(name))
    digest = hashlib.sha256()
    try:
        if not path.exists():
            return name
        if path.name == "config.json":
            path = path.parent
        files = {f for kind in _MODEL_FILES for f in path.glob(kind)} if path.is_dir() else {path}
        for file in sorted(filter(Path.is_file, files)):
            size = file.stat().st_size
            digest.update(f"{size}:".encode())
            with file.open("rb") as opened:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _NUM_SAMPLES)):
                    opened.seek(start)
                    digest.update(opened.read(_SAMPLE_BYTES))
    except OSError as error:
        raise unreadable(path, error) from None
    return f"sampled:{digest.hexdigest()[:32]}"
