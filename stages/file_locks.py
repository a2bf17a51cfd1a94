"""Locks on files, which end with their process. A holder may be frozen, so no wait is endless."""

import errno
import fcntl
import time

_NAP_S = 0.01


def lock(descriptor: int, timeout_s: float) -> None:
    """Raises TimeoutError while another has it, and other OSErrors where there are no locks."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline_s:
                raise TimeoutError(errno.ETIMEDOUT, "another process keeps it locked") from None
        time.sleep(_NAP_S)
