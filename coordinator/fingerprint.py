"""Tells whether two models give the same KV, without reading them whole.

Saved prefixes store the result, so whatever goes into it must never change.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.shared_file import share_files
from stages.checkpoints.source import ModelSource
from stages.model.spec import Attention

_SAMPLE_BYTES = 128
_MOST_SAMPLES = 1024
_CONNECTIONS = 8  # on a cluster, the weights may be only on the Hub


def fingerprint(source: ModelSource, checkpoint: Checkpoint) -> str:
    """Of each tensor's shape, type as loaded and some bytes, and each layer's RoPE and window."""
    spec, files = checkpoint.spec, {file.path: file for file in share_files(source)}
    names = sorted(checkpoint.tensors)

    def sample(name: str) -> bytes:
        tensor = source.checkpoint.tensors[name]
        start = tensor.offset + tensor.stored_bytes // 2
        stop = min(start + _SAMPLE_BYTES, tensor.offset + tensor.stored_bytes)
        return files[tensor.path].read((start, stop)) if tensor.path in files else b""

    digest = hashlib.sha256(np.float32(spec.norm_eps).tobytes())
    for name in names:
        tensor = checkpoint.tensors[name]
        digest.update(f"{name} {list(tensor.shape)} {tensor.type.name};".encode())
    for attention in (a for a in spec.attention if isinstance(a, Attention)):
        numbers = [attention.window or 0, attention.rope.scale, *np.ravel(attention.rope.variants)]
        # Logarithms in half precision, because machines differ in the last bit of a power.
        digest.update(np.log(np.add(numbers, 1e-30)).astype("<f2").tobytes())
    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        for data in pool.map(sample, names[:: len(names) // _MOST_SAMPLES + 1]):
            digest.update(data)
    return digest.hexdigest()[:32]
