"""CSV, with whichever separator its header has."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from stageline.batch.lines import MAX_ROW_CHARS, TOO_LONG, Line, check_text
from stageline.batch.rows import KNOWN_FIELDS, PROMPT_FIELDS, Row, field_name
from stages.errors import StagelineError

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a single column, a comma is part of the prompt
_MAX_HEADER_CHARS = 1 << 16


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    separator: str
    is_padded: bool  # as in "id, prompt", where spaces around a cell are no part of it

    @property
    def known(self) -> list[str]:
        return [name for name in self.names if name in KNOWN_FIELDS]


def find_header(lines: Iterable[Line]) -> Header | None:
    """The first line that has a column for prompts. What is above it is a title."""
    for line in lines:
        for separator in _SEPARATORS:
            text = line.text[:_MAX_HEADER_CHARS].replace("\0", "")
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
            names = [field_name(cell) for cell in cells]
            if "id" not in names:
                names = ["id" if name == "custom_id" else name for name in names]
            if PROMPT_FIELDS.intersection(names):
                is_padded = f"{separator} " in text or f" {separator}" in text
                separator = separator if len(names) > 1 else _NO_SEPARATOR
                return Header(line.number, names, separator, is_padded)
    return None


def read_csv_rows(lines: Iterable[Line], header: Header) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_CHARS))
    records = _Records((line for line in lines if line.number > header.line), header)
    while first := records.peek():
        try:
            fields = _fields(records.take(), header)
        except StagelineError as error:
            yield Row(first.number, error=str(error))
        else:
            if fields:
                yield Row(first.number, fields.pop("id", "").strip() or None, fields)


def _fields(cells: list[str], header: Header) -> dict[str, str]:
    """Empty for a blank row, and for the header again where files were joined."""
    check_text("".join(cells))
    if any(cell.strip() for cell in cells[len(header.names) :]):
        raise StagelineError(
            f"The row has {len(cells)} cells and the header has {len(header.names)}. "
            f"Put quotes around a cell that holds {header.separator!r}."
        )
    if not "".join(cells).strip().strip("\x1a") or all(
        name == field_name(cell[:100]) for name, cell in zip(header.names, [*cells, ""])
    ):
        return {}
    cells = [cell.strip(" ") if header.is_padded else cell for cell in cells]
    return {
        name: cell
        for name, cell in zip(header.names, cells)
        if cell.strip() or (cell and name == "stop")
    }


class _Records:
    """A quote that is never closed would swallow the rows below it, so those are read again."""

    def __init__(self, lines: Iterator[Line], header: Header) -> None:
        self._lines, self._header = lines, header
        self._ahead: deque[Line] = deque()

    def peek(self) -> Line | None:
        if not self._ahead and (line := next(self._lines, None)):
            self._ahead.append(line)
        return self._ahead[0] if self._ahead else None

    def take(self) -> list[str]:
        taken: list[Line] = []
        reader = csv.reader(
            self._feed(taken),
            delimiter=self._header.separator,
            skipinitialspace=self._header.is_padded,
            strict=True,
        )
        try:
            return next(reader)
        except csv.Error as error:
            self._ahead.extendleft(reversed(taken[1:]))
            if len(taken[0].text) > MAX_ROW_CHARS:
                raise StagelineError(TOO_LONG) from None
            raise StagelineError(
                f"The row is not valid CSV ({error}). Close each quoted cell, and write a quote "
                'inside one as "".'
            ) from None

    def _feed(self, taken: list[Line]) -> Iterator[str]:
        num_chars = 0
        while num_chars <= MAX_ROW_CHARS and self.peek():
            taken.append(self._ahead.popleft())
            num_chars += len(taken[-1].text) + 1
            yield taken[-1].text + "\n"
