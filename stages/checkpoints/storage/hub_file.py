"""One file of a Hub repository, read by byte ranges."""

import hashlib
import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stages.checkpoints.storage.range_cache import Piece, RangeCache
from stages.errors import StagelineError, first_line

_TIMEOUT_S = 30
_TRIES = 5
_LONGEST_WAIT_S = 310  # the Hub counts requests over five minutes

logger = logging.getLogger("stageline")


class NoRangesError(StagelineError):
    """The server ignores requests for part of a file."""


@dataclass(frozen=True)
class HubFile:
    """It travels to the nodes, so that they need neither a token nor an endpoint of their own."""

    repo_id: str
    commit: str
    name: str
    url: str
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)  # with any token
    sha256: str | None = None
    twin_commit: str | None = None  # one with the same file, which may have a cache in its name
    # Where the Hub last sent us. Going straight there spares its limit on requests.
    _redirects: list[str] = field(default_factory=list, repr=False, compare=False)

    def open_cache(self) -> RangeCache:
        """It is named by the file's hash, so it serves every commit. Failing that, by this one."""
        commits = filter(None, (self.commit, self.twin_commit))
        by_commit = [RangeCache(key_of(self.repo_id, commit, self.name)) for commit in commits]
        if self.sha256 is None:
            return by_commit[0]
        cache = RangeCache(f"sha256-{self.sha256}")
        for other in by_commit:
            cache.take_over(other)
        return cache

    def downloaded(self) -> Path | None:
        """The whole file, if this node's Hugging Face cache has it from any commit."""
        if whole := cached_file(self.repo_id, self.commit, self.name):
            return whole
        blob = repo_folder(self.repo_id) / "blobs" / str(self.sha256)
        return blob.absolute() if os.path.isfile(blob) else None

    def ensure(self, start: int, stop: int, is_patient: bool = True) -> None:
        """Have these bytes in the cache, or as many of them as the file has."""
        cache = self.open_cache()
        if cache.size is None:
            cache.store(0, *self.request((0, 8), is_patient))
        for piece in cache.missing([(start, min(stop, cache.size or 0))]):
            cache.store(piece[0], *self.request(piece, is_patient))

    def request(self, piece: Piece, is_patient: bool = True) -> tuple[bytes, int]:
        """The bytes, and the size of the whole file."""
        wait_s, redirects = 0, self._redirects
        for attempt in range(_TRIES if is_patient else 1):
            time.sleep(wait_s)
            wait_s, url = attempt, (redirects[:1] or [self.url])[0]
            try:
                answer, data = self._get(url, piece, _TIMEOUT_S if is_patient else 3)
            except Exception as error:
                token = self.headers.get("authorization", "\0").removeprefix("Bearer ")
                reason, redirects[:] = first_line(error).replace(token, "***"), []
                continue
            size = answer.headers.get("Content-Range", "").rpartition("/")[2]
            if size.isdecimal() and len(data) == min(piece[1], int(size)) - piece[0]:
                is_elsewhere = urlsplit(str(answer.url)).netloc != urlsplit(self.url).netloc
                redirects[:] = [str(answer.url)] * is_elsewhere
                return data, int(size)
            reason, redirects[:] = f"it answered {answer.status_code}", []  # redirects expire
            if answer.status_code == 200:
                raise NoRangesError(f"{self.url} is not served in parts. Give a local path.")
            if answer.status_code in (401, 403) and url == self.url:
                raise gated(self.repo_id)
            if answer.status_code == 429 and is_patient:
                hint = f"t={answer.headers.get('Retry-After')} {answer.headers.get('RateLimit')}"
                wait_s = min(int([*re.findall(r"\bt=(\d+)", hint), 60][0]), _LONGEST_WAIT_S)
                logger.warning("The Hub asks for a pause of %d s.", wait_s)
        raise StagelineError(
            f"Cannot read {self.repo_id}/{self.name} from the Hub: {reason}. "
            "Check the connection, or download the model and give its path."
        )

    def _get(self, url: str, piece: Piece, timeout_s: float) -> tuple[Any, bytes]:
        """The body is read only if it is a part, since the whole file may not fit in memory."""
        from huggingface_hub import get_session

        headers = {k: v for k, v in self.headers.items() if url == self.url or k != "authorization"}
        headers |= {"Range": f"bytes={piece[0]}-{piece[1] - 1}", "Accept-Encoding": "identity"}
        with get_session().stream("GET", url, headers=headers, timeout=timeout_s) as answer:
            return answer, answer.read() if answer.status_code == 206 else b""


def key_of(repo_id: str, commit: str, name: str = "") -> str:
    """Names a commit, or one file of it, in a node's caches."""
    return hashlib.sha256(f"{repo_id}@{commit}/{name}".encode()).hexdigest()[:32]


def cached_file(repo_id: str, commit: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(repo_id, name, revision=commit)
    return Path(path).absolute() if isinstance(path, str) else None


def repo_folder(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def gated(repo_id: str) -> StagelineError:
    return StagelineError(
        f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
