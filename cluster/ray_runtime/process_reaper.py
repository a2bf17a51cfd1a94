"""Cleans up after a coordinator that was killed outright. It runs as a script, beside a local Ray.

Most of Ray dies with its parent, but its agents go on for minutes and its folder stays.
"""

import contextlib
import shutil
import sys


def main(folder: str, *processes: str) -> None:
    """Each process is "PID:CREATED", so that a reused id is never hit."""
    sys.stdin.read()  # returns when the coordinator's end of the pipe closes
    import psutil

    for entry in processes:
        pid, created = entry.split(":")
        with contextlib.suppress(psutil.Error):
            if abs((process := psutil.Process(int(pid))).create_time() - float(created)) < 1:
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
