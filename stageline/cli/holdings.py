"""What this node holds for each model: weights in its cache, and KV in a store's folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stages.caches import (
    NAMES,
    WEIGHTS,
    cache_folder,
    is_own_folder,
    own_folders,
    recall,
    remove_folder,
)
from stages.checkpoints.storage.claims import claimed_keys
from stages.checkpoints.storage.eviction import CachedFile, cached_files, remove_unless_claimed
from stages.errors import StagelineError
from stages.store.disk import FORMAT, MODEL_FOLDER, stored_files


@dataclass
class Holding:
    kind: str  # "weights" or "kv"
    model: str  # its name, or failing that its folder's
    held_bytes: int = 0
    used_s: float = 0  # since 1970
    is_in_use: bool = False  # known only of weights
    parts: list[CachedFile | Path] = field(default_factory=list)

    def add(self, part: CachedFile | Path, held_bytes: int, used_s: float) -> None:
        self.parts.append(part)
        self.held_bytes, self.used_s = self.held_bytes + held_bytes, max(self.used_s, used_s)

    def clear(self) -> bool:
        """Whether all of it has gone. Weights that are in use stay."""
        has_gone = True
        try:
            for part in self.parts:
                if isinstance(part, Path):
                    remove_folder(part)
                else:
                    has_gone &= remove_unless_claimed(part)
        except OSError as error:
            raise _unusable(error.filename or self.model, error) from None
        return has_gone


def weights_root() -> Path:
    return cache_folder() / WEIGHTS


def held_weights() -> list[Holding]:
    found: dict[str, Holding] = {}
    try:
        if not (_is_there(weights_root()) and (files := cached_files())):
            return []
    except OSError as error:
        raise _unusable(weights_root(), error) from None
    in_use = _keys_in_use()
    for file in files:
        holding = _holding_of(found, "weights", file.key)
        holding.add(file, file.held_bytes, file.used_s)
        holding.is_in_use |= file.key in in_use
    return [*found.values()]


def held_kv(folder: Path) -> list[Holding]:
    found: dict[str, Holding] = {}
    try:
        for model, held_bytes, used_s in _kv_folders(folder):
            _holding_of(found, "kv", model.name).add(model, held_bytes, used_s)
    except OSError as error:
        raise _unusable(folder, error) from None
    return [*found.values()]


def _kv_folders(folder: Path) -> Iterator[tuple[Path, int, float]]:
    """Each with its bytes and its last use. One whose pages have all gone is left out."""
    if not _is_there(root := folder / FORMAT):
        return
    sums: dict[str, tuple[int, float]] = {}
    for used_ns, size, path in stored_files(folder):  # the newest comes last
        name = path.removeprefix(f"{root}{os.sep}").partition(os.sep)[0]
        sums[name] = (sums.get(name, (0, 0))[0] + size, used_ns / 1e9)
    for model in own_folders(root, MODEL_FOLDER):
        if model.name in sums:
            yield model, *sums[model.name]


def _holding_of(found: dict[str, Holding], kind: str, key: str) -> Holding:
    name = recall(NAMES, key)
    name = name if name and isinstance(name, str) else key
    return found.setdefault(name, Holding(kind, name))


def _keys_in_use() -> set[str]:
    try:
        with claimed_keys() as keys:
            return keys
    except OSError:  # it can still be listed, and clearing it will say what is wrong
        return set()


def _is_there(root: Path) -> bool:
    if not os.path.lexists(root):
        return False
    if not is_own_folder(root):
        raise StagelineError(
            f"{root} is a link, a file or another user's, so it is left alone. Name the folder "
            "that really holds it, and run as its owner."
        )
    return True


def _unusable(path: object, error: OSError) -> StagelineError:
    return StagelineError(
        f"Cannot use {path}: {error.strerror}. Check its permissions, or delete it yourself while "
        "no stage is starting."
    )
