"""Where one tensor is, and how to read it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stages.checkpoints.weight_types import WeightType, decode, encode
from stages.errors import StagelineError

SLAB_ROW_MULTIPLE = 16  # kernels repack rows in groups of this many
_SLAB_WEIGHTS = 1 << 17  # small enough that a conversion stays in the CPU's cache

Ensure = Callable[[int, int], None]  # makes a file's bytes from start to stop readable


def already_there(start: int, stop: int) -> None:
    """The Ensure of a whole file."""


@dataclass(frozen=True)
class Tensor:
    """Reads go through a small buffer. Mapping the file would count it against our memory."""

    path: str
    offset: int
    shape: tuple[int, ...]
    stored_type: WeightType
    converted_type: WeightType | None = None
    paired_head_size: int | None = None  # the file has a head's rows i and i + half at 2i, 2i + 1
    shift: float = 0.0  # `read_floats` adds this

    @property
    def type(self) -> WeightType:
        """The type that reads return."""
        return self.converted_type or self.stored_type

    @property
    def num_bytes(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))

    @property
    def stored_bytes(self) -> int:
        return self.stored_type.row_bytes(math.prod(self.shape))

    def rows(self, start: int, stop: int) -> "Tensor":
        """A run along the first axis."""
        skipped = self.stored_type.row_bytes(start * math.prod(self.shape[1:]))
        return replace(self, offset=self.offset + skipped, shape=(stop - start, *self.shape[1:]))

    def item(self, index: int) -> "Tensor":
        """One tensor out of a stack."""
        return replace(self.rows(index, index + 1), shape=self.shape[1:])

    def read_floats(self) -> np.ndarray:
        """The whole tensor as float32. For small ones."""
        values = decode(self._read(self.offset, self.stored_bytes)[None], self.stored_type)
        return self._unpair(values.reshape(self.shape)) + np.float32(self.shift)

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a matrix in pieces: the first row's number, and uint8 [rows, row bytes]."""
        num_rows, width = self.shape
        multiple = math.lcm(SLAB_ROW_MULTIPLE, self.paired_head_size or 1)
        slab_rows = max(1, _SLAB_WEIGHTS // width // multiple) * multiple
        for start in range(0, num_rows, slab_rows):
            slab = self._unpair(self._read_rows(start, min(slab_rows, num_rows - start)))
            if self.type != self.stored_type:
                slab = encode(decode(slab, self.stored_type), self.type)
            yield start, np.ascontiguousarray(slab)

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        row_bytes = self.stored_type.row_bytes(self.shape[1])
        return self._read(self.offset + start * row_bytes, count * row_bytes).reshape(count, -1)

    def _unpair(self, rows: np.ndarray) -> np.ndarray:
        if self.paired_head_size is None:
            return rows
        pairs = rows.reshape(-1, self.paired_head_size // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _read(self, offset: int, count: int) -> np.ndarray:
        data = np.empty(count, np.uint8)
        try:
            with open(self.path, "rb") as file:
                file.seek(offset)
                if file.readinto(data.data) != count:
                    raise truncated(self.path, offset + count)
        except OSError as error:
            raise unreadable(self.path, error) from None
        return data


def truncated(path: object, needed: int) -> StagelineError:
    return StagelineError(
        f"{path} is truncated or damaged: it should hold at least {needed:,} bytes. "
        "Download or copy it again."
    )


def damaged(path: object, reason: str) -> StagelineError:
    return StagelineError(f"{path} is damaged: {reason}. Download or copy it again.")


def unreadable(path: object, error: OSError) -> StagelineError:
    return StagelineError(f"Cannot read {path}: {error.strerror}. Check the path and permissions.")
