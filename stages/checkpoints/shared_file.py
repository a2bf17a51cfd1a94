"""A weights file as any node can find it: its own copy, the Hub, or the coordinator's."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.files import Files
from stages.checkpoints.hub_file import HubFile
from stages.checkpoints.range_cache import Piece, RangeCache, read_piece
from stages.checkpoints.source import ModelSource
from stages.checkpoints.tensor import Extent, Tensor, unreadable
from stages.errors import StagelineError

_SAMPLE_BYTES = 256
_MOST_SAMPLES = 1024
_CONNECTIONS = 4


@dataclass(frozen=True)
class SharedFile:
    path: str  # as the coordinator's tensors name it
    size: int
    hub: HubFile | None = None
    # For a local file: some bytes of each tensor tell it from another under the same name.
    samples: tuple[int, ...] = ()
    digest: str = ""
    modified_ns: int = 0

    @property
    def cache(self) -> RangeCache:
        return self.hub.cache if self.hub else RangeCache(f"{self.digest}-{self.modified_ns}")

    def own_copy(self) -> Path | None:
        """This node's whole copy of the file, if it has one."""
        if self.hub is not None:
            return self.hub.downloaded()
        if not os.access(self.path, os.R_OK):
            return None
        if _digest(self.path, self.samples) != self.digest:
            raise StagelineError(
                f"{self.path} is not the same file as the coordinator's. Copy that one over it, "
                "or delete it and the coordinator will send what is needed."
            )
        return Path(self.path)

    def route(self) -> str:
        """How this node gets the bytes that it lacks: "own copy", "Hub" or "coordinator"."""
        if self.own_copy():
            return "own copy"
        try:
            return "Hub" if self.hub and self.hub.request((0, 1), False) else "coordinator"
        except StagelineError:
            return "coordinator"

    def read(self, piece: Piece) -> bytes:
        """For the coordinator, which always has a way."""
        whole = self.hub.downloaded() if self.hub else self.path
        if self.hub and whole is None:
            return self.hub.request(piece)[0]
        try:
            data = read_piece(str(whole), piece)
        except OSError as error:
            raise unreadable(whole, error) from None
        if len(data) != piece[1] - piece[0]:
            raise StagelineError(f"{whole} changed while it was being read. Start again.")
        return data


def share_files(source: ModelSource) -> list[SharedFile]:
    files = []
    for path, extents in _by_path(source.checkpoint.tensors.values()).items():
        if not os.path.isabs(path):  # random weights
            continue
        status = os.stat(path)
        if hub := source.files.on_hub(path):
            files.append(SharedFile(path, status.st_size, hub))
            continue
        middles = sorted((extent.start + extent.stop) // 2 for extent in extents)
        samples = (0, *middles[:: len(middles) // _MOST_SAMPLES + 1])
        digest = _digest(path, samples)
        files.append(SharedFile(path, status.st_size, None, samples, digest, status.st_mtime_ns))
    return files


class StageFiles:
    """The bytes that one stage needs, on that stage's node."""

    def __init__(self, checkpoint: Checkpoint, layers: range, files: Sequence[SharedFile]) -> None:
        self._checkpoint, self._files = checkpoint, files
        self._paths: dict[str, str] = {}
        self.missing: list[tuple[int, Piece]] = []  # with the index of its file
        own = _by_path(checkpoint.tensors_of(layers).values())
        for index, file in enumerate(files):
            if file.path not in own:
                continue
            whole = file.own_copy()
            self._paths[file.path] = str(whole or file.cache.path)
            if whole is None:
                wanted = [(extent.start, extent.stop) for extent in own[file.path]]
                self.missing += [(index, piece) for piece in file.cache.missing(wanted)]

    def fetch_from_hub(self, on_bytes: Callable[[int], None]) -> None:
        """Whatever is still `missing` afterwards must come from the coordinator."""

        def fetch(item: tuple[int, Piece]) -> int:
            hub = self._files[item[0]].hub
            assert hub is not None
            return self.store(*item, hub.request(item[1])[0])

        if self.missing and self._files[self.missing[0][0]].route() == "Hub":
            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                for count in pool.map(fetch, self.missing):
                    on_bytes(count)
            self.missing = []

    def store(self, index: int, piece: Piece, data: bytes) -> int:
        self._files[index].cache.store(piece[0], data, self._files[index].size)
        return len(data)

    def checkpoint(self) -> Checkpoint:
        """With this node's paths."""
        return _moved(self._checkpoint, self._paths)


def download_whole(checkpoint: Checkpoint, files: Files) -> Checkpoint:
    """Put the weights in the Hugging Face cache, which other programs on this machine share."""
    on_hub = {path: files.on_hub(path) for path in _by_path(checkpoint.tensors.values())}
    return _moved(checkpoint, {p: str(files.fetch(hub.name)) for p, hub in on_hub.items() if hub})


def _moved(checkpoint: Checkpoint, paths: Mapping[str, str]) -> Checkpoint:
    moved = {name: tensor.moved(paths) for name, tensor in checkpoint.tensors.items()}
    return Checkpoint(checkpoint.spec, moved)


def _by_path(tensors: Iterable[Tensor]) -> Mapping[str, list[Extent]]:
    groups: dict[str, list[Extent]] = {}
    for tensor in tensors:
        for extent in tensor.extents:
            groups.setdefault(extent.path, []).append(extent)
    return groups


def _digest(path: str, samples: Sequence[int]) -> str:
    try:
        digest = hashlib.sha256(str(os.path.getsize(path)).encode())
        for at in samples:
            digest.update(read_piece(path, (at, at + _SAMPLE_BYTES)))
    except OSError as error:
        raise unreadable(path, error) from None
    return digest.hexdigest()[:32]
