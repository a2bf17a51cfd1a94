"""Keeps a node's weight cache within its limit. What was least recently used goes first."""

import contextlib
import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from stages.byte_sizes import parse_size
from stages.caches import NAMES, WEIGHTS, cache_folder, forget, own_folders, remove_folder
from stages.checkpoints.storage.claims import Claim, claimed_keys
from stages.errors import StagelineError

SIZE_VARIABLE = "STAGELINE_CACHE_SIZE"
_USUAL_SIZE = "50%"
_SHARE = re.compile(r"(\d{1,3}(?:\.\d+)?) *%", re.ASCII)
# A key in any version's form. After a dot comes the name of a stage's tables in that file.
_FOLDER_NAME = re.compile(r"(sha256-|xxh3-)?[0-9a-f]{32,}(--?\d+)?(\.[0-9a-f]+)?", re.ASCII)
_SPARE_SHARE = 1 / 16  # of what is coming, so that the disk is not left quite full


class CachedFile(NamedTuple):
    """All that the cache has of one weights file."""

    key: str
    folders: tuple[Path, ...]
    held_bytes: int
    used_s: float  # since 1970


def limit_bytes() -> int:
    text = os.environ.get(SIZE_VARIABLE) or _USUAL_SIZE
    if (share := _SHARE.fullmatch(text.strip())) and float(share[1]) <= 100:
        return int(float(share[1]) / 100 * _disk_bytes()[0])
    size = parse_size(text)
    if size is None or (text.strip()[-1].isdigit() and float(text)):  # 500 or 0.5 would evict all
        raise StagelineError(
            f"{SIZE_VARIABLE}={text!r:.60} is not a size. Give one with a unit, such as 500GiB, or "
            "a share of the disk up to 100%."
        )
    return size


def cached_files() -> list[CachedFile]:
    """From the least recently used."""
    files: dict[str, CachedFile] = {}
    for folder in own_folders(cache_folder() / WEIGHTS, _FOLDER_NAME):
        with contextlib.suppress(FileNotFoundError):
            key, used_s = folder.name.partition(".")[0], folder.lstat().st_mtime
            _, folders, held, before_s = files.get(key, CachedFile(key, (), 0, 0))
            held += _data_bytes(folder)
            files[key] = CachedFile(key, (*folders, folder), held, max(used_s, before_s))
    return sorted(files.values(), key=lambda file: file.used_s)


def remove_unless_claimed(file: CachedFile) -> bool:
    """Whether it has gone. Raises OSError."""
    with claimed_keys() as claimed:
        if file.key in claimed:
            return False
        # Removing may take longer than a new claim waits, and its stage must then find nothing.
        leaving = []
        for folder in file.folders:
            with contextlib.suppress(FileNotFoundError):
                leaving.append(folder.rename(folder.with_name(f"{file.key}.{os.urandom(8).hex()}")))
        for folder in leaving:
            remove_folder(folder)
        forget(NAMES, file.key)
        return True


def make_room(claim: Claim, coming_bytes: int) -> None:
    """For what a stage has yet to store. What is in use stays, even if it passes the limit."""
    limit = limit_bytes()
    with contextlib.suppress(OSError):  # then nothing goes, and a write says if the disk is full
        files = cached_files()
        idle = _idle(files, claim)
        excess = sum(file.held_bytes for file in files) + coming_bytes - limit
        lacking = coming_bytes * (1 + _SPARE_SHARE) - _disk_bytes()[1]
        if lacking <= sum(file.held_bytes for file in idle):  # else they would go in vain
            excess = max(excess, int(lacking))
        for file in idle:
            try:
                if excess > 0 and remove_unless_claimed(file):
                    excess -= file.held_bytes
            except TimeoutError:  # and so it would be for each
                break
            except OSError:
                continue
    claim.add()  # in case the disk was too full for it


def _idle(files: list[CachedFile], claim: Claim) -> list[CachedFile]:
    """The others are marked as used just now."""
    with claimed_keys() as claimed:
        in_use = claimed | claim.keys
    for file in (own for own in files if own.key in in_use):
        with contextlib.suppress(OSError):
            os.utime(file.folders[0])
    return [file for file in files if file.key not in in_use]


def _data_bytes(folder: Path) -> int:
    """On the disk, since the file is sparse."""
    try:
        return 512 * (folder / "data").lstat().st_blocks
    except FileNotFoundError:
        return 0


def _disk_bytes() -> tuple[int, int]:
    """Its size, and what is free. The cache's folder need not be there yet."""
    for folder in (cache_folder() / WEIGHTS).parents:
        with contextlib.suppress(OSError):
            usage = shutil.disk_usage(folder)
            if usage.total:  # some network file systems tell nothing
                return usage.total, usage.free
            break
    return 1 << 62, 1 << 62
