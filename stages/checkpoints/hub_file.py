"""One file of a Hub repository, read by byte ranges."""

import hashlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from stages.checkpoints.range_cache import Piece, RangeCache
from stages.errors import StagelineError, first_line

_TIMEOUT_S = 30
_TRIES = 3


@dataclass(frozen=True)
class HubFile:
    """It travels to the nodes, so that they need neither a token nor an endpoint of their own."""

    repo_id: str
    commit: str
    name: str
    url: str
    token: str | None = field(repr=False)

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
        from huggingface_hub import get_session

        headers = {"Range": f"bytes={piece[0]}-{piece[1] - 1}", "Accept-Encoding": "identity"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        for attempt in range(_TRIES if is_patient else 1):
            time.sleep(attempt)
            try:
                timeout_s = _TIMEOUT_S if is_patient else 3
                answer = get_session().get(self.url, headers=headers, timeout=timeout_s)
            except Exception as error:  # whichever HTTP library this huggingface_hub uses
                reason = first_line(error).replace(self.token or "\0", "***")
                continue
            size = answer.headers.get("Content-Range", "").rpartition("/")[2]
            is_part = answer.status_code == 206 and size.isdecimal()
            if is_part and len(answer.content) == min(piece[1], int(size)) - piece[0]:
                return answer.content, int(size)
            if answer.status_code in (401, 403):
                raise gated(self.repo_id)
            reason = f"it answered {answer.status_code} to a request for a range of bytes"
        raise StagelineError(
            f"Cannot read {self.repo_id}/{self.name} from the Hub: {reason}. "
            "Check the connection, or download the model and give its path."
        )


def repo_folder(repo_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{repo_id.replace('/', '--')}"


def gated(repo_id: str) -> StagelineError:
    return StagelineError(
        f"{repo_id} is gated. Accept its terms at https://huggingface.co/{repo_id}, "
        "then run `hf auth login` or set HF_TOKEN."
    )
