"""Files on the Hugging Face Hub. A model that is already downloaded needs no network."""

import contextlib
import os
import re
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers

from stages.caches import HUB, recall, remember
from stages.checkpoints.storage.claims import Claim
from stages.checkpoints.storage.digests import Stamp
from stages.checkpoints.storage.files import Ensure, already_there
from stages.checkpoints.storage.hub_commit import TIMEOUT_S, find_commit, pinned_commit
from stages.checkpoints.storage.hub_errors import explain, is_busy, when_not_busy
from stages.checkpoints.storage.hub_file import (
    HubFile,
    NoRangesError,
    cached_file,
    key_of,
    repo_folder,
)
from stages.checkpoints.storage.hub_locks import waits_reported
from stages.errors import StagelineError

_SHA256 = re.compile(r"[0-9a-f]{64}")


class HubRepo:
    """One commit of a repository, whatever is pushed later."""

    def __init__(self, repo_id: str, revision: str | None) -> None:
        found = find_commit(repo_id, revision)
        self.label, self.names, self._failure = repo_id, found.names, found.failure
        self.commit = found.id
        # A Hub that was only busy is still waited for, if the cache lacks a file.
        self._is_away = found.failure is not None and not is_busy(found.failure)
        self.stamps: dict[str, Stamp] = {}
        self._given: dict[str, HubFile] = {}
        self._claim = Claim()  # on the headers in the weight cache

    def fetch(self, name: str) -> Path:
        if whole := cached_file(self.label, self.commit, name):
            return whole
        if self._failure and self._is_away:
            raise self._refusal(name, self._failure)
        try:
            with waits_reported(f"{name} of {self.label}"):
                path = when_not_busy(
                    lambda: huggingface_hub.hf_hub_download(self.label, name, revision=self.commit)
                )
        except Exception as error:
            raise self._refusal(name, error) from None
        return Path(path).absolute()

    def peek(self, name: str) -> tuple[Path, Ensure]:
        file = self._file(name)
        if not file.downloaded():
            with contextlib.suppress(NoRangesError):  # some mirrors send only whole files
                ensure = partial(file.ensure, is_patient=not self._is_away)
                self._claim.add(file.cache_keys)
                ensure(0, 64)
                cache = file.open_cache()
                cache.note_use(file.model_name)
                self._given[str(cache.path)] = file
                return cache.path, ensure
        whole = self.fetch(name)
        self._given[str(whole)] = file
        return whole, already_there

    def on_hub(self, path: str) -> HubFile | None:
        return self._given.get(path)

    def _refusal(self, name: str, error: Exception) -> StagelineError:
        """An update that was cut short leaves the name on a commit that is not all there."""
        commits = sorted(path.name for path in repo_folder(self.label).glob("snapshots/*"))
        having = [commit for commit in commits if cached_file(self.label, commit, name)]
        other = f" Or set revision to a cached commit: {', '.join(having[:3])}." if having else ""
        return StagelineError(f"{explain(self.label, error, f'download {name} of')}{other}")

    def _file(self, name: str) -> HubFile:
        url = huggingface_hub.hf_hub_url(self.label, name, revision=self.commit)
        sha256, pinned = self._sha256(self.commit, name), pinned_commit(self.label)
        twin = None
        if sha256 and pinned and name in pinned.names and self._sha256(pinned.id, name) == sha256:
            twin = pinned.id
        return HubFile(self.label, self.commit, name, url, build_hf_headers(), sha256, twin)

    def _sha256(self, commit: str, name: str) -> str | None:
        """The Hub's own hash of a file. Some mirrors give none."""
        key, whole = key_of(self.label, commit, name), cached_file(self.label, commit, name)
        etag = Path(os.readlink(whole)).name if whole and whole.is_symlink() else recall(HUB, key)
        if etag is None and not self._failure:
            url = huggingface_hub.hf_hub_url(self.label, name, revision=commit)
            ask = partial(huggingface_hub.get_hf_file_metadata, url, timeout=TIMEOUT_S)
            try:
                etag = when_not_busy(ask).etag or ""
            except (errors.RevisionNotFoundError, errors.RemoteEntryNotFoundError):
                etag = ""
            except Exception as error:
                if is_busy(error) and not whole:  # its time is up, and reading would wait again
                    raise self._refusal(name, error) from None
                return None  # reading the file will say why, if it matters
            remember(HUB, key, etag)
        return etag if _SHA256.fullmatch(str(etag)) else None
