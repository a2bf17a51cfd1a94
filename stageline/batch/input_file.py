"""A job's input: its encoding, its format and its rows."""

import codecs
import contextlib
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from stageline.batch.csv_rows import find_header, read_csv_rows
from stageline.batch.json_rows import parse_object, read_json_rows
from stageline.batch.lines import Line, check_text, read_lines
from stageline.batch.rows import PROMPT_FIELDS, Row
from stages.errors import StagelineError, first_line

FORMATS = ("jsonl", "csv", "text")
_FORMAT_OF = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_MAX_TITLE_LINES = 20
_NOT_TEXT = {
    b"PAR1\x15": "a Parquet file. Read it with Ray Data and stageline.Predictor",
    b"PK\x03\x04": "a spreadsheet or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "compressed. Unpack it with unzstd",
    b"{\\rtf": "rich text. Save it as plain text",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` in its folder",
}
_JSON_DOCUMENT = re.compile(r"\s*(\[\s*\{.*|\[|\{)\s*")


@contextlib.contextmanager
def open_input(path: Path, format: str | None, encoding: str | None) -> Iterator["InputFile"]:
    if format is not None and format.lower() not in FORMATS:
        raise StagelineError(f"There is no format {format!r}; use {', '.join(FORMATS)}.")
    with contextlib.ExitStack() as cleanup:
        with _reading(path):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise StagelineError(
                    f"The input {path} is not a regular file, which a job needs in order to "
                    "resume. Save the rows in one file."
                )
            file = cleanup.enter_context(path.open("rb"))
            opened = InputFile(path, file, format and format.lower(), encoding)
        yield opened


class InputFile:
    def __init__(
        self, path: Path, file: BinaryIO, format: str | None, encoding: str | None
    ) -> None:
        self.path = path
        self._file = file
        self._version = self._current_version()
        self.encoding = _choose_encoding(path, file.read(4096), encoding)
        errors = "surrogateescape" if self.encoding == "utf-8" else "strict"
        self._text = io.TextIOWrapper(file, self.encoding, errors)
        filled = (line for line in read_lines(self._text) if not line.is_blank)
        opening = list(itertools.islice(filled, _MAX_TITLE_LINES + 1))
        if not opening:
            raise StagelineError(f"{path} is empty. Give a file with at least one row.")
        self._header = find_header(opening)
        self.format = format or _FORMAT_OF.get(path.suffix.lower()) or self._guess(opening[0])
        self._check_opening(opening[0])

    def digest(self) -> str:
        digest = hashlib.sha256()
        with _reading(self.path):
            self._file.seek(0)
            while block := self._file.read(1 << 16):
                digest.update(block)
        return digest.hexdigest()

    def rows(self) -> Iterator[Row]:
        """From the start, one reader at a time. A row that has no id gets its count, from 1."""
        lines = read_lines(self._text)
        if self.format == "csv":
            assert self._header is not None
            rows = read_csv_rows(lines, self._header)
        else:
            rows = read_json_rows(lines) if self.format == "jsonl" else _read_text_rows(lines)
        with _reading(self.path):
            for count, row in enumerate(rows, 1):
                self._check_unchanged()
                yield replace(row, id=count) if row.id is None and row.error is None else row
            self._check_unchanged()

    def _guess(self, first: Line) -> str:
        """Notepad saves JSON Lines as .txt, and Excel does the same with tab-separated text."""
        with contextlib.suppress(StagelineError):
            if (PROMPT_FIELDS | {"body"}).intersection(parse_object(first.text)):
                return "jsonl"
        header = self._header
        if header and len(header.names) > 1 and (len(header.known) > 1 or header.separator == "\t"):
            return "csv"
        return "text"

    def _check_opening(self, first: Line) -> None:
        if self.format == "jsonl" and _JSON_DOCUMENT.fullmatch(first.text[:100]):
            raise StagelineError(
                f"{self.path} is a JSON list or indented JSON, not one object on each line. "
                "Convert a list with `jq -c '.[]'`, and indented objects with `jq -c .`."
            )
        if self.format != "csv":
            return
        if self._header is None:
            raise StagelineError(
                f"{self.path} has no column called 'prompt' or 'messages'; it begins with "
                f"{first.text[:80]!r}. Name the column, or use --format text if each line is a "
                "prompt."
            )
        for name in self._header.known:
            if self._header.known.count(name) > 1:
                raise StagelineError(
                    f"{self.path}, line {self._header.line}: two columns are called {name!r}. "
                    "Keep one."
                )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise StagelineError(
                f"{self.path} changed while the job was reading it. Put it back as it was and "
                "run again, or name a new output."
            )


def _read_text_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for line in lines:
        try:
            if not line.is_blank:
                yield Row(line.number, fields={"prompt": check_text(line.text)})
        except StagelineError as error:
            yield Row(line.number, error=str(error))


def _choose_encoding(path: Path, start: bytes, given: str | None) -> str:
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise StagelineError(f"{path} is {what}.")
    encoding = given or json.detect_encoding(start)
    try:
        text = start.decode(encoding, errors="replace")
    except LookupError:
        raise StagelineError(
            f"There is no encoding {encoding!r}; use a name such as utf-8 or cp1252."
        ) from None
    if text.count("\0") > 1:
        raise StagelineError(f"{path} is not {encoding} text. Save it as UTF-8 text.")
    return codecs.lookup(encoding).name.removesuffix("-sig")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StagelineError(
            f"Cannot read {path.absolute()}: {error.strerror}. Check the path and its permissions."
        ) from None
    except UnicodeError as error:
        raise StagelineError(
            f"Cannot read {path}: {first_line(error)}. Save it as UTF-8, or name its encoding "
            "with --encoding."
        ) from None
