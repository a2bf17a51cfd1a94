"""The bytes that one stage needs, on that stage's node."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.storage.claims import Claim
from stages.checkpoints.storage.digests import Stamp, check_unchanged
from stages.checkpoints.storage.eviction import make_room
from stages.checkpoints.storage.range_cache import Piece, RangeCache, joined, read_piece
from stages.checkpoints.storage.shared_file import SharedFile, Wanted
from stages.errors import StagelineError
from stages.tensors.tensor import pieces_by_path

_CONNECTIONS = 4
_ROOM_EVERY_BYTES = 1 << 30  # since other stages fill the same cache meanwhile


class StageFiles:
    """While it lasts, nothing of its model leaves the node's cache."""

    def __init__(self, checkpoint: Checkpoint, layers: range, files: Sequence[SharedFile]) -> None:
        self._checkpoint, self._files = checkpoint, files
        self._claim = Claim()
        self._paths: dict[str, str] = {}
        self._table_caches: dict[str, RangeCache] = {}
        self._copies: list[tuple[Path, Stamp]] = []
        self._cached: list[tuple[RangeCache, list[Piece]]] = []
        self._targets: dict[tuple[int, Piece], RangeCache] = {}
        self.missing: list[tuple[int, Wanted]] = []  # with the index of its file
        self.differing: list[str] = []  # this node's own files that are not the coordinator's
        own, names = checkpoint.tensors_of(layers), checkpoint.spec.tables
        loaded = pieces_by_path(tensor for name, tensor in own.items() if name not in names)
        tables = pieces_by_path(tensor for name, tensor in own.items() if name in names)
        for index, file in enumerate(files):
            if not (pieces := loaded.get(file.path, []) + tables.get(file.path, [])):
                continue
            if copy := file.checked_copy(pieces):
                self._copies.append(copy)
                self._paths[file.path] = str(copy[0])
                continue
            if not file.hub and os.path.exists(file.path):
                self.differing.append(file.path)
            if not self._claim.keys:  # the other files too, for stages that are about to start
                self._claim.add(key for each in files for key in each.cache_keys)
            cache = file.open_cache()
            cache.note_use(file.model_name)
            self._paths[file.path] = str(cache.path)
            self._want(index, cache, loaded.get(file.path, []))
            if file.path in tables:
                apart = self._table_caches[file.path] = cache.for_tables(tables[file.path])
                self._want(index, apart, tables[file.path])
        self._coming_bytes = sum(stop - start for _, ((start, stop), _) in self.missing)
        self._make_room()

    def _make_room(self) -> None:
        self._unchecked_bytes = 0
        if self._cached:
            make_room(self._claim, self._coming_bytes)

    def _note_stored(self, count: int) -> None:
        self._coming_bytes -= count
        self._unchecked_bytes += count
        if self._unchecked_bytes >= _ROOM_EVERY_BYTES or not self._coming_bytes:
            self._make_room()

    def _want(self, index: int, cache: RangeCache, wanted: list[Piece]) -> None:
        file = self._files[index]
        cache.drop_if_truncated(file.size)
        pieces = cache.missing(wanted)
        self._cached.append((cache, wanted))
        may_hold = not file.hub and cache.size == file.size
        for piece in joined(pieces) if file.hub else pieces:
            self._targets[index, piece] = cache
            self.missing.append((index, _offer(cache, piece) if may_hold else Wanted(piece)))

    def fetch_from_hub(self, on_bytes: Callable[[int], None]) -> None:
        """Whatever is still `missing` afterwards must come from the coordinator."""
        has_failed = threading.Event()  # or each connection would wait as long for its next run

        def fetch(item: tuple[int, Wanted]) -> int:
            index, (run, _) = item
            hub = self._files[index].hub
            assert hub is not None
            if has_failed.is_set():
                return 0
            try:
                for start, data, size in hub.stream(run):
                    self._targets[index, run].store(start, data, size)
            except Exception:
                has_failed.set()
                raise
            return run[1] - run[0]

        if self.missing and self._files[self.missing[0][0]].route() == "Hub":
            with ThreadPoolExecutor(_CONNECTIONS) as pool:
                for count in pool.map(fetch, self.missing):
                    self._note_stored(count)
                    on_bytes(count)
            self.missing = []

    def store(self, index: int, wanted: Wanted, data: bytes | None) -> int:
        """`data` is what `SharedFile.read` gave. Returns the piece's length."""
        (start, stop), cache = wanted.piece, self._targets[index, wanted.piece]
        if data is None:
            cache.mark(wanted.piece)
        else:
            cache.store(start, data, self._files[index].size)
        self._note_stored(stop - start)
        return stop - start

    def checkpoint(self) -> Checkpoint:
        """With this node's paths. Call it once all that was missing has been stored."""
        self._check_cached()
        self._copies += [(cache.path, cache.seal()) for cache in self._table_caches.values()]
        paths = self._paths | {path: str(cache.path) for path, cache in self._table_caches.items()}
        original, moved = self._checkpoint, self._checkpoint.moved(self._paths)
        tables = {name: original.tensors[name].moved(paths) for name in original.spec.tables}
        return replace(moved, tensors={**moved.tensors, **tables})

    def check_unchanged(self) -> None:
        """After loading. If it raises, what was loaded must not be used."""
        self._check_cached()
        for copy in self._copies:
            check_unchanged(*copy)

    def _check_cached(self) -> None:
        """A cache that is cleared and then written again has zeros where its pieces were."""
        for cache, wanted in self._cached:
            if cache.missing(wanted):
                raise StagelineError(
                    f"{cache.path.parent} was cleared while a stage was loading from it. Start "
                    "again, and it will be fetched anew."
                )


def _offer(cache: RangeCache, piece: Piece) -> Wanted:
    return Wanted(piece, xxh3_128_hexdigest(read_piece(cache.path, piece)))
