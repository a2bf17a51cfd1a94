"""Memory that lasts as long as any process has it open, and that only its owner can reach.

It is in no file system, so /dev/shm does not limit it and nothing is left after a crash.
"""

import ctypes
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from stages.file_locks import lock

HUGE_PAGE = 2 << 20
_MAP_FIXED, _MADV_COLLAPSE, _PUNCH_HOLE = 0x10, 25, 3
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class Handle(NamedTuple):
    """How another process on the node opens it."""

    pid: int
    descriptor: int
    inode: int


class SharedMemory:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.handle = Handle(os.getpid(), descriptor, os.fstat(descriptor).st_ino)

    @classmethod
    def create(cls, name: str, size: int) -> "SharedMemory":
        """Of zeros, which cost nothing. It is claimed."""
        memory = cls(os.memfd_create(f"stageline-{name}"))
        os.fchmod(memory.descriptor, 0o600)
        os.ftruncate(memory.descriptor, size)
        memory.claim(0)
        return memory

    @classmethod
    def open(cls, handle: Handle, is_writable: bool) -> "SharedMemory":
        path = f"/proc/{handle.pid}/fd/{handle.descriptor}"
        if not os.readlink(path).startswith("/memfd:stageline-"):
            raise FileNotFoundError(path)
        memory = cls(os.open(path, os.O_RDWR if is_writable else os.O_RDONLY))
        if memory.handle.inode != handle.inode:
            raise FileNotFoundError(path)
        return memory

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def resident_bytes(self) -> int:
        return 512 * os.fstat(self.descriptor).st_blocks

    def claim(self, timeout_s: float) -> None:
        """Become its one writer. Raises OSError while the last one lives, even if it is stopped."""
        lock(self.descriptor, timeout_s)

    def map_over(self, array: np.ndarray, offset: int, is_writable: bool) -> None:
        """The array has whole pages of a mapping to itself. They show this memory from now on."""
        flags, start = mmap.MAP_SHARED | _MAP_FIXED, ctypes.c_int64(offset)
        _check(_libc.mmap(*_range(array), _access(is_writable), flags, self.descriptor, start))
        # A core dump would fill every hole in it, and so the machine's memory.
        _libc.madvise(*_range(array), mmap.MADV_DONTDUMP)

    def give_back(self, start: int, stop: int) -> None:
        """Those bytes become zeros again."""
        sizes = map(ctypes.c_int64, (start, stop - start))
        _check(_libc.fallocate(self.descriptor, _PUNCH_HOLE, *sizes))


def protect(array: np.ndarray, is_writable: bool) -> None:
    _check(_libc.mprotect(*_range(array), _access(is_writable)))


def use_huge_pages(array: np.ndarray) -> None:
    """For untouched shared memory, to which Linux by default gives none. It needs Linux 6.1."""
    array[::HUGE_PAGE] = 0
    _libc.madvise(*_range(array), _MADV_COLLAPSE)


def _range(array: np.ndarray) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes)


def _access(is_writable: bool) -> int:
    return mmap.PROT_READ | mmap.PROT_WRITE * is_writable


def _check(result: int) -> None:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
