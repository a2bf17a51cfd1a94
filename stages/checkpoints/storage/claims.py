"""Which files of a node's weight cache are in use, by any of its processes.

A claim is a file of keys that its process keeps locked, so it ends with that process.
"""

import contextlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from stages.caches import WEIGHTS, cache_folder, is_own_folder, make_private_folder
from stages.file_locks import lock

_FOLDER, _LOCK, _PREFIX = ".claims", "lock", "claim-"
_PATIENCE_S = 5.0  # with a process that has the lock, which may be frozen


class Claim:
    """It lasts as long as this object. Make it before reading or writing what it names."""

    def __init__(self) -> None:
        self.keys: set[str] = set()
        self._descriptor: int | None = None
        self._unwritten: set[str] = set()
        self._patience_s = _PATIENCE_S

    def add(self, keys: Iterable[str] = ()) -> None:
        """A cache that cannot be written may still be read, so a failure is left for later."""
        self._unwritten |= set(keys) - self.keys
        self.keys |= self._unwritten
        if not self._unwritten:
            return
        with contextlib.suppress(OSError):
            try:
                with claimed_keys(self._patience_s):
                    self._write()
            except TimeoutError:  # every later eviction will still see it
                self._patience_s = 0
                self._write()

    def _write(self) -> None:
        if self._descriptor is None:  # it is locked before it has a name that others look for
            descriptor, draft = tempfile.mkstemp(prefix=f".{_PREFIX}", dir=_folder())
            weakref.finalize(self, os.close, descriptor)
            try:
                lock(descriptor, 0)
                os.rename(draft, _folder() / Path(draft).name.removeprefix("."))
            finally:
                Path(draft).unlink(missing_ok=True)
            self._descriptor = descriptor
        with open(self._descriptor, "a", closefd=False) as file:
            file.writelines(f"\n{key}" for key in self._unwritten)
        self._unwritten = set()


@contextlib.contextmanager
def claimed_keys(patience_s: float | None = None) -> Iterator[set[str]]:
    """A new claim waits a while for this to end. Raises OSError if the lock cannot be had."""
    make_private_folder(folder := _folder())
    if not is_own_folder(folder):
        raise PermissionError(0, f"{folder} is not a folder of your own")
    with open(os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as file:
        lock(file.fileno(), _PATIENCE_S if patience_s is None else patience_s)
        yield {key for path in folder.glob(f"{_PREFIX}*") for key in _live_keys(path)}


def _folder() -> Path:
    return cache_folder() / WEIGHTS / _FOLDER


def _live_keys(path: Path) -> list[str]:
    """One that has ended is removed."""
    if path.is_symlink() or not path.is_file():
        return []
    with open(path, "r+", errors="replace") as file:
        try:
            lock(file.fileno(), 0)
        except TimeoutError:
            return file.read().split()
    path.unlink()
    return []
