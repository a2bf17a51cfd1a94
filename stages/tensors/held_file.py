"""A file that is read in small pieces for as long as a stage runs."""

import ctypes
import errno
import os
import weakref
from collections.abc import Sequence

import numpy as np

from stages.errors import StagelineError, truncated, unreadable

# These calls keep the GIL. Winning it back after each of a chunk's thousands of rows would take
# seconds, whenever another thread is busy.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_read = _LIBC.pread
_read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64)
_read.restype = ctypes.c_ssize_t
if _advise := getattr(_LIBC, "posix_fadvise", None):
    _advise.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_int)


class FileLostError(StagelineError):
    """Its bytes may no longer be those that were checked. Only loading again can tell."""


class HeldFile:
    """It stays open, so deleting, moving or replacing it changes nothing. A write is an error."""

    def __init__(self, path: str, least_bytes: int) -> None:
        self.path = path
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            if error.errno == errno.EMFILE:
                raise StagelineError(
                    f"Cannot keep {path} open: {error.strerror}. Raise the limit with `ulimit -n`."
                ) from None
            raise unreadable(path, error) from None
        self._close = weakref.finalize(self, os.close, self.descriptor)
        self._times, self._names = self._read_times(), self._read_names()
        if self._times[0] < least_bytes:
            self.close()
            raise truncated(path, least_bytes)
        if _advise:
            _advise(self.descriptor, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        self._close()
        self.descriptor = -1  # the number may now be another file's

    def check_unchanged(self) -> None:
        """Call it after reading. A write moves the times before it changes any byte."""
        if (times := self._read_times()) == self._times:
            return
        # A writer can put the modification time back, so the other one may move only with a name.
        names = self._read_names()
        if times[:2] != self._times[:2] or names == self._names:
            raise self.lost("has changed")
        self._times, self._names = times, names

    def lost(self, how: str) -> FileLostError:
        return FileLostError(
            f"{self.path} {how}, and a table is read from it while the model runs. Start again."
        )

    def _read_times(self) -> tuple[int, int, int]:
        """Its size, when it was modified, and when it changed, which no program can set."""
        try:
            now = os.fstat(self.descriptor)
        except OSError as error:
            raise self.lost(f"cannot be read ({error.strerror})") from None
        return now.st_size, now.st_mtime_ns, now.st_ctime_ns

    def _read_names(self) -> tuple[int, bool]:
        """How many it has, and whether its path is one."""
        own = os.fstat(self.descriptor)
        try:
            return own.st_nlink, os.path.samestat(own, os.stat(self.path))
        except OSError:
            return own.st_nlink, False


def read_pieces(files: Sequence[HeldFile], offsets: Sequence[int], size: int) -> np.ndarray:
    """uint8 [pieces, size], each from its own file. The disk is first asked for them all."""
    pieces = np.empty((len(offsets), size), np.uint8)
    if _advise and len(offsets) > 1:
        for file, offset in zip(files, offsets):
            _advise(file.descriptor, offset, size, os.POSIX_FADV_WILLNEED)
    target = pieces.ctypes.data
    for file, offset in zip(files, offsets):
        done = 0
        while done < size:
            count = _read(file.descriptor, target + done, size - done, offset + done)
            if count == 0:
                raise file.lost("has been truncated")
            if count < 0 and (number := ctypes.get_errno()) != errno.EINTR:
                raise file.lost(f"cannot be read ({os.strerror(number)})")
            done += max(count, 0)
        target += size
    for file in set(files):
        file.check_unchanged()
    return pieces
