"""One file of a Hub repository, read by byte ranges."""

import hashlib
import logging
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from stages.checkpoints.range_cache import Piece, RangeCache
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
    token: str | None = field(repr=False)
    # Where the Hub last sent us. Going straight there spares its limit on requests.
    _redirects: list[str] = field(default_factory=list, repr=False, compare=False)

    @property
    def cache(self) -> RangeCache:
        name = f"{self.repo_id}@{self.commit}/{self.name}"
        return RangeCache(hashlib.sha256(name.encode()).hexdigest()[:32])

    def downloaded(self) -> Path | None:
        """The whole file, if this node's Hugging Face cache has it."""
        path = repo_folder(self.repo_id) / "snapshots" / self.commit / self.name
        return path.absolute() if path.is_file() else None

    def ensure(self, start: int, stop: int) -> None:
        """Have these bytes in the cache, or as many of them as the file has."""
        cache = self.cache
        if cache.size is None:
            cache.store(0, *self.request((0, 8)))
        for piece in cache.missing([(start, min(stop, cache.size or 0))]):
            cache.store(piece[0], *self.request(piece))

    def request(self, piece: Piece, is_patient: bool = True) -> tuple[bytes, int]:
        """The bytes, and the size of the whole file."""
        wait_s, redirects = 0, self._redirects
        for attempt in range(_TRIES if is_patient else 1):
            time.sleep(wait_s)
            wait_s, url = attempt, (redirects[:1] or [self.url])[0]
            try:
                answer, data = self._get(url, piece, _TIMEOUT_S if is_patient else 3)
            except Exception as error:  # whichever HTTP library this huggingface_hub uses
                reason, redirects[:] = first_line(error).replace(self.token or "\0", "***"), []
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

        headers = {"Range": f"bytes={piece[0]}-{piece[1] - 1}", "Accept-Encoding": "identity"}
        if self.token and url == self.url:
            headers["Authorization"] = f"Bearer {self.token}"
        session: Any = get_session()
        if callable(session.stream):  # httpx; older versions of the library use requests
            with session.stream("GET", url, headers=headers, timeout=timeout_s) as answer:
                return answer, answer.read() if answer.status_code == 206 else b""
        with session.get(url, headers=headers, timeout=timeout_s, stream=True) as answer:
            return answer, answer.content if answer.status_code == 206 else b""


def repo_folder(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def gated(repo_id: str) -> StagelineError:
    return StagelineError(
        f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
