"""Tables that are only looked up. They stay on disk, and are read by row."""

from collections.abc import Mapping, Sequence

import numpy as np

from stages.tensors.codec import decode
from stages.tensors.fp8 import Fp8Tensor
from stages.tensors.held_file import FileLostError, HeldFile, read_pieces
from stages.tensors.shards import Shards
from stages.tensors.tensor import MadeTensor, Tensor, pieces_by_path

_MOST_HELD_SCALE_ROWS = 4096


class Table:
    """Holds its files open until it is closed or dropped. One thread at a time may use it."""

    def __init__(self, tensor: Tensor) -> None:
        self._num_rows, self._width = tensor.shape
        self._files: dict[str, HeldFile] = {}
        self._loss: str | None = None
        parts = tensor.parts if isinstance(tensor, Shards) else (tensor,)
        self._first = first = parts[0]
        if isinstance(first, MadeTensor):
            self._read_stored = first.make_rows
        else:
            for path, pieces in pieces_by_path([tensor]).items():
                self._files[path] = HeldFile(path, max(stop for _, stop in pieces))
            self._read_stored = _StoredRows(parts, self._files).read
        scaled = [part for part in parts if isinstance(part, Fp8Tensor)]
        self._scales = _Scales(scaled, self._files) if scaled else None
        self.read(np.zeros(1, np.int64))  # so that no Step waits for an import

    def read(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, width]: the values that the tensor's `type` would hold."""
        if self._loss:  # though these rows may lie in other files
            raise FileLostError(self._loss)
        distinct, places = _distinct(rows)
        if distinct[0] < 0 or distinct[-1] >= self._num_rows:
            raise ValueError(f"rows {distinct[0]} to {distinct[-1]} are out of range")
        values = np.empty((len(distinct), self._width), np.float32)
        try:
            stored = self._read_stored(distinct)
            scales = self._scales.read(distinct) if self._scales else None
        except FileLostError as error:
            self._loss = str(error)
            raise
        step = max(1, Tensor.slab_weights // self._width)
        for start in range(0, len(distinct), step):
            slab = slice(start, start + step)
            values[slab] = self._decode(stored[slab], None if scales is None else scales[slab])
        return values[places]

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _decode(self, stored: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
        first = self._first
        if isinstance(first, Fp8Tensor):
            assert scales is not None
            return first.values_of(stored, scales)
        return decode(first._convert(stored, 0), first.type)


class _StoredRows:
    """Of matrices that are alike, and count as one above the other."""

    def __init__(self, parts: Sequence[Tensor], files: Mapping[str, HeldFile]) -> None:
        kind = parts[0].stored_type
        self._size = kind.row_bytes(parts[0].shape[1])
        self._files = [files[part.path] for part in parts]
        self.starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self._offsets = np.array([part.offset for part in parts])
        self._steps = np.array([kind.row_bytes(part._strides[0]) for part in parts])

    def read(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, row bytes]."""
        owners, own_rows = _locate(self.starts, rows)
        offsets = self._offsets[owners] + own_rows * self._steps[owners]
        files = [self._files[owner] for owner in owners.tolist()]
        return read_pieces(files, offsets.tolist(), self._size)


class _Scales:
    """Where there are many, such as one for every row, they stay on disk too."""

    def __init__(self, parts: Sequence[Fp8Tensor], files: Mapping[str, HeldFile]) -> None:
        self._starts = np.cumsum([0, *(part.shape[0] for part in parts)])
        self._cell_rows = np.array([part.cell[0] for part in parts])
        self._grids = _StoredRows([part.scales for part in parts], files)
        self._factors_of, count = parts[0].factors_of, self._grids.starts[-1]
        self._held = self._read(np.arange(count)) if count <= _MOST_HELD_SCALE_ROWS else None

    def read(self, rows: np.ndarray) -> np.ndarray:
        """For each of the table's rows, its row of factors."""
        owners, own_rows = _locate(self._starts, rows)
        grid_rows = self._grids.starts[owners] + own_rows // self._cell_rows[owners]
        if self._held is not None:
            return self._held[grid_rows]
        distinct, places = _distinct(grid_rows)
        return self._read(distinct)[places]

    def _read(self, grid_rows: np.ndarray) -> np.ndarray:
        return self._factors_of(self._grids.read(grid_rows))


def _locate(starts: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's part, and its number there."""
    owners = starts.searchsorted(rows, side="right") - 1
    return owners, rows - starts[owners]


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
    """In order, and where each of the rows is among them. A token's rows are often so already."""
    if (rows[1:] > rows[:-1]).all():
        return rows, slice(None)
    return np.unique(rows, return_inverse=True)
