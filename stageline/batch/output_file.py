"""A job's output, and the resume record beside it that says which job it belongs to.

The output alone says which rows are done, so the two files cannot disagree after a crash.
"""

import contextlib
import fcntl
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stageline.batch.answers import Answer
from stageline.batch.rows import Row
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

RECORD_VERSION = 1
_SYNC_EVERY_S = 5.0
# JSON allows these inside a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


@contextlib.contextmanager
def open_output(path: Path, job: Mapping[str, Any], last_line: int) -> Iterator["OutputFile"]:
    """Claim `path` for this job until the block ends. `last_line` is that of the last row."""
    with contextlib.ExitStack() as cleanup:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            cleanup.callback(os.close, descriptor)
            _lock(path, descriptor)
            output = OutputFile(path, descriptor, job, last_line)
        yield output
        output.sync()


class OutputFile:
    def __init__(self, path: Path, descriptor: int, job: Mapping[str, Any], last_line: int) -> None:
        self.path = path
        self.num_rows = self.num_errors = 0
        self._descriptor, self._last_line = descriptor, last_line
        self._record = path.with_name(f"{path.name}.resume")
        self._done = bytearray(last_line // 8 + 1)  # a bit for each line of the input
        self._synced_s = time.monotonic()
        if os.fstat(descriptor).st_size:
            self._check_record(job)
            self._read_back()
        else:
            self._write_record(job)

    def has(self, line: int) -> bool:
        return bool(self._done[line // 8] >> line % 8 & 1)

    def write(self, row: Row, answer: Answer) -> None:
        if "error" in answer:
            answer = {"error": f"Line {row.line}: {answer['error']}"}
        text = json.dumps({"id": row.id, "line": row.line, **answer}, ensure_ascii=False)
        data = f"{text.translate(_LINE_BREAKS)}\n".encode(errors="backslashreplace")
        with _writing(self.path):
            while data:
                data = data[os.write(self._descriptor, data) :]
        self._count(row.line, "error" in answer)
        if time.monotonic() - self._synced_s > _SYNC_EVERY_S:
            self.sync()

    def sync(self) -> None:
        with _writing(self.path):
            os.fsync(self._descriptor)
        self._synced_s = time.monotonic()

    def _count(self, line: int, is_error: bool) -> None:
        self._done[line // 8] |= 1 << line % 8
        self.num_rows += 1
        self.num_errors += is_error

    def _write_record(self, job: Mapping[str, Any]) -> None:
        """On disk before the first row. Beside an empty output, a torn record does no harm."""
        with self._record.open("w") as file:
            print(json.dumps({"version": RECORD_VERSION, "job": job}, indent=2), file=file)
            file.flush()
            os.fsync(file.fileno())

    def _check_record(self, job: Mapping[str, Any]) -> None:
        try:
            record = json.loads(self._record.read_bytes())
            if record["version"] != RECORD_VERSION:
                raise StagelineError(
                    f"{self._record} has version {record['version']!r:.20}, and this Stageline "
                    f"reads version {RECORD_VERSION}. Upgrade it, or name a new output."
                )
            before = dict(record["job"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            raise StagelineError(
                f"{self.path} already exists, and its resume record {self._record.name} is "
                "missing or damaged. Name a new output, or delete this one."
            ) from None
        for name in {**job, **before}:
            if before.get(name) != job.get(name):
                then, now = (f"{j[name]!r:.48}" if name in j else "unset" for j in (before, job))
                raise StagelineError(
                    f"{self.path} holds the output of another job: its {name} was {then} and is "
                    f"now {now}. Run it as before, name a new output, or delete this one."
                )

    def _read_back(self) -> None:
        """Count the whole lines, and cut off a last one that was left half written."""
        num_bytes = 0
        with open(self._descriptor, "rb", closefd=False) as file:
            for number, text in enumerate(file, 1):
                if not text.endswith(b"\n"):
                    os.ftruncate(self._descriptor, num_bytes)
                    break
                num_bytes += len(text)
                if text.strip() and not self._recall(text):
                    raise StagelineError(
                        f"Line {number} of {self.path} is damaged, doubled or not from this job. "
                        "Delete that line and run again."
                    )

    def _recall(self, text: bytes) -> bool:
        try:
            written = json.loads(text)
            line = written["line"]
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if type(line) is not int or not 0 < line <= self._last_line or self.has(line):
            return False
        self._count(line, "error" in written)
        return True


def _lock(path: Path, descriptor: int) -> None:
    """The system lets go of this lock however the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise StagelineError(
            f"Another job is writing {path}. Wait for it to end, or name another output."
        ) from None
    except OSError as error:
        logger.warning("Cannot lock %s (%s), so run one job on it at a time.", path, error.strerror)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagelineError(
            f"Cannot write {error.filename or path}: {error.strerror}. Check the path, its "
            "permissions and the free space, and run again."
        ) from None
