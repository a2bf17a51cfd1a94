"""Tells whether two models give the same KV.

A fingerprint is one or more words "WAY:HASH", one for each way in which the weights are known.
Saved prefixes store it, so a change to what goes into a hash needs a new name for its way.
"""

import dataclasses
import hashlib

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.model_files import ModelFiles

_BY_CONTENT = ("xxh3", "sha256")  # two commits may hold the same bytes


def fingerprint(files: ModelFiles, checkpoint: Checkpoint) -> str:
    """Of the arithmetic, each tensor's shape and type as loaded, and all of the files' bytes."""
    checkpoint = checkpoint.without_mtp()  # a model is the same with its head and without
    parts = [describe_arithmetic(checkpoint.spec)]
    for name, tensor in sorted(checkpoint.tensors.items()):
        parts.append(f"{name} {list(tensor.shape)} {tensor.type.name}{tensor.reading}")
    return " ".join(
        f"{way}:{hashlib.sha256(';'.join(parts + sorted(identities)).encode()).hexdigest()[:32]}"
        for way, identities in files.identities().items()
    )


def is_same_model(stored: str, ours: str) -> bool | None:
    """None if the two fingerprints have no way in common that can tell."""
    first, second = (dict(word.partition(":")[::2] for word in f.split()) for f in (stored, ours))
    for way in _BY_CONTENT:
        if way in first and way in second:
            return first[way] == second[way]
    return stored == ours or None


def describe_arithmetic(value: object) -> str:
    """Fields at their defaults are left out, so a field that is added later changes nothing.

    One that has been renamed gives its first name as "stored_name" in its metadata.
    """
    if dataclasses.is_dataclass(value):
        fields = [f for f in dataclasses.fields(value) if f.name not in ("family", "context")]
        named = ((f.metadata.get("stored_name", f.name), f) for f in fields)
        pairs = sorted((name, v) for name, f in named if (v := getattr(value, f.name)) != f.default)
        return f"({','.join(f'{name}={describe_arithmetic(v)}' for name, v in pairs)})"
    if isinstance(value, tuple | list):
        return f"[{','.join(map(describe_arithmetic, value))}]"
    # Few digits, so that a file is still this model's if a formula moves by a last bit.
    return f"{value:.4g}" if isinstance(value, float) else str(value)
