"""The header of a safetensors file.

The safetensors library maps the file and cannot give an offset, so the header is read here.
"""

import json
import math
from pathlib import Path

from stages.checkpoints.storage.small_files import refuse_lfs_pointer
from stages.tensors.scaled import BYTES, EXPONENTS, FP8_TYPES
from stages.tensors.tensor import Ensure, Tensor, damaged, truncated, unreadable
from stages.tensors.weight_types import BF16, F16, F32, WeightType

_TYPES = {t.name: t for t in (F32, F16, BF16, BYTES, EXPONENTS, *FP8_TYPES)}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def read_header(path: Path, ensure: Ensure) -> dict[str, Tensor]:
    """A type that no kernel reads keeps its name, so that the caller can refuse or skip it."""
    try:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > _MAX_HEADER_BYTES:
                raise damaged(path, f"its header claims {length:,} bytes")
            if 8 + length > size:
                raise truncated(path, 8 + length)
            ensure(8, 8 + length)
            file.seek(8)
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        return {name: _locate(path, size, 8 + length, entry) for name, entry in header.items()}
    except OSError as error:
        raise unreadable(path, error) from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise damaged(path, "its header is not that of a safetensors file") from None


def _locate(path: Path, size: int, data_start: int, entry: dict) -> Tensor:
    (begin, end), shape, name = entry["data_offsets"], tuple(entry["shape"]), str(entry["dtype"])
    if not all(type(number) is int and number >= 0 for number in (begin, end, *shape)):
        raise ValueError
    if data_start + end > size:
        raise truncated(path, data_start + end)
    weight_type = _TYPES.get(name) or WeightType(name, 1, 0)
    if name in _TYPES and weight_type.row_bytes(math.prod(shape)) != end - begin:
        raise damaged(path, f"a tensor of shape {list(shape)} is given {end - begin:,} bytes")
    return Tensor(str(path), data_start + begin, shape, weight_type)
