"""A model's weights files, as the coordinator knows them."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.source import ModelSource
from stages.checkpoints.storage.digests import (
    BLOCK_BYTES,
    check_unchanged,
    hash_blocks,
    join_hashes,
    remembered_hashes,
    settled_stamp,
)
from stages.checkpoints.storage.shared_file import SharedFile, weights_changed
from stages.errors import describe_bytes
from stages.tensors.tensor import pieces_by_path

logger = logging.getLogger("stageline")

_NOTICEABLE_BYTES = 4 << 30


class ModelFiles:
    def __init__(self, source: ModelSource, loaded: Checkpoint | None = None) -> None:
        """`loaded` may have a multi-token head. Files with nothing else do not identify it."""
        self._files = source.files
        own = pieces_by_path(source.checkpoint.tensors.values())
        paths = own | pieces_by_path(loaded.tensors.values()) if loaded and loaded.spec.mtp else own
        self._num_own = sum(map(os.path.isabs, own))
        # A site holds this very list, and so sends each stage what is known by then.
        self.shared = [self._share(path) for path in paths if os.path.isabs(path)]  # not random
        self._on_hub = [file.hub for file in self.shared[: self._num_own] if file.hub]
        self._downloads: dict[str, str] = {}
        self.model_name = self.shared[0].model_name if self.shared else source.files.label

    def download_whole(self, checkpoint: Checkpoint) -> Checkpoint:
        """Put the weights in the Hugging Face cache, which other programs on this machine share.

        From then on they are local files like any other.
        """
        for index, file in enumerate(self.shared):
            if file.hub and (index < self._num_own or checkpoint.spec.mtp):
                self._downloads[file.path] = path = str(self._files.fetch(file.hub.name))
                self.shared[index] = self._local(path)
        return checkpoint.moved(self._downloads)

    def hash_now(self) -> None:
        """For stages on other nodes, which need the hashes before they load."""
        unread = sum(
            max(0, file.size - BLOCK_BYTES * len(remembered_hashes(file.path, file.stamp)))
            for file in self.shared
            if file.stamp
        )
        if unread > _NOTICEABLE_BYTES:
            logger.warning("Hashing %s of weights, which is done once.", describe_bytes(unread))
        self._hash(threading.Event())

    @contextlib.contextmanager
    def hashing(self) -> Iterator[None]:
        """Hash while stages on this machine load, so that the disk is read once for both."""
        cancelled = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            try:
                done = pool.submit(self._hash, cancelled)
                yield
                done.result()
            finally:
                cancelled.set()
        for file in self.shared:
            if file.stamp:
                check_unchanged(file.path, file.stamp)

    def check_available(self) -> None:
        """Raises unless the coordinator could still send any of the bytes that it began with."""
        for file in self.shared:
            if not (file.hub or file.checked_copy([(0, file.size)])):
                raise weights_changed(file.path)

    def identities(self) -> dict[str, list[str]]:
        """For each way in which every file is known, what each one is. Call it after hashing."""
        ways, own = {}, self.shared[: self._num_own]
        if all(file.stamp for file in own):
            ways["xxh3"] = [join_hashes(file.hashes) for file in own]
        if self._on_hub and all(hub.sha256 for hub in self._on_hub):
            ways["sha256"] = [str(hub.sha256) for hub in self._on_hub]
        return ways or {"commit": [f"{hub.commit}/{hub.name}" for hub in self._on_hub]}

    def _share(self, path: str) -> SharedFile:
        hub = self._files.on_hub(path)
        return SharedFile(path, os.path.getsize(path), hub) if hub else self._local(path)

    def _local(self, path: str) -> SharedFile:
        stamp = self._files.stamps.get(path) or settled_stamp(path)
        return SharedFile(path, stamp.size, stamp=stamp)

    def _hash(self, cancelled: threading.Event) -> None:
        for index, file in enumerate(self.shared):
            if file.stamp and not file.hashes:
                hashes = hash_blocks(file.path, file.stamp, file.stamp.blocks, cancelled)
                self.shared[index] = replace(file, hashes=tuple(hashes))
