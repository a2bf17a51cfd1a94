"""The store's disk tier, which several processes may use at once.

    FOLDER/kv-v1/MODEL/POOL-FIRST-LAST/KEY

A file has one key's pages, for the states of one pool from FIRST to LAST, and appears by a rename.
It begins with `_HEADER`, and an `_ENTRY` for each state. Their pages follow in that order. A
file's time of change says when it was last wanted.
"""

import contextlib
import errno
import os
import re
import struct
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from stages.caches import is_own_folder
from stages.errors import StagelineError
from stages.store.query import Answer, Query
from stages.store.shelf import checksum

FORMAT = "kv-v1"
MODEL_FOLDER = re.compile(r"[0-9a-f]{32}", re.ASCII)  # as `model_folder` names it
_MAGIC = b"SLKV0001"
_HEADER = struct.Struct("<8s32s16sI")  # the magic, the model, the key, and how many states
_ENTRY = struct.Struct("<IQQ")  # the state, its page's bytes, and their checksum
_RANGE = re.compile(r"(\d)-(\d{1,9})-(\d{1,9})", re.ASCII)
_DRAFT, _DRAFT_LIFE_S = ".draft-", 600
_OWN_PATH = re.compile(  # nothing else is ours to count or to delete
    rf".*{FORMAT}/{MODEL_FOLDER.pattern}/{_RANGE.pattern}"
    rf"/([0-9a-f]{{32}}|{re.escape(_DRAFT)}\w+)",
    re.ASCII | re.DOTALL,
)
_TRIM_TO, _SCANS_PER_LIMIT = 0.9, 16
_RECOUNT_S, _RECOUNT_SHARE = 2.0, 0.01  # counts that are only for show: how often, and of the time
_FULL = (errno.ENOSPC, errno.EDQUOT)


def stored_files(folder: Path) -> list[tuple[int, int, str]]:
    """The time of change, the bytes on disk and the path of each, from the least recently used."""
    files = []
    for parent, _, names in os.walk(folder / FORMAT):
        for path in filter(_OWN_PATH.fullmatch, (os.path.join(parent, name) for name in names)):
            with contextlib.suppress(OSError):
                info = os.lstat(path)
                files.append((info.st_mtime_ns, max(info.st_size, 512 * info.st_blocks), path))
    return sorted(files)


