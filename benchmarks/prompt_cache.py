"""The bytes that `chat --prompt-cache` writes for a short and a long conversation. Linux only."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import typer

from benchmarks.tables import print_row


def written_bytes(model: str, path: Path, num_turns: int, flags: list[str]) -> int:
    """All that the process hands to the system, but for its own stdout and stderr."""
    command = [sys.executable, "-m", "stageline", "chat", model, "--prompt-cache", str(path)]
    with tempfile.TemporaryFile("w+") as lines, tempfile.TemporaryFile("w+") as log:
        lines.writelines(f"Count to {number}.\n" for number in range(num_turns))
        lines.seek(0)
        with subprocess.Popen([*command, *flags], stdin=lines, stdout=log, stderr=log) as chat:
            os.waitid(os.P_PID, chat.pid, os.WEXITED | os.WNOWAIT)  # its counters stay until reaped
            total = psutil.Process(chat.pid).io_counters().write_chars
        if chat.returncode:
            log.seek(0)
            sys.exit(log.readlines()[-1])
        return total - os.fstat(log.fileno()).st_size


def main(model: str, few: int = 40, many: int = 400, reply: int = 2) -> None:
    flags = ["--runtime", "inline", "--temperature", "0", "--max-tokens", str(reply)]
    print_row("turns", "file", "written", "for each turn", "against the file", is_heading=True)
    for count in (few, many):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "talk.kv")
            written, size = (
                written_bytes(model, path, count, flags) / 1e6,
                path.stat().st_size / 1e6,
            )
        figures = (f"{size:,.2f} MB", f"{written:,.2f} MB", f"{1e3 * written / count:,.1f} kB")
        print_row(str(count), *figures, f"{written / size:.2f}x")


if __name__ == "__main__":
    typer.run(main)
