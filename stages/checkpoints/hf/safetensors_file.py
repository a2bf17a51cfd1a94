"""Where each tensor of a safetensors file is."""

import math
from pathlib import Path

from stages.checkpoints.safetensors_header import (
    LENGTH_BYTES,
    MAX_HEADER_BYTES,
    StoredTensor,
    header_length,
    parse_header,
)
from stages.checkpoints.storage.files import Ensure
from stages.checkpoints.storage.small_files import refuse_lfs_pointer
from stages.errors import damaged, truncated, unreadable
from stages.tensors.scaled import E4M3, E5M2, E8M0, I8, I32, I64, U8
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import BF16, F16, F32, WeightType

_TYPES = {t.name: t for t in (F32, F16, BF16, E4M3, E5M2, E8M0, U8, I8, I32, I64)}


def read_header(path: Path, ensure: Ensure) -> dict[str, Tensor]:
    """A type that no kernel reads keeps its name, so that the caller can refuse or skip it."""
    try:
        size = path.stat().st_size
        with path.open("rb", buffering=0) as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            length = header_length(start)
            if length > MAX_HEADER_BYTES:
                raise damaged(path, f"its header claims {length:,} bytes")
            if (data_start := LENGTH_BYTES + length) > size:
                raise truncated(path, data_start)
            ensure(LENGTH_BYTES, data_start)
            file.seek(LENGTH_BYTES)
            _, tensors = parse_header(file.read(length))
    except OSError as error:
        raise unreadable(path, error) from None
    except ValueError:
        raise damaged(path, "its header is not that of a safetensors file") from None
    return {name: _locate(path, size, data_start, stored) for name, stored in tensors.items()}


def _locate(path: Path, size: int, data_start: int, stored: StoredTensor) -> Tensor:
    name, shape, start, stop = stored
    if data_start + stop > size:
        raise truncated(path, data_start + stop)
    weight_type = _TYPES.get(name) or WeightType(name, 1, 0)
    if name in _TYPES and weight_type.row_bytes(math.prod(shape)) != stop - start:
        raise damaged(path, f"a tensor of shape {list(shape)} is given {stop - start:,} bytes")
    return Tensor(str(path), data_start + start, shape, weight_type)
