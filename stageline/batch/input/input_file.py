"""A job's input: its format, its encoding and its rows."""

import codecs
import contextlib
import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from stageline.batch.input.columns import Columns
from stageline.batch.input.csv_header import MAX_HEADER_CHARS, MAX_TITLE_LINES, Header, find_header
from stageline.batch.input.csv_rows import read_csv_rows
from stageline.batch.input.json_rows import read_json_rows
from stageline.batch.input.lines import MAX_ROW_CHARS, Line, check_text, read_lines
from stageline.batch.input.rows import KNOWN_FIELDS, Row, letters
from stages.checkpoints.storage.digests import Stamp, file_digest
from stages.errors import StagelineError, first_line

FORMATS = ("jsonl", "csv", "text")
_FORMAT_OF = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
}
_JSON_DOCUMENT = re.compile(r"\s*(\[\s*\{.*|\[|\{)\s*")
# Notepad saves JSON Lines as .txt, and Excel does the same with a table.
_NOT_A_PROMPT = re.compile(
    r'\s*\{.*"(prompt|messages|body)"\s*:.*'
    r"|(?=.*\t)(.*\t)?(prompt|messages)(\t.*)?"
    r"|(custom_)?id *[,;|] *(prompt|messages)\b.*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Reading:
    """How the input is to be read."""

    columns: Columns
    format: str | None = None
    encoding: str | None = None
    is_version_1: bool = False  # rows are numbered as they were when such a job began


@contextlib.contextmanager
def open_input(path: Path, reading: Reading) -> Iterator["InputFile"]:
    with contextlib.ExitStack() as cleanup:
        with _reading(path):
            if str(path) == "-" or (path.exists() and not path.is_file()):
                raise StagelineError(
                    f"The input {path} is not a regular file, which a job needs in order to "
                    "resume. Save the rows in one file."
                )
            opened = InputFile(path, cleanup.enter_context(path.open("rb")), reading)
        yield opened


class InputFile:
    def __init__(self, path: Path, file: io.BufferedReader, reading: Reading) -> None:
        self.path, self.reading = path, reading
        self._file = file
        self._stamp = Stamp.of(file.fileno())
        self.format = _choose_format(path, reading.format)
        encoding = reading.encoding or json.detect_encoding(file.peek(4))
        try:
            self._text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        except LookupError:
            raise StagelineError(
                f"There is no encoding {encoding!r}; use a name such as utf-8 or cp1252."
            ) from None
        self.encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        filled = (line for line in read_lines(self._text) if not line.is_blank)
        opening = [
            Line(number, text[:MAX_HEADER_CHARS])
            for number, text in itertools.islice(filled, 2 * MAX_TITLE_LINES)
        ]
        if not opening:
            raise StagelineError(f"{path} is empty. Give a file with at least one row.")
        self._check_first_line(opening[0].text[:1000])
        self.header = self._find_header(opening) if self.format == "csv" else None

    def digest(self) -> str:
        digest = file_digest(self.path)
        self._check_unchanged(self.path)  # or else the digest is of another file than the open one
        return digest

    def rows(self) -> Iterator[Row]:
        """From the start, one reader at a time. A row that has no id gets its count, from 1."""
        count = 0
        with _reading(self.path):
            for row in self._parsed_rows():
                self._check_unchanged(self._file.fileno())
                count += row.is_counted
                if row.id is None and row.error is None and row.is_counted:
                    row = replace(row, id=count)
                yield self.reading.columns.apply(row)
            self._check_unchanged(self._file.fileno())

    def _parsed_rows(self) -> Iterator[Row]:
        lines = read_lines(self._text)
        try:
            if self.header is not None:
                yield from read_csv_rows(lines, self.header, self.reading.is_version_1)
            else:
                yield from (read_json_rows if self.format == "jsonl" else _read_text_rows)(lines)
        except StagelineError as error:
            raise StagelineError(f"{self.path}: {error}") from None

    def _check_first_line(self, text: str) -> None:
        if self.format == "jsonl" and _JSON_DOCUMENT.fullmatch(text[:100]):
            raise StagelineError(
                f"{self.path} is a JSON list or indented JSON, not one object on each line. "
                "Convert a list with `jq -c '.[]'`, and indented objects with `jq -c .`."
            )
        if self.format == "text" and self.reading.format is None and _NOT_A_PROMPT.fullmatch(text):
            raise StagelineError(
                f"{self.path} is named as text, but begins with {text[:80]!r}. Say what it is "
                "with --format jsonl, csv or text."
            )

    def _find_header(self, opening: list[Line]) -> Header:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS + 4))
        columns = self.reading.columns
        header = find_header(opening, columns)
        if header is None:
            wanted = " and ".join(map(repr, columns.in_template)) or "'prompt' or 'messages'"
            raise StagelineError(
                f"{self.path} has no header with {wanted}; it begins with "
                f"{opening[0].text[:80]!r}. Name the column, make the prompt of others with "
                '--template "{title}: {body}", or use --format text if each line is a prompt.'
            )
        used = set(map(letters, (*columns.in_template, *columns.keep)))
        names = [n for n in header.names if n in KNOWN_FIELDS or letters(n) in used]
        for name in (name for name, count in Counter(names).items() if count > 1):
            raise StagelineError(
                f"{self.path}, line {header.line}: two columns are called {name!r}. Keep one."
            )
        return header

    def _check_unchanged(self, file: Path | int) -> None:
        """The open file may be renamed or removed meanwhile, which moves only its change time."""
        if Stamp.of(file)._replace(changed_ns=self._stamp.changed_ns) != self._stamp:
            raise StagelineError(
                f"{self.path} changed while the job was reading it. Put it back as it was and "
                "run again, or name a new output."
            )


def _choose_format(path: Path, given: str | None) -> str:
    if given is not None and given.lower() not in FORMATS:
        raise StagelineError(f"There is no format {given!r}; use {', '.join(FORMATS)}.")
    if given is None and path.suffix.lower() not in _FORMAT_OF:
        raise StagelineError(
            f"The name {path} does not tell its format. End it in .jsonl, .csv or .txt, or give "
            "--format jsonl, csv or text. Save a spreadsheet as CSV, unpack an archive, and read "
            "Parquet with Ray Data and stageline.Predictor."
        )
    return given.lower() if given else _FORMAT_OF[path.suffix.lower()]


def _read_text_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for line in lines:
        try:
            if not line.is_blank:
                cells = {"prompt": check_text(line.text)}
                yield Row(line.number, fields=cells, cells=cells)
        except StagelineError as error:
            yield Row(line.number, error=str(error))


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
