"""The header of a GGUF file.

`gguf.GGUFReader` takes seconds on a real vocabulary and trusts the sizes that it reads.
"""

import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stages.checkpoints.config.fields import Fields
from stages.checkpoints.storage.files import Ensure
from stages.checkpoints.storage.small_files import refuse_lfs_pointer
from stages.errors import StagelineError, damaged, truncated, unreadable
from stages.tensors.scaled import E4M3, I32
from stages.tensors.tensor import Tensor
from stages.tensors.weight_types import GGUF_TYPES, Q1_0, Q2_0, WeightType

MAGIC = b"GGUF"
_TYPES = GGUF_TYPES | {26: I32, 43: E4M3}  # factors.py gives the last one blocks
_CONTESTED = (Q1_0, Q2_0, E4M3)  # forks had given their numbers to other types
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd"))
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 1 << 16
_MAX_ENTRIES = 1 << 17
_MAX_ITEMS = 1 << 22
_MAX_STRING_BYTES = 1 << 26


@dataclass(frozen=True)
class GgufFile:
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


def read_gguf(path: Path, ensure: Ensure) -> GgufFile:
    try:
        with path.open("rb") as file:
            start = file.read(64)
            refuse_lfs_pointer(path, start)
            if not start.startswith(MAGIC):
                raise damaged(path, "it does not begin as a GGUF file does")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                gguf = _Parser(path, data, ensure).parse()
    except OSError as error:
        raise unreadable(path, error) from None
    for name, tensor in gguf.tensors.items():
        if name.startswith("rope_") and len(tensor.shape) == 1:  # settings, though kept as tensors
            ensure(tensor.offset, tensor.offset + tensor.stored_bytes)
    return gguf


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap, ensure: Ensure) -> None:
        self._ensure, self._ensured = ensure, 0
        self._path, self._data, self._at = path, data, len(MAGIC)

    def parse(self) -> GgufFile:
        (version,) = self._unpack("I")
        if version not in (2, 3):
            raise StagelineError(
                f"{self._path} has GGUF version {version}, and only little-endian versions 2 "
                "and 3 are read. Convert the model again with a current llama.cpp."
            )
        num_tensors, num_keys = self._count(_MAX_ENTRIES), self._count(_MAX_ENTRIES)
        metadata = {self._string(): self._value(*self._unpack("I")) for _ in range(num_keys)}
        entries = [self._tensor_entry() for _ in range(num_tensors)]
        alignment = Fields(self._path, metadata).count("general.alignment", 32)
        data_start = -(-self._at // alignment) * alignment
        tensors = {
            name: Tensor(str(self._path), data_start + offset, shape, weight_type)
            for name, shape, weight_type, offset in entries
        }
        self._check_contested(tensors, alignment)
        end = max((t.offset + t.stored_bytes for t in tensors.values()), default=0)
        if end > len(self._data):
            raise truncated(self._path, end)
        return GgufFile(metadata, tensors)

    def _check_contested(self, tensors: dict[str, Tensor], alignment: int) -> None:
        """llama.cpp leaves no gaps, so another type shows in the room that a tensor takes."""
        starts = {tensor.offset for tensor in tensors.values()}
        last = max(starts, default=0)
        for name, tensor in tensors.items():
            stop = tensor.offset + tensor.stored_bytes
            is_tight = stop + -stop % alignment in starts or tensor.offset == last
            if tensor.type in _CONTESTED and not is_tight:
                raise self._unsupported(name, f"{tensor.type.name} with the blocks of a fork")

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], WeightType, int]:
        name, (rank,) = self._string(), self._unpack("I")
        if not 1 <= rank <= 4:
            raise damaged(self._path, f"the tensor {name[:80]!r} claims {rank} dimensions")
        *sizes, number, offset = self._unpack(f"{rank}QIQ")
        if number not in _TYPES:
            raise self._unknown_type(name, number)
        weight_type = _TYPES[number]
        if weight_type == I32 and "tid2eid" not in name:  # the experts of each token id
            raise self._unsupported(name, I32.name)
        if sizes[0] % weight_type.block_size:
            raise damaged(self._path, f"the rows of {name[:80]!r} are not whole blocks")
        return name, tuple(reversed(sizes)), weight_type, offset

    def _unknown_type(self, tensor: str, number: int) -> StagelineError:
        import gguf

        names = {member.value: member.name for member in gguf.GGMLQuantizationType}
        unknown = f"number {number} (of a fork such as ik_llama.cpp, or of another llama.cpp)"
        return self._unsupported(tensor, names.get(number, unknown))

    def _unsupported(self, tensor: str, type_name: str) -> StagelineError:
        return StagelineError(
            f"In {self._path}, {tensor[:80]!r} has the weight type {type_name}, which is not "
            "supported. Get a GGUF file in another quantisation, such as Q4_K_M or Q8_0."
        )

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind in _SCALARS:
            return self._unpack(_SCALARS[kind])[0]
        if kind == _ARRAY:
            (kind,), count = self._unpack("I"), self._count(_MAX_ITEMS)
            if kind == _STRING:
                return [self._string() for _ in range(count)]
            if kind in _SCALARS:
                return list(self._unpack(f"{count}{_SCALARS[kind]}"))
        raise damaged(self._path, f"its header has a value of unknown type {kind}")

    def _string(self) -> str:
        return self._take(self._count(_MAX_STRING_BYTES)).decode(errors="replace")

    def _count(self, most: int) -> int:
        (count,) = _LENGTH.unpack(self._take(_LENGTH.size))
        if count > most:
            raise damaged(self._path, f"its header claims a size of {count:,}")
        return count

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        if self._at > len(self._data):
            raise truncated(self._path, self._at)
        if self._at > self._ensured:
            self._ensured = self._at + max(_READ_AHEAD, self._at // 4)
            self._ensure(start, self._ensured)
        return self._data[start : self._at]
