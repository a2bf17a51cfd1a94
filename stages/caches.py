"""What a node keeps between runs. Only its owner may enter or read any of it."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

WEIGHTS, SPEEDS, DIGESTS, HUB = STORES = ("weights-v1", "speeds-v1", "digests-v1", "hub-v1")


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stageline")
    return Path(os.environ.get("STAGELINE_CACHE") or usual).absolute()


def make_private_folder(folder: Path) -> None:
    """Make a folder inside the cache, and each one on the way to it."""
    if folder != cache_folder():
        make_private_folder(folder.parent)
    folder.mkdir(0o700, parents=True, exist_ok=True)


def close_to_others() -> None:
    """Version 0.1.0 left its stores open. The folder above them may be the user's, and stays."""
    for store in STORES:
        folder = cache_folder() / store
        with contextlib.suppress(OSError):
            if folder.stat().st_mode & 0o077:
                for path in (folder, *folder.rglob("*")):
                    if path == folder or not path.is_symlink():
                        path.chmod(path.stat().st_mode & 0o700)


def remember(store: str, key: str, values: object) -> None:
    """Keep a little JSON if the disk allows it. Another process never reads half of it."""
    folder = cache_folder() / store
    with contextlib.suppress(OSError):
        make_private_folder(folder)
        handle, draft = tempfile.mkstemp(dir=folder)
        with open(handle, "w") as file:
            json.dump(values, file)
        os.replace(draft, folder / key)


def recall(store: str, key: str) -> Any:
    """What was remembered, or None."""
    try:
        return json.loads((cache_folder() / store / key).read_bytes())
    except (OSError, ValueError):
        return None
