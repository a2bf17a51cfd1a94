"""A saved prefix on disk. It is a safetensors file, whose layout docs/prefill.md gives."""

import contextlib
import json
import math
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stages.errors import StagelineError

FORMAT, VERSION = "stageline-prefix", 1
_TYPES = {"F16": "<f2", "F32": "<f4", "I32": "<i4", "U32": "<u4"}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_REMEDY = "Delete it, or use another path."


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int = 0  # after the header

    @property
    def row_bytes(self) -> int:
        return np.dtype(_TYPES[self.dtype]).itemsize * math.prod(self.shape[1:])


class PrefixFile:
    """Each tensor is read or written in order, in slices of rows, and is checksummed on the way."""

    def __init__(
        self, path: Path, file: BinaryIO, metadata: dict[str, str], entries: dict[str, Entry]
    ) -> None:
        self.path, self.metadata, self.entries = path, metadata, entries
        self._file, self._start = file, file.tell()
        seed = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
        self._checksums = {name: seed for name in sorted(entries) if name != "checksums"}
        self._num_done = dict.fromkeys(entries, 0)

    def read(self, name: str, count: int | None = None) -> np.ndarray:
        """The next so many rows, or all."""
        entry = self.entries[name]
        rows = np.empty((count or entry.shape[0], *entry.shape[1:]), _TYPES[entry.dtype])
        self._seek(name)
        if rows.size and self._file.readinto(rows.data) != rows.nbytes:  # type: ignore[attr-defined]
            raise self.damaged("it is cut short")
        return self._note(name, rows)

    def write(self, name: str, rows: np.ndarray) -> None:
        self._seek(name)
        rows = np.ascontiguousarray(rows, _TYPES[self.entries[name].dtype])
        if rows.size:
            self._file.write(self._note(name, rows).data)

    def verify(self) -> None:
        """Once everything has been read."""
        if self.read("checksums").tolist() != [*self._checksums.values()]:
            raise self.damaged("its checksums do not match")

    def seal(self) -> None:
        self.write("checksums", np.array([*self._checksums.values()]))

    def damaged(self, reason: str) -> StagelineError:
        return _damaged(self.path, reason)

    def _seek(self, name: str) -> None:
        entry = self.entries[name]
        self._file.seek(self._start + entry.offset + self._num_done[name] * entry.row_bytes)

    def _note(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A CRC of every byte would take longer than the read, so pages are summed first."""
        self._num_done[name] += len(rows)
        if name in self._checksums and rows.size:
            words = rows if rows.ndim == 1 else rows.view("<u8").sum(axis=-1, dtype="<u8")
            self._checksums[name] = zlib.crc32(words.data, self._checksums[name])
        return rows


def locate(path: object) -> Path:
    """Where a link leads, so that saving replaces the file and not the link."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise StagelineError(f"The path is {path!r:.80}; give a file's name.")
    return Path(os.path.realpath(os.path.expanduser(path)))


def holds_anything(path: Path) -> bool:
    """An empty file, as mktemp leaves it, holds nothing."""
    try:
        return path.stat().st_size > 0 or not path.is_file()
    except FileNotFoundError:
        return False
    except OSError as error:
        raise StagelineError(f"Cannot use {path}: {error.strerror}. Check the path.") from None


@contextlib.contextmanager
def opened(path: Path, fingerprint: str | None) -> Iterator[PrefixFile]:
    """Refuses whatever is not a whole file of a known version, or is of another model."""
    try:
        if path.exists() and not path.is_file():
            raise StagelineError(f"{path} is not a file. Use another path.")
        with path.open("rb") as file:
            metadata, entries = _read_header(path, file)
            if fingerprint not in (None, metadata.get("fingerprint")):
                raise StagelineError(
                    f"{path} was saved from another model, or with another quantize or dtype: "
                    f"{metadata.get('model')!r:.120}. Load it into that one, or use another path."
                )
            yield PrefixFile(path, file, metadata, entries)
    except OSError as error:
        raise StagelineError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


@contextlib.contextmanager
def created(path: Path, notes: Mapping[str, str], shapes: dict[str, Entry]) -> Iterator[PrefixFile]:
    """It takes its name only when it is whole. It holds a prompt, so only its owner can read it."""
    metadata = {"format": FORMAT, "version": str(VERSION), **notes}
    header: dict[str, Any] = {"__metadata__": metadata}
    entries, offset = {}, 0
    for name, entry in (shapes | {"checksums": Entry("U32", (len(shapes),))}).items():
        entries[name], stop = (
            entry._replace(offset=offset),
            offset + entry.shape[0] * entry.row_bytes,
        )
        header[name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [offset, stop]}
        offset = stop
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draft = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            yield (prefix := PrefixFile(path, file, metadata, entries))
            prefix.seal()
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise StagelineError(
            f"Cannot write {path}: {error.strerror}. Check its folder and the free space."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _read_header(path: Path, file: BinaryIO) -> tuple[dict[str, str], dict[str, Entry]]:
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(length if length <= _MAX_HEADER_BYTES else 0))
        metadata = header.pop("__metadata__", {})
        if metadata.get("format") != FORMAT:
            raise StagelineError(f"{path} is not a saved prefix. Use another path.")
        if int(metadata["version"]) > VERSION:
            raise StagelineError(
                f"{path} has format version {metadata['version']:.20}, and this Stageline reads up "
                f"to {VERSION}. Upgrade Stageline, or use another path."
            )
        entries = {
            n: Entry(e["dtype"], (*e["shape"],), e["data_offsets"][0]) for n, e in header.items()
        }
        for entry in (entries["token_ids"], entries["checksums"], *entries.values()):
            if not all(
                type(number) is int and number >= 0 for number in (entry.offset, *entry.shape)
            ):
                raise ValueError
            if 8 + length + entry.offset + entry.shape[0] * entry.row_bytes > size:
                raise _damaged(path, "it is cut short")
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise _damaged(path, "its header is not that of a saved prefix") from None
    return metadata, entries


def _damaged(path: Path, reason: str) -> StagelineError:
    return StagelineError(f"{path} is damaged: {reason}. {_REMEDY}")
