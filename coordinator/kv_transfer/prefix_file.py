"""Reads a saved prefix. Each of its segments adds tokens with their KV, or messages."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from coordinator.kv_transfer.prefix_segment import (
    CutShortError,
    DamagedError,
    Segment,
    read_segment,
)
from stages.errors import StagelineError

Messages = list[dict[str, str]]


class PrefixFile:
    """An empty file, as mktemp leaves it, has no segments."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.segments: list[Segment] = []

    @property
    def metadata(self) -> dict[str, str]:
        """The first segment speaks for all."""
        return self.segments[0].metadata if self.segments else {}

    @property
    def size(self) -> int:
        """In bytes, without a save that was not finished."""
        return self.segments[-1].stop if self.segments else 0

    @property
    def token_ids(self) -> list[int]:
        return [token_id for segment in self.segments for token_id in segment.token_ids]

    @property
    def rope_variant(self) -> int:
        return int(self.metadata.get("rope_variant") == "1")

    @property
    def messages(self) -> Messages:
        return [message for segment in self.segments for message in _messages_of(segment)]

    def read_on(self) -> None:
        """Take in the segments that it has not seen yet."""
        size = os.fstat(self.file.fileno()).st_size
        while self.size < size:
            try:
                self.segments.append(read_segment(self.path, self.file, self.size, size))
            except StagelineError as error:
                if not self.segments:
                    raise
                if isinstance(error, CutShortError):
                    return
                raise DamagedError(self.path, "a later save cannot be read", self.size) from None


def locate(path: object) -> Path:
    """Where a link leads, so that saving replaces the file and not the link."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise StagelineError(f"The path is {path!r:.80}; give a file's name.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def exists(path: Path) -> bool:
    """Refuses a folder, a device or a pipe."""
    try:
        path.stat()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StagelineError(f"Cannot use {path}: {error.strerror}. Check the path.") from None
    if not path.is_file():
        raise StagelineError(f"{path} is not a file. Use another path.")
    return True


@contextlib.contextmanager
def opened(path: Path) -> Iterator[PrefixFile]:
    """It needs no lock, since a segment that is whole never changes."""
    exists(path)
    with reading(path), path.open("rb", buffering=0) as file:
        saved = PrefixFile(path, file)
        saved.read_on()
        yield saved


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagelineError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _messages_of(segment: Segment) -> Messages:
    """Version 1 has them in its note, which may also be any text of a user's."""
    text = segment.metadata.get("note" if segment.metadata["version"] == "1" else "conversation")
    try:
        return [dict(message) for message in json.loads(text)["messages"]] if text else []
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
