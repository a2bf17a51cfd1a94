"""Reads configs, templates and other small files, as people really save them."""

import json
from pathlib import Path
from typing import Any

from stages.errors import StagelineError, first_line, unreadable

_MAX_JSON_BYTES = 1 << 27


def read_bytes(path: Path, most: int = _MAX_JSON_BYTES) -> bytes:
    """A small file's content."""
    try:
        with path.open("rb") as file:
            data = file.read(min(path.stat().st_size or most, most) + 1)  # a pipe has no size
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > most:
        raise StagelineError(
            f"{path} is larger than {most:,} bytes. Check that it is the right file."
        )
    refuse_lfs_pointer(path, data)
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, source: object) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, with any line ends."""
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise StagelineError(
            f"{source} is not UTF-8 at byte {error.start}. Save it as UTF-8."
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise StagelineError(
            f"{path} is not valid JSON: {first_line(error)}. Correct it or download it again."
        ) from None
    if not isinstance(values, dict):
        raise StagelineError(f"{path} must hold a JSON object. Correct it or download it again.")
    return values


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise StagelineError(
            f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )
