"""A model's files, in a folder or on the Hugging Face Hub."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from stages.checkpoints.config.fields import Fields
from stages.checkpoints.storage.digests import Stamp, settled_stamp
from stages.checkpoints.storage.hub_file import HubFile
from stages.checkpoints.storage.small_files import read_json
from stages.errors import StagelineError, unreadable

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin", ".json", ".model")

Ensure = Callable[[int, int], None]  # makes a file's bytes from start to stop readable


def already_there(start: int, stop: int) -> None:
    """The Ensure of a whole file."""


class Files(Protocol):
    label: str  # for messages
    names: list[str]
    stamps: dict[str, Stamp]  # of local files, by path, from before each was first read

    @property
    def commit(self) -> str | None:
        """On the Hub."""

    def fetch(self, name: str) -> Path:
        """The absolute path of one of `names`, downloaded if need be."""

    def peek(self, name: str) -> tuple[Path, Ensure]:
        """Like `fetch`, but a byte may be read only after the function has been asked for it."""

    def on_hub(self, path: str) -> HubFile | None:
        """Where a path that was given out comes from."""


class Folder:
    commit = None

    def __init__(self, path: Path) -> None:
        self.label, self._path = str(path), path.absolute()
        self.stamps: dict[str, Stamp] = {}
        try:
            self.names = sorted(child.name for child in path.iterdir() if not child.is_dir())
        except OSError as error:
            raise unreadable(path, error) from None

    def fetch(self, name: str) -> Path:
        path = self._path / name
        with contextlib.suppress(StagelineError):  # reading it will say why
            self.stamps.setdefault(str(path), settled_stamp(path))
        return path

    def peek(self, name: str) -> tuple[Path, Ensure]:
        return self.fetch(name), already_there

    def on_hub(self, path: str) -> None:
        return None


def locate(name: str, revision: str | None) -> tuple[Files, str | None, str | None]:
    """Find a folder, a file or a Hub id.

    With the files come the one that was named and the tag after a colon, if any.
    """
    place, _, tag = name.partition(":")
    try:
        path, tagged = Path(os.path.expanduser(name)), Path(os.path.expanduser(place))
        if name and path.is_dir():
            return Folder(path), None, None
        if path.is_file():
            return Folder(path.parent), path.name, None
        if place and tag and tagged.is_dir():
            return Folder(tagged), None, tag
    except OSError as error:
        raise unreadable(name[:200], error) from None
    if not _HUB_ID.fullmatch(place) or place.lower().endswith(_FILE_SUFFIXES):
        raise StagelineError(
            f"There is no file or folder {name!r}. Give an existing path, or a Hub id such as "
            "HuggingFaceTB/SmolLM2-360M-Instruct."
        )
    from stages.checkpoints.storage.hub import HubRepo

    repo = HubRepo(place, revision)
    return (repo, tag, None) if tag in repo.names else (repo, None, tag or None)


def current_commit(model: str, revision: str | None) -> str | None:
    """The commit that a Hub name means now, or None for a local model."""
    return locate(model, revision)[0].commit


def read_fields(files: Files, name: str) -> Fields:
    """The settings in a JSON file, or none if there is no such file."""
    values = read_json(files.fetch(name)) if name in files.names else {}
    return Fields(f"{files.label}/{name}", values)
