"""Tells whether two models give the same KV, without reading them whole.

Saved prefixes store the result, so whatever goes into it must never change.
"""

import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.shared_file import share_files
from stages.checkpoints.source import ModelSource

_SAMPLE_BYTES = 128
_MOST_SAMPLES = 1024
_CONNECTIONS = 8  # on a cluster, the weights may be only on the Hub


def fingerprint(source: ModelSource, checkpoint: Checkpoint) -> str:
    """Of the arithmetic, and of each tensor's shape, type as loaded and some bytes."""
    files = {file.path: file for file in share_files(source)}
    names = sorted(checkpoint.tensors)

    def sample(name: str) -> bytes:
        tensor = source.checkpoint.tensors[name]
        start = tensor.offset + tensor.stored_bytes // 2
        stop = min(start + _SAMPLE_BYTES, tensor.offset + tensor.stored_bytes)
        return files[tensor.path].read((start, stop)) if tensor.path in files else b""

    digest = hashlib.sha256(describe_arithmetic(checkpoint.spec).encode())
    for name in names:
        tensor = checkpoint.tensors[name]
        digest.update(f"{name} {list(tensor.shape)} {tensor.type.name};".encode())
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for data in pool.map(sample, names[:: len(names) // _MOST_SAMPLES + 1]):
            digest.update(data)
    return digest.hexdigest()[:32]


def describe_arithmetic(value: object) -> str:
    """Fields at their defaults are left out, so a field that is added later changes nothing."""
    if dataclasses.is_dataclass(value):
        fields = [f for f in dataclasses.fields(value) if f.name not in ("family", "context")]
        pairs = sorted((f.name, v) for f in fields if (v := getattr(value, f.name)) != f.default)
        return f"({','.join(f'{name}={describe_arithmetic(v)}' for name, v in pairs)})"
    if isinstance(value, tuple | list):
        return f"[{','.join(map(describe_arithmetic, value))}]"
    # Few digits, because machines differ in the last bit of a power.
    return f"{value:.4g}" if isinstance(value, float) else str(value)
