"""Parts of a weights file, kept on a node at their own offsets in a sparse file."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from stages.errors import StagelineError
from stages.machine import cache_folder

Piece = tuple[int, int]  # of a file: start and stop
PIECE_BYTES = 8 << 20


class RangeCache:
    """An empty file named "START-STOP" marks each piece once it is safely written.

    So several processes can fill one cache, and an interrupted transfer goes on where it was.
    """

    def __init__(self, key: str) -> None:
        self._folder = cache_folder() / "weights-v1" / key
        self.path = self._folder / "data"

    @property
    def size(self) -> int | None:
        return self.path.stat().st_size if self.path.exists() else None

    def missing(self, wanted: Iterable[Piece]) -> list[Piece]:
        present = _merged(self._marks())
        pieces = []
        for start, stop in _merged(wanted):
            for first, last in [*present, (stop, stop)]:
                gap = range(start, min(first, stop), PIECE_BYTES)
                pieces += [(at, min(at + PIECE_BYTES, gap.stop)) for at in gap]
                start = max(start, last)
        return pieces

    def store(self, start: int, data: bytes, file_size: int) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self.size is None:  # marks without their data are worthless
                for first, last in self._marks():
                    (self._folder / f"{first}-{last}").unlink(missing_ok=True)
            with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
                file.truncate(file_size)
                file.seek(start)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            (self._folder / f"{start}-{start + len(data)}").touch()
        except OSError as error:
            raise StagelineError(
                f"Cannot write to {self._folder}: {error.strerror}. Free some space, or set "
                "STAGELINE_CACHE to another folder before starting Ray on that node."
            ) from None

    def _marks(self) -> Iterator[Piece]:
        for mark in self._folder.glob("*-*"):
            start, _, stop = mark.name.partition("-")
            if start.isdecimal() and stop.isdecimal():
                yield int(start), int(stop)


def _merged(pieces: Iterable[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for start, stop in sorted(pieces):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


def read_piece(path: Path | str, piece: Piece) -> bytes:
    with open(path, "rb") as file:
        file.seek(piece[0])
        return file.read(piece[1] - piece[0])
