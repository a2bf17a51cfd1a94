"""Knows a local file by all of its bytes, and reads them only once.

This is the one way to identify a local file: weights, tokenizers, templates and batch inputs.
A file is hashed in blocks, so that several threads can share the work, and a node can check just
the part that it loads. XXH3 runs as fast as memory is read, where SHA-256 would be slower than
loading. It tells files apart; it is no defence against someone who can write to them.
"""

import hashlib
import os
import threading
import time
from collections.abc import Iterable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xxhash import xxh3_128, xxh3_128_hexdigest

from stages.caches import DIGESTS, recall, remember
from stages.errors import StagelineError, unreadable
from stages.machine import count_cores

BLOCK_BYTES = 64 << 20  # users' files hold digests, so this must never change
_READ_BYTES = 4 << 20
_MOST_THREADS = 4
_TICK_S, _COARSE_TICK_S = 0.02, 2.0  # of a file system's clock; some count in whole seconds


class Stamp(NamedTuple):
    """Any write changes it, since no program can set a file's ctime."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path | str | int) -> "Stamp":
        try:
            s = os.stat(file)
        except OSError as error:
            raise unreadable(file, error) from None
        return cls(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns)

    @property
    def blocks(self) -> range:
        return blocks_of(0, self.size)


def settled_stamp(path: Path | str) -> Stamp:
    """Call it before reading. Two writes in one tick leave the same times, so it waits that out."""
    stamp = Stamp.of(path)
    tick_s = _TICK_S if stamp.changed_ns % 10**9 else _COARSE_TICK_S
    age_s = (time.time_ns() - stamp.changed_ns) / 1e9
    if abs(age_s) < tick_s:
        time.sleep(tick_s - age_s)
    return stamp


def check_unchanged(path: Path | str, stamp: Stamp) -> None:
    """Call it after reading."""
    if Stamp.of(path) != stamp:
        raise _being_written(path)


def file_digest(path: Path | str) -> str:
    stamp = settled_stamp(path)
    return f"xxh3:{join_hashes(hash_blocks(path, stamp, stamp.blocks))}"


def stream_digest(file: BinaryIO) -> str:
    """What `file_digest` gives for the same bytes."""
    blocks = iter(partial(file.read, BLOCK_BYTES), b"")
    return f"xxh3:{join_hashes(map(xxh3_128_hexdigest, blocks))}"


def join_hashes(hashes: Iterable[str]) -> str:
    return xxh3_128_hexdigest(" ".join(hashes).encode())


def blocks_of(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def hash_blocks(
    path: Path | str, stamp: Stamp, blocks: Iterable[int], cancelled: threading.Event | None = None
) -> list[str]:
    """Of the file while it has this stamp. Those that are remembered are not read."""
    names, known = [*map(str, blocks)], remembered_hashes(path, stamp)
    if missing := [name for name in names if name not in known]:
        hash_block = partial(_hash_block, path, stamp, cancelled or threading.Event())
        with ThreadPoolExecutor(min(_MOST_THREADS, count_cores())) as pool:
            known |= zip(missing, pool.map(hash_block, map(int, missing)))
        known |= remembered_hashes(path, stamp)  # another stage may have added its own
        remember(DIGESTS, _key(path, stamp), {"stamp": stamp, "blocks": known})
    return [known[name] for name in names]


def remembered_hashes(path: Path | str, stamp: Stamp) -> dict[str, str]:
    match recall(DIGESTS, _key(path, stamp)):
        case {"stamp": known, "blocks": dict(hashes)} if known == list(stamp):
            return hashes
    return {}


def is_as_downloaded(path: Path, stamp: Stamp, sha256: str | None) -> bool:
    """A download is trusted as it is first seen. After any change, it must have the Hub's hash."""
    place = f"download {sha256 or stamp.inode} {os.path.realpath(path)}"
    key, times = xxh3_128_hexdigest(os.fsencode(place)), list(stamp[2:])
    match recall(DIGESTS, key):
        case {"times": known, "is_right": bool(is_right)} if known == times:
            return is_right
        case {"times": _}:
            is_right = sha256 is not None and _sha256(path) == sha256
        case _:
            is_right = True
    remember(DIGESTS, key, {"times": times, "is_right": is_right})
    return is_right


def _sha256(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from None


def _key(path: Path | str, stamp: Stamp) -> str:
    return xxh3_128_hexdigest(os.fsencode(f"{stamp.inode} {os.path.realpath(path)}"))


def _hash_block(path: Path | str, stamp: Stamp, cancelled: threading.Event, block: int) -> str:
    if cancelled.is_set():
        raise CancelledError
    digest, left = xxh3_128(), BLOCK_BYTES
    buffer = memoryview(bytearray(min(_READ_BYTES, stamp.size)))
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(block * BLOCK_BYTES)
            while count := file.readinto(buffer[:left]):
                digest.update(buffer[:count])
                left -= count
            if Stamp.of(file.fileno()) != stamp:
                raise _being_written(path)
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()


def _being_written(path: Path | str) -> StagelineError:
    return StagelineError(
        f"{path} changed while it was being read. Start again once nothing is writing to it."
    )
