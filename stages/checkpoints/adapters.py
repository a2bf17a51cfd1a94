"""Refuses LoRA adapters. The base model beside one would answer as if it were the fine-tune."""

import contextlib
import re
from collections.abc import Iterable

from stages.checkpoints.gguf.header import GgufFile, read_gguf
from stages.checkpoints.storage.files import Files, read_fields
from stages.errors import StagelineError

_CONFIG = "adapter_config.json"
_WEIGHTS = re.compile(r"adapter(s|_model[^/]*)\.(safetensors|bin|npz)")  # of PEFT and MLX
_GGUF_NAME = re.compile(r".*(lora|adapter).*\.gguf", re.IGNORECASE)
_MODEL_SUFFIXES = (".safetensors", ".gguf", ".bin")
_TENSOR = re.compile(r"\.lora_(embedding_)?[AB]\b", re.IGNORECASE)
_MOST_SUSPECTS = 4
_ALONE = " To run the model beside it without the adapter, name that model's own weights file."


def refuse_adapter_folder(files: Files, named: str | None) -> None:
    """Naming a file of weights says which model is meant, so an adapter beside it may stay."""
    adapters = [name for name in files.names if _WEIGHTS.fullmatch(name)]
    if named and named not in adapters and not named.endswith(".json"):
        return
    has_model = any(
        name.endswith(_MODEL_SUFFIXES) and name not in (*adapters, "training_args.bin")
        for name in files.names
        if "/" not in name
    )
    if adapters or named == _CONFIG or (_CONFIG in files.names and not has_model):
        raise _peft_refusal(files, _ALONE * has_model)


def refuse_adapter_tensors(files: Files, names: Iterable[str]) -> None:
    """For one that has another file name, or was saved together with its base."""
    if any(map(_TENSOR.search, names)):
        raise _peft_refusal(files, "")


def refuse_gguf_adapter(label: str, gguf: GgufFile, more: str = "") -> None:
    if gguf.metadata.get("general.type") == "adapter" or "adapter.type" in gguf.metadata:
        bases = (gguf.metadata.get(f"general.base_model.0.{key}") for key in ("repo_url", "name"))
        raise StagelineError(
            f"{label} is a LoRA adapter for {_describe(bases)}, and adapters are not applied. "
            "Merge it with llama.cpp's `llama-export-lora -m BASE.gguf --lora ADAPTER.gguf -o "
            f"MERGED.gguf`, and give the merged file.{more}"
        )


def refuse_gguf_adapter_beside(files: Files) -> None:
    """Only a few that are named like one are read, since a repository may hold dozens of models."""
    models = [name for name in files.names if name.lower().endswith(_MODEL_SUFFIXES)]
    suspects = [name for name in models if _GGUF_NAME.fullmatch(name)]
    for name in [] if suspects == models else suspects[:_MOST_SUSPECTS]:
        try:
            gguf = read_gguf(*files.peek(name))
        except StagelineError:  # a stray that cannot be read does not stop the model
            continue
        refuse_gguf_adapter(f"{files.label}/{name}", gguf, _ALONE)


def _peft_refusal(files: Files, more: str) -> StagelineError:
    bases = []
    with contextlib.suppress(StagelineError):
        config = read_fields(files, _CONFIG)
        bases = [config.get("base_model_name_or_path"), config.get("model")]
    return StagelineError(
        f"{files.label} holds a LoRA adapter for {_describe(bases)}, and adapters are not applied. "
        "Merge it into the base with PEFT's `merge_and_unload()`, save that and the tokenizer to a "
        f"new folder, and give that folder.{more}"
    )


def _describe(bases: Iterable[object]) -> str:
    base = next(filter(None, bases), None)
    return f"the base model {base!r:.200}" if base else "a base model that it does not name"
