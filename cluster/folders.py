"""Private folders for sockets."""

import os
import tempfile

from stages.errors import StagelineError

# Names the folder that they are made in. A local Ray's actors are given one that is removed even
# if they are killed.
PARENT = "STAGELINE_SOCKETS"
_LONGEST_SOCKET_PATH = 107
_NAME_BYTES = len("/sl-12345678")
_LONGEST_TEMP_PATH = 14  # leaves room for every socket that Ray may make


def private_folder(num_spare_bytes: int) -> str:
    """A new folder that only this user can enter. Its sockets' paths may add so many bytes."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
    default = tempfile.gettempdir() if is_short else "/tmp"
    parent = os.path.abspath(os.environ.get(PARENT) or default)
    longest = _LONGEST_SOCKET_PATH - _NAME_BYTES - num_spare_bytes
    problem = "its path is too long"
    if len(os.fsencode(parent)) <= longest:
        try:
            return tempfile.mkdtemp(prefix="sl-", dir=parent)
        except OSError as error:
            problem = str(error.strerror).lower()
    raise StagelineError(
        f"Cannot make sockets in {parent}: {problem}. Set {PARENT} to a folder that exists, that "
        f"you can write to, and whose path has at most {longest} bytes."
    )
