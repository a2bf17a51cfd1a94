"""Parts of a weights file, kept on a node at their own offsets in a sparse file."""

import contextlib
import fcntl
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from stages.caches import NAMES, WEIGHTS, cache_folder, make_private_folder, recall, remember
from stages.checkpoints.storage.digests import Stamp, settled_stamp
from stages.errors import StagelineError, unreadable
from stages.file_locks import lock

Piece = tuple[int, int]  # of a file: start and stop
PIECE_BYTES = 8 << 20
_PIECES_IN_A_RUN = 8
_LOCK_S = 5.0
_PADDING_BYTES = 4096  # more than any format leaves between two tensors


class RangeCache:
    """An empty file named "START-STOP" marks each piece once it is safely written.

    So several processes can fill one cache, and an interrupted transfer goes on where it was.
    """

    def __init__(self, key: str) -> None:
        self._folder = cache_folder() / WEIGHTS / key
        self.path, self._seal = self._folder / "data", self._folder / "seal"

    @property
    def size(self) -> int | None:
        return self.path.stat().st_size if os.path.exists(self.path) else None

    def note_use(self, model: str) -> None:
        """The folder's time says when it was last used. The name is for `stageline cache`."""
        with contextlib.suppress(OSError):
            os.utime(self._folder)
        if recall(NAMES, self._folder.name) != model:
            remember(NAMES, self._folder.name, model)

    def missing(self, wanted: Iterable[Piece]) -> list[Piece]:
        present = _merged(self._marks()) if self.size else []
        pieces = []
        for start, stop in _merged(wanted):
            for first, last in [*present, (stop, stop)]:
                gap = range(start, min(first, stop), PIECE_BYTES)
                pieces += [(at, min(at + PIECE_BYTES, gap.stop)) for at in gap]
                start = max(start, last)
        return pieces

    def store(self, start: int, data: bytes, file_size: int) -> None:
        with self._writing():
            make_private_folder(self._folder)
            with open(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                self._give_size(file.fileno(), file_size)
                if self._mark_of((start, start + len(data))).exists():  # by another process
                    return
                file.seek(start)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        self.mark((start, start + len(data)))

    def drop_if_truncated(self, file_size: int) -> None:
        if self.size not in (None, file_size):
            with self._writing(), open(self.path, "r+b") as file:
                self._give_size(file.fileno(), file_size)

    def mark(self, piece: Piece) -> None:
        """The data is known to be right there."""
        with self._writing():
            self._mark_of(piece).touch(0o600)

    def for_tables(self, pieces: Iterable[Piece]) -> "RangeCache":
        """A cache for just these pieces, so that nothing writes to it once a stage reads it.

        If something did, its pieces count as missing again.
        """
        cache = RangeCache(
            f"{self._folder.name}.{xxh3_64_hexdigest(str(_merged(pieces)).encode())}"
        )
        with cache._writing(), contextlib.suppress(FileNotFoundError):
            sealed = cache._seal.read_text()
            if sealed and (cache.size is None or sealed != _times(Stamp.of(cache.path))):
                cache._forget_marks()
                cache._seal.unlink()
        return cache

    def seal(self) -> Stamp:
        """Note that it is complete."""
        stamp = settled_stamp(self.path)
        if not self._seal.exists():
            with self._writing():
                self._seal.touch(0o600)
                self._seal.write_text(_times(stamp))
        return stamp

    def take_over(self, other: "RangeCache") -> None:
        """Give its pieces this key, unless this cache has already begun."""
        with contextlib.suppress(OSError):
            other._folder.rename(self._folder)

    def take_over_sampled(self, file_size: int, modified_ns: int) -> None:
        """Version 0.1.0 named a file by a few of its bytes and its time, which another may share.

        So the data is kept without its marks, and each piece is compared before it is used.
        """
        with contextlib.suppress(OSError):
            for folder in self._folder.parent.glob(f"{'[0-9a-f]' * 32}-{modified_ns}"):
                other = RangeCache(folder.name)
                if self.size is None and other.size == file_size:
                    other._forget_marks()
                    self.take_over(other)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StagelineError(
                f"Cannot write to {self._folder}: {error.strerror}. Free some space, or set "
                "STAGELINE_CACHE to another folder before starting Ray on that node."
            ) from None

    def _give_size(self, descriptor: int, file_size: int) -> None:
        """Marks without their data are worthless. The lock spares those of a quicker writer."""
        if os.fstat(descriptor).st_size == file_size:
            return
        with contextlib.suppress(OSError):  # there may be no locks, or a frozen holder
            lock(descriptor, _LOCK_S)
        if os.fstat(descriptor).st_size != file_size:
            self._forget_marks()
            os.ftruncate(descriptor, file_size)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)

    def _forget_marks(self) -> None:
        for piece in self._marks():
            self._mark_of(piece).unlink(missing_ok=True)

    def _mark_of(self, piece: Piece) -> Path:
        return self._folder / f"{piece[0]}-{piece[1]}"

    def _marks(self) -> Iterator[Piece]:
        for mark in self._folder.glob("*-*"):
            start, _, stop = mark.name.partition("-")
            if start.isdecimal() and stop.isdecimal():
                yield int(start), int(stop)


def _times(stamp: Stamp) -> str:
    return f"{stamp.size} {stamp.modified_ns} {stamp.changed_ns}"


def joined(pieces: Iterable[Piece]) -> list[Piece]:
    """Runs of neighbouring pieces, each for one request. The pieces must be in order."""
    runs: list[Piece] = []
    for start, stop in pieces:
        is_near = runs and start - runs[-1][1] < _PADDING_BYTES
        if is_near and stop - runs[-1][0] <= _PIECES_IN_A_RUN * PIECE_BYTES:
            runs[-1] = (runs[-1][0], stop)
        else:
            runs.append((start, stop))
    return runs


def _merged(pieces: Iterable[Piece]) -> list[Piece]:
    merged: list[Piece] = []
    for start, stop in sorted(pieces):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


def read_piece(path: Path | str, piece: Piece) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(piece[0])
            return file.read(piece[1] - piece[0])
    except OSError as error:
        raise unreadable(path, error) from None
