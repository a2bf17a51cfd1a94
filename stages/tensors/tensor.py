"""Where one tensor is, and how to read it."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import numpy as np

from stages.errors import StagelineError, truncated, unreadable
from stages.tensors.codec import decode, encode
from stages.tensors.weight_types import WeightType

SLAB_ROW_MULTIPLE = 16  # kernels repack rows in groups of this many


class Extent(NamedTuple):
    """Bytes of a file."""

    path: str
    start: int
    stop: int


@dataclass(frozen=True)
class Tensor:
    """Reads go through a small buffer. Mapping the file would count it against our memory."""

    slab_weights: ClassVar[int] = 1 << 17  # so few that a conversion stays in the CPU's cache

    path: str
    offset: int
    shape: tuple[int, ...]
    stored_type: WeightType
    converted_type: WeightType | None = None
    paired_head_size: int | None = None  # the file has a head's rows i and i + half at 2i, 2i + 1
    shift: float = 0.0  # `read_floats` adds this
    # Weights from one index to the next along each axis. None if they lie in order with no gaps.
    strides: tuple[int, ...] | None = field(default=None, repr=False)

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

    @property
    def is_reordered(self) -> bool:
        """Whether the slabs have their columns in another order than the inputs."""
        return False

    def read_order(self) -> np.ndarray:
        """int32 [width]: the input that each column of the slabs meets."""
        return np.arange(self.shape[-1], dtype=np.int32)

    @property
    def reading(self) -> str:
        """What a config says of its values, which its file's bytes and its type do not."""
        return ""

    @property
    def extents(self) -> list[Extent]:
        """All that reading it touches."""
        return [Extent(self.path, self.offset, self.offset + self._spanned_bytes)]

    def moved(self, paths: Mapping[str, str]) -> "Tensor":
        """The same tensor, where these files have other paths."""
        return replace(self, path=paths.get(self.path, self.path))

    def rows(self, start: int, stop: int) -> "Tensor":
        """A run along the first axis."""
        shape = (stop - start, *self.shape[1:])
        return self._view(start * self._strides[0], shape, self._strides)

    def item(self, index: int) -> "Tensor":
        """One tensor out of a stack."""
        return self._view(index * self._strides[0], self.shape[1:], self._strides[1:])

    def alternate(self, start: int) -> "Tensor":
        """Every second row from `start`, or every second value of a vector."""
        step, *rest = self._strides
        shape = (len(range(start, self.shape[0], 2)), *self.shape[1:])
        return self._view(start * step, shape, (2 * step, *rest))

    def transposed(self) -> "Tensor":
        """A matrix of floats that is stored as [inputs, outputs]."""
        if len(self.shape) != 2 or not self.stored_type.is_float:
            raise StagelineError(
                f"{self.path} has a {self.type.name} tensor of shape {list(self.shape)} where a "
                "matrix of floats belongs. Use the model's original safetensors or a GGUF file."
            )
        return self._view(0, self.shape[::-1], self._strides[::-1])

    def read_floats(self) -> np.ndarray:
        """The whole tensor as float32. For small ones."""
        values = decode(self._read_all()[None], self.stored_type)
        return self._unpair(values.reshape(self.shape)) + np.float32(self.shift)

    def read_slabs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield a matrix in pieces: the first row's number, and uint8 [rows, row bytes]."""
        num_rows, width = self.shape
        multiple = math.lcm(SLAB_ROW_MULTIPLE, self.paired_head_size or 1)
        slab_rows = max(1, self.slab_weights // width // multiple) * multiple
        # Each row of a transposed matrix spans all of its bytes, so those are read only once.
        whole = self._read_rows(0, num_rows) if self._strides[1] > 1 else None
        for start in range(0, num_rows, slab_rows):
            count = min(slab_rows, num_rows - start)
            slab = self._read_rows(start, count) if whole is None else whole[start : start + count]
            yield start, np.ascontiguousarray(self._unpair(self._convert(slab, start)))

    @property
    def _strides(self) -> tuple[int, ...]:
        return self.strides or _plain_strides(self.shape)

    @property
    def _spanned_bytes(self) -> int:
        if self.strides is None or 0 in self.shape:
            return self.stored_bytes
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        return self.stored_type.row_bytes(last + 1)

    def _view(self, skipped: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "Tensor":
        """`skipped` counts the weights before its first."""
        offset = self.offset + self.stored_type.row_bytes(skipped)
        own = None if strides == _plain_strides(shape) else strides
        return replace(self, offset=offset, shape=shape, strides=own)

    def _convert(self, rows: np.ndarray, start: int) -> np.ndarray:
        """From the stored type to `type`. `start` is the first row's number."""
        if self.type == self.stored_type:
            return rows
        return encode(decode(rows, self.stored_type), self.type)

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        return self.rows(start, start + count)._read_all().reshape(count, -1)

    def _read_all(self) -> np.ndarray:
        """The stored bytes, in the order of the shape."""
        data, kind = self._read(self.offset, self._spanned_bytes), self.stored_type
        if self.strides is None:
            return data
        shape = (*self.shape[:-1], self.shape[-1] // kind.block_size)
        strides = (*map(kind.row_bytes, self.strides[:-1]), self.strides[-1] * kind.block_bytes)
        blocks = np.ndarray(shape, f"V{kind.block_bytes}", data, strides=strides)
        return blocks.flatten().view(np.uint8)

    def _unpair(self, rows: np.ndarray) -> np.ndarray:
        if self.paired_head_size is None:
            return rows
        pairs = rows.reshape(-1, self.paired_head_size // 2, 2, *rows.shape[1:])
        return pairs.swapaxes(1, 2).reshape(rows.shape)

    def _read(self, offset: int, count: int) -> np.ndarray:
        return self._read_pieces([offset], count)[0]

    def _read_pieces(self, offsets: Sequence[int], count: int) -> np.ndarray:
        """uint8 [offsets, count]."""
        data = np.empty((len(offsets), count), np.uint8)
        try:
            with open(self.path, "rb") as file:
                for offset, piece in zip(offsets, data):
                    file.seek(offset)
                    if file.readinto(piece.data) != count:
                        raise truncated(self.path, offset + count)
        except OSError as error:
            raise unreadable(self.path, error) from None
        return data


@dataclass(frozen=True)
class MadeTensor(Tensor):
    """A matrix that no file holds."""

    def make_rows(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, stored row bytes]."""
        raise NotImplementedError

    def _read_rows(self, start: int, count: int) -> np.ndarray:
        return self.make_rows(np.arange(start, start + count))


def pieces_by_path(tensors: Iterable[Tensor]) -> dict[str, list[tuple[int, int]]]:
    """The start and stop of all that reading them touches."""
    pieces: dict[str, list[tuple[int, int]]] = {}
    for tensor in tensors:
        for path, start, stop in tensor.extents:
            pieces.setdefault(path, []).append((start, stop))
    return pieces


def _plain_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
