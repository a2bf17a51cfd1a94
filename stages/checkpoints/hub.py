"""Files on the Hugging Face Hub. A model that is already downloaded needs no network."""

import contextlib
import json
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from stages.checkpoints.hub_file import HubFile, NoRangesError, gated, repo_folder
from stages.checkpoints.tensor import Ensure, already_there
from stages.errors import StagelineError, first_line
from stages.machine import remember

_TIMEOUT_S = 10


class HubRepo:
    """One commit of a repository.

    The default branch is looked up once and remembered. Naming a revision asks the Hub again.
    """

    def __init__(self, repo_id: str, revision: str | None) -> None:
        self.label = repo_id
        self._given: dict[str, HubFile] = {}
        self._folder = repo_folder(repo_id)
        self._memo = self._folder / "stageline-listing.json"
        known = self._recall() if revision is None else None
        self._commit, self.names = known or self._look_up(revision)

    def fetch(self, name: str) -> Path:
        if whole := self._file(name).downloaded():
            return whole
        try:
            path = huggingface_hub.hf_hub_download(self.label, name, revision=self._commit)
        except Exception as error:
            raise self._explain(error, f"download {name} of") from None
        return Path(path).absolute()

    def peek(self, name: str) -> tuple[Path, Ensure]:
        file = self._file(name)
        if not file.downloaded():
            with contextlib.suppress(NoRangesError):  # some mirrors send only whole files
                file.ensure(0, 64)
                self._given[str(file.cache.path)] = file
                return file.cache.path, file.ensure
        whole = self.fetch(name)
        self._given[str(whole)] = file
        return whole, already_there

    def on_hub(self, path: str) -> HubFile | None:
        return self._given.get(path)

    def _file(self, name: str) -> HubFile:
        url = huggingface_hub.hf_hub_url(self.label, name, revision=self._commit)
        return HubFile(self.label, self._commit, name, url, huggingface_hub.get_token())

    def _recall(self) -> tuple[str, list[str]] | None:
        try:
            listing = json.loads(self._memo.read_bytes())
            return listing["commit"], listing["files"]
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def _look_up(self, revision: str | None) -> tuple[str, list[str]]:
        try:
            info = huggingface_hub.model_info(self.label, revision=revision, timeout=_TIMEOUT_S)
        except Exception as error:
            if snapshot := self._downloaded_snapshot(revision):
                paths = (path for path in snapshot.rglob("*") if path.is_file())
                return snapshot.name, sorted(
                    path.relative_to(snapshot).as_posix() for path in paths
                )
            raise self._explain(error, "find") from None
        commit, names = str(info.sha), sorted(file.rfilename for file in info.siblings or [])
        if revision in (None, "main"):
            remember(self._memo, {"commit": commit, "files": names})
        return commit, names

    def _downloaded_snapshot(self, revision: str | None) -> Path | None:
        """What any program left in the cache, for when the Hub cannot be reached."""
        commit = revision or "main"
        with contextlib.suppress(OSError):
            commit = (self._folder / "refs" / commit).read_text().strip()
        snapshot = self._folder / "snapshots" / commit
        return snapshot if snapshot.is_dir() else None

    def _explain(self, error: Exception, action: str) -> StagelineError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return gated(self.label)
        if isinstance(error, errors.RevisionNotFoundError):
            return StagelineError(
                f"{self.label} has no such revision ({first_line(error)}). "
                "Give a branch, tag or commit that exists."
            )
        if status in (401, 403, 404):
            return StagelineError(
                f"Cannot {action} {self.label!r}: there is no such local path, and the Hub "
                f"answered {status}. Check the name, and set HF_TOKEN if the model is private."
            )
        return StagelineError(
            f"Cannot {action} {self.label!r} on the Hub: {first_line(error)}. "
            "Check the connection and the free disk space, or give a local path."
        )