class Disk:
    """One thread may `ask` while another writes. Both may raise OSError."""

    def __init__(self, folder: str, limit_bytes: int) -> None:
        self._name, self._limit_bytes = folder, limit_bytes
        self._folder = Path(os.path.expanduser(folder))
        self._root = self._folder / FORMAT
        self.held_bytes = 0
        self._unscanned_bytes = 0  # written since the last scan, as others' may have been
        self.recount_due_s = 0.0  # from then on, `held_bytes` is too old to show

    def check(self) -> None:
        """A disk that is full passes, since it can still be read."""
        try:
            self._make_root()
            tempfile.TemporaryFile(dir=self._root).close()
        except OSError as error:
            if error.errno not in _FULL:
                raise StagelineError(
                    f"kv_store={self._name!r} cannot be used: {error.strerror}. Name a folder that "
                    "you can write to on every node."
                ) from None

    def ask(self, query: Query) -> Answer:
        answer = Answer.empty(query)
        self._check_root()
        for folder in self._root.glob(f"{query.model}/*"):
            match = _RANGE.fullmatch(folder.name)
            pool, first, last = map(int, match.groups()) if match else (-1, 0, 0)
            wanted = [i for i, state in enumerate(query.states) if first <= state <= last]
            if pool != query.pool or not wanted:
                continue
            for index in np.flatnonzero(~answer.found[wanted].all(0)).tolist():
                path = f"{folder}/{query.keys[index].hex()}"
                if self._read(path, query, wanted, index, answer):
                    answer.found[wanted, index] = True
        return answer

    def path_of(self, model: str, pool: int, states: Sequence[int], key: bytes) -> Path:
        return self._root / model / f"{pool}-{states[0]}-{states[-1]}" / key.hex()

    def touch(self, path: Path, at_ns: int) -> bool:
        """Whether the file is there."""
        try:
            os.utime(path, ns=(at_ns, at_ns))
        except FileNotFoundError:
            return False
        return True

    def write(self, path: Path, pages: Mapping[int, np.ndarray], sums: Mapping[int, int]) -> None:
        """The pages and their checksums are by state."""
        model, key = path.parent.parent.name.encode(), bytes.fromhex(path.name)
        entries = (_ENTRY.pack(state, len(page), sums[state]) for state, page in pages.items())
        header = _HEADER.pack(_MAGIC, model, key, len(pages)) + b"".join(entries)
        size = len(header) + sum(map(len, pages.values()))
        size += -size % 4096
        if size > self._limit_bytes:
            return
        self._make_root()
        is_due = self._unscanned_bytes > self._limit_bytes / _SCANS_PER_LIMIT
        if is_due or self.held_bytes + size > self._limit_bytes:
            self.trim(self._limit_bytes - size)
        try:
            _publish(path, [header, *(page.data for page in pages.values())])
        except OSError as error:
            if error.errno in _FULL:
                self.trim(self.held_bytes - size)
            raise
        self.held_bytes += size
        self._unscanned_bytes += size

    def trim(self, most_bytes: int | None = None) -> None:
        """Count what is there. If that is too much, remove a little more than it must."""
        self._check_root()
        most = self._limit_bytes if most_bytes is None else most_bytes
        files, stale_ns = self._scan(), time.time_ns() - _DRAFT_LIFE_S * 10**9
        held = sum(size for _, size, _ in files)
        goal = most * _TRIM_TO if held > most else most
        for changed_ns, size, path in files:
            if held > goal or (changed_ns < stale_ns and _DRAFT in os.path.basename(path)):
                Path(path).unlink(missing_ok=True)
                held -= size
        self.held_bytes, self._unscanned_bytes = held, 0

    def recount(self) -> None:
        """Other processes write to the folder and clear it, and so does a prefill side."""
        self.held_bytes = sum(size for _, size, _ in self._scan())

    def _scan(self) -> list[tuple[int, int, str]]:
        began_s = time.monotonic()
        files = stored_files(self._folder)
        now_s = time.monotonic()
        self.recount_due_s = now_s + max(_RECOUNT_S, (now_s - began_s) / _RECOUNT_SHARE)
        return files

    def _read(self, path: str, query: Query, wanted: list[int], index: int, answer: Answer) -> bool:
        """A file that is damaged is removed, so that it can be written again."""
        if not query.wants_pages:
            return os.access(path, os.R_OK)
        pages = {query.states[i]: np.empty(query.sizes[i], np.uint8) for i in wanted}
        try:
            _fill(path, query.model, query.keys[index], pages)
        except FileNotFoundError:
            return False
        except (OSError, ValueError, KeyError, OverflowError, struct.error):
            with contextlib.suppress(OSError):
                os.unlink(path)
            return False
        for i, page in zip(wanted, pages.values()):
            answer.pages[i][index] = page
        return True

    def _make_root(self) -> None:
        """Again, if it has been deleted."""
        if str(self._folder).startswith("~"):
            raise FileNotFoundError(errno.ENOENT, "there is no such user")
        if not os.path.lexists(self._root):
            self.held_bytes = 0
            for folder in (self._folder, self._root):
                folder.mkdir(0o700, parents=True, exist_ok=True)
        self._check_root()

    def _check_root(self) -> None:
        """KV reveals prompts, and another's pages could steer a reply."""
        mode = self._root.lstat().st_mode
        if not is_own_folder(self._root):
            raise PermissionError(errno.EPERM, f"{self._root} is not a folder of your own")
        if mode & 0o077:
            self._root.chmod(0o700)


def _publish(path: Path, parts: Sequence[bytes | memoryview]) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(prefix=_DRAFT, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(parts)
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def _fill(path: str, model: str, key: bytes, pages: Mapping[int, np.ndarray]) -> None:
    with open(path, "rb") as file:
        *identity, count = _HEADER.unpack(file.read(_HEADER.size))
        if identity != [_MAGIC, model.encode(), key] or count >= 1 << 16:
            raise ValueError("another header")
        places, offset = {}, _HEADER.size + count * _ENTRY.size
        for state, size, expected in _ENTRY.iter_unpack(file.read(count * _ENTRY.size)):
            places[state], offset = (offset, size, expected), offset + size
        for state, page in pages.items():
            offset, size, expected = places[state]
            count = os.preadv(file.fileno(), [page.data], offset)
            if not count == size == len(page) or checksum(page, key, state) != expected:
                raise ValueError("another page")
