"""The one writer of a saved prefix's file. A kill at any moment leaves the last whole save."""

import contextlib
import fcntl
import logging
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from coordinator.kv_transfer import prefix_file
from coordinator.kv_transfer.prefix_file import Messages, PrefixFile
from coordinator.kv_transfer.prefix_segment import FORMAT
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_PRIVATE = 0o600  # it holds a prompt
_DRAFTS = f".{'[0-9a-f]' * 16}.partial"
_OPENING = f'{{"__metadata__": {{"format": "{FORMAT}"'.encode()
_LOCK_TRIES, _LOCK_PAUSE_S = 50, 0.02  # only a chat has the lock for longer than a rename takes


class TakenError(StagelineError):
    """The file is a chat's."""


class PrefixWriter:
    """It has the file's lock from the first `claim` until `close`, or the end of the process."""

    def __init__(self, path: Path) -> None:
        self.path, self._is_new = path, not prefix_file.exists(path)
        self._held: PrefixFile | None = None

    def claim(self, messages: Messages | None) -> PrefixFile:
        """What the file holds now. Given the messages to be saved, it refuses anyone else's."""
        with _writing(self.path):
            if self._held is not None and _is_in_place(self._held):
                self._held.read_on()
                return self._held
            self.close()  # it may have been moved or deleted under a chat
            with contextlib.ExitStack() as on_error:
                saved = self._lock()
                on_error.enter_context(saved.file)
                saved.read_on()
                if messages is not None:
                    protect_conversation(saved, messages)
                self._held = saved
                on_error.pop_all()
            return saved

    @contextlib.contextmanager
    def appending(self, messages: Messages) -> Iterator[BinaryIO]:
        """The file, after its last whole segment."""
        saved = self.claim(messages)
        with _writing(self.path), open(saved.file.fileno(), "wb", closefd=False) as file:
            with contextlib.suppress(OSError):  # not every file system has modes
                os.fchmod(file.fileno(), _PRIVATE)
            file.truncate(file.seek(saved.size))
            yield file

    @contextlib.contextmanager
    def replacing(self, messages: Messages) -> Iterator[BinaryIO]:
        """A new file, which takes the old one's name and lock only when it is whole."""
        remove_drafts(self.path.parent)
        name = self.path.with_name(f".{secrets.token_hex(8)}.partial")
        with _writing(self.path), contextlib.ExitStack() as cleanup:
            folder = os.open(self.path.parent, os.O_RDONLY)
            cleanup.callback(os.close, folder)
            cleanup.callback(name.unlink, missing_ok=True)
            nameless = _open_nameless(self.path.parent)
            draft = cleanup.enter_context(nameless or _open(name, os.O_CREAT | os.O_EXCL))
            _try_lock(name, draft)
            with open(draft.fileno(), "wb", closefd=False) as file:
                yield file
            previous = self.claim(messages)
            if nameless:
                os.link(f"/proc/self/fd/{draft.fileno()}", name.name, dst_dir_fd=folder)
            name.replace(self.path)
            self._held = PrefixFile(self.path, open(os.dup(draft.fileno()), "r+b", 0))  # noqa: SIM115
            previous.file.close()
            with contextlib.suppress(OSError):  # not every file system syncs folders
                os.fsync(folder)

    def close(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            with held.file, contextlib.suppress(OSError):
                if self._is_new and _is_in_place(held) and not self.path.stat().st_size:
                    self.path.unlink()

    def _lock(self) -> PrefixFile:
        for _ in range(_LOCK_TRIES):
            saved = PrefixFile(self.path, _open(self.path, os.O_CREAT))
            if _try_lock(self.path, saved.file) and _is_in_place(saved):
                return saved
            saved.file.close()
            time.sleep(_LOCK_PAUSE_S)
        raise TakenError(f"Another chat has {self.path}. End that one, or use another path.")


def protect_conversation(saved: PrefixFile, messages: Messages) -> None:
    """KV can be computed again and a conversation cannot, so a save may only continue one."""
    if (stored := saved.messages) != messages[: len(stored)]:
        raise TakenError(
            f"{saved.path} holds a conversation, which this would erase. Use another path."
        )


def remove_drafts(folder: Path) -> None:
    """Those of saves that were killed. A draft that is being written is locked."""
    for path in folder.glob(_DRAFTS):
        with contextlib.suppress(OSError), _open(path, os.O_NOFOLLOW) as file:
            if path.is_file() and _OPENING.startswith(file.read(8 + len(_OPENING))[8:]):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


def _open(path: Path, flags: int) -> BinaryIO:
    return open(os.open(path, os.O_RDWR | flags, _PRIVATE), "r+b", buffering=0)


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that goes with its process until it is given a name. NFS has none."""
    try:
        return _open(folder, os.O_TMPFILE)
    except (AttributeError, OSError):
        return None


def _try_lock(path: Path, file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        logger.warning("Cannot lock in %s (%s): run one chat a file.", path.parent, error.strerror)
    return True


def _is_in_place(saved: PrefixFile) -> bool:
    """A lock goes with the file, and not with its name."""
    try:
        named = saved.path.stat()
    except FileNotFoundError:
        return False
    return os.path.samestat(named, os.fstat(saved.file.fileno())) and named.st_size >= saved.size


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagelineError(
            f"Cannot write {path}: {error.strerror}. Check its folder and the free space."
        ) from None
