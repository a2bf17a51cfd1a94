"""Says when a download waits for another process's, which huggingface_hub does without limit.

The wait is right, since the other may be fetching a large file. But it may also be frozen, and the
library mentions the wait only at a level that is not shown.
"""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar

from huggingface_hub.utils import WeakFileLock

logger = logging.getLogger("stageline")

_theirs = logging.getLogger(WeakFileLock.__module__)
_unreported: ContextVar[str | None] = ContextVar("unreported", default=None)


@contextlib.contextmanager
def waits_reported(file: str) -> Iterator[None]:
    """Once for this file. The rest of the program sees the library's messages as before."""
    if not _theirs.level:
        _theirs.addFilter(_is_shown)
        _theirs.setLevel(logging.INFO)
    previous = _unreported.set(file)
    try:
        yield
    finally:
        _unreported.reset(previous)


def _is_shown(record: logging.LogRecord) -> bool:
    if (file := _unreported.get()) and "waiting" in record.getMessage():
        _unreported.set(None)
        logger.warning(
            "Waiting for another process to download %s. If it is frozen, resume or end it.",
            file,
        )
    return _theirs.parent is None or _theirs.parent.isEnabledFor(record.levelno)
