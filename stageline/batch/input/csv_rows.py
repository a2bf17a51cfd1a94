"""The rows of a CSV file, below its header."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator

from stageline.batch.input.csv_header import Header
from stageline.batch.input.lines import MAX_ROW_CHARS, Line, check_text
from stageline.batch.input.rows import Row, field_name
from stages.errors import StagelineError

_QUOTING = 'Close each quoted cell, and write a quote inside one as "".'


class BrokenRecordError(StagelineError):
    """Where the record ends cannot be told, so the lines below may be rows or the rest of it."""


def read_csv_rows(lines: Iterable[Line], header: Header, is_version_1: bool) -> Iterator[Row]:
    """A job of version 1 has its rows numbered already, so nothing in doubt may end it.

    There a broken record is one line, and what that version took for no row is not counted.
    """
    if header.is_title_in_doubt:
        if not is_version_1:
            raise StagelineError(
                f"Line {header.line} names a prompt's column, but the lines above it look like "
                "rows. If they are a title, delete them. If not, give the file a header, or use "
                "--template or --format text."
            )
        for line in header.title_lines:
            error = f"The header is on line {header.line}. If this is a row, give it to a new job."
            yield Row(line, error=error, is_counted=False)
    records = _Records((line for line in lines if line.number > header.last_line), header)
    names = header.names
    while first := records.peek():
        try:
            cells = records.take(checks_quotes=not is_version_1)
        except BrokenRecordError as error:
            if not is_version_1:
                raise StagelineError(f"Line {first.number}: {error}") from None
            yield Row(first.number, error=str(error))
            continue
        is_header_again = len(names) > 1 and [c.strip() for c in cells] == header.columns
        if "".join(cells).strip().strip("\x1a") and not is_header_again:  # where files were joined
            is_like_header = all(n == field_name(c[:100]) for n, c in zip(names, [*cells, ""]))
            yield _row(first.number, cells, header, names, not (is_version_1 and is_like_header))


def _row(line: int, cells: list[str], header: Header, names: list[str], is_counted: bool) -> Row:
    try:
        check_text("".join(cells))
    except StagelineError as error:
        return Row(line, error=str(error))
    if any(cell.strip() for cell in cells[len(names) :]):
        return Row(
            line,
            error=f"The row has {len(cells)} cells and the header has {len(names)}. "
            f"Put quotes around a cell that holds {header.separator!r}.",
        )
    cells = [cell.rstrip(" ") for cell in cells] if header.is_aligned else cells
    fields = {n: cell for n, cell in zip(names, cells) if cell.strip() or (cell and n == "stop")}
    by_column = dict.fromkeys(header.columns, "") | dict(zip(header.columns, cells))
    return Row(line, fields.pop("id", "").strip() or None, fields, by_column, is_counted=is_counted)


class _Records:
    """Feeds `csv` one record at a time, so that each has its line and a bounded size."""

    def __init__(self, lines: Iterator[Line], header: Header) -> None:
        self._lines, self._header = lines, header
        self._ahead: deque[Line] = deque()

    def peek(self) -> Line | None:
        if not self._ahead and (line := next(self._lines, None)):
            self._ahead.append(line)
        return self._ahead[0] if self._ahead else None

    def take(self, checks_quotes: bool) -> list[str]:
        """After a broken record, the next begins on its second line."""
        taken: list[Line] = []
        reader = csv.reader(
            self._feed(taken),
            delimiter=self._header.separator,
            skipinitialspace=self._header.is_padded,
            strict=True,
        )
        try:
            cells = next(reader)
            if len(taken[-1].text) > MAX_ROW_CHARS:
                raise csv.Error("only its beginning was read")
            if checks_quotes and _has_half_quoted_cell(taken, cells):
                raise csv.Error("a cell has a quote at one end only")
        except csv.Error as error:
            self._ahead.extendleft(reversed(taken[1:]))
            raise BrokenRecordError(
                f"The row has a stray quote or more than {MAX_ROW_CHARS:,} characters. "
                f"Shorten it. {_QUOTING}"
                if sum(len(line.text) + 1 for line in taken) > MAX_ROW_CHARS
                else f"The row is not valid CSV ({error}). {_QUOTING}"
            ) from None
        return cells

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        num_chars = 0
        while num_chars <= MAX_ROW_CHARS and self.peek():
            taken.append(self._ahead.popleft())
            num_chars += len(taken[-1].text) + 1
            yield taken[-1].text + "\n"


def _has_half_quoted_cell(lines: list[Line], cells: list[str]) -> bool:
    """`csv` takes it for text, but it is the first or last line of a cell whose quotes are off."""
    if sum(line.text.count('"') for line in lines) % 2 == 0:
        return False
    texts = (cell.strip() for cell in cells if cell.count('"') % 2)
    return any('"' in (text[0], text[-1]) for text in texts)
