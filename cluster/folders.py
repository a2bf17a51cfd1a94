"""Private folders for sockets."""

import os
import tempfile

_LONGEST_TEMP_PATH = 14  # Ray's socket paths add about 92 bytes, and the limit is 107
PARENT = "STAGELINE_SOCKETS"  # a folder that is removed even if this process is killed


def private_folder() -> str:
    """A new folder that only this user can enter, with a path short enough for sockets."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    return tempfile.mkdtemp(
        prefix="sl-", dir=os.environ.get(PARENT) or (None if is_short else "/tmp")
    )
