"""Where API keys come from."""

import os
import re
from pathlib import Path

from stages.checkpoints.storage.small_files import read_text
from stages.errors import StagelineError

KEY_VARIABLE = "STAGELINE_API_KEY"


def read_api_key(flag: str | None) -> str | None:
    if flag is not None:
        return _checked(flag, "--api-key")
    key = os.environ.get(KEY_VARIABLE)
    return None if key is None else _checked(key, KEY_VARIABLE)


def read_key_file(path: str) -> tuple[str, ...]:
    """One key to a line. A file with none is refused."""
    lines = [*filter(str.strip, read_text(Path(path)).splitlines())] or [""]
    return tuple(dict.fromkeys(_checked(line, path) for line in lines))


def _checked(key: str, source: str) -> str:
    """An empty key is refused, because it is more often a slip than a wish for none."""
    if not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise StagelineError(
            f"The API key is empty, or has spaces or characters outside ASCII. Correct {source}, "
            "or leave it out."
        )
    return key
