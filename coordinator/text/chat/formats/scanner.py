"""Finds markers in a text that arrives in pieces, and never searches the same text twice."""

import functools
import re

_BLANKS = re.compile(r"\s*")


class Scanner:
    """Text is first unread, then kept, then taken. Between pieces, little is left unread."""

    def __init__(self) -> None:
        self.is_last = False  # no more text will come
        self.num_kept = 0
        self._text, self._at = "", 0  # unread from there on
        self._kept: list[str] = []
        self._has_words = False  # whether anything but blanks is kept

    @property
    def num_held(self) -> int:
        return self.num_kept + len(self._text) - self._at

    def add(self, text: str, is_last: bool) -> None:
        self._text, self._at, self.is_last = self._text[self._at :] + text, 0, is_last

    def peek_past_blanks(self, count: int) -> str:
        """Keep the blanks that come next, and show so many characters after them."""
        self._keep_to(skip_blanks(self._text, self._at))
        return self._text[self._at : self._at + count]

    def read_until(self, markers: tuple[str, ...]) -> str:
        """Keep all before the next marker, and return the marker, which is not kept.

        With none in sight, keep all that cannot begin one, and return "".
        """
        if not markers:
            self._keep_to(len(self._text))
            return ""
        whole, begun = _patterns(markers)
        if found := whole.search(self._text, self._at):
            self._keep_to(found.start())
            self._at = found.end()
            return found[0]
        unsure = None if self.is_last else begun.search(self._text, self._at)
        self._keep_to(unsure.start() if unsure else len(self._text))
        return ""

    def unread(self, text: str) -> None:
        """Go back over `text`, which is the end of what was read."""
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def keep(self, text: str) -> None:
        if text:
            self._kept.append(text)
            self.num_kept += len(text)
            self._has_words = self._has_words or not text.isspace()

    def kept(self) -> str:
        return "".join(self._kept)

    def take(self) -> str:
        text = self.kept()
        self._kept, self.num_kept, self._has_words = [], 0, False
        return text

    def take_words(self) -> str:
        """Blanks at the end stay kept."""
        if not self._has_words:
            return ""
        text = self.take()
        words = text.rstrip()
        self.keep(text[len(words) :])
        return words

    def _keep_to(self, stop: int) -> None:
        self.keep(self._text[self._at : stop])
        self._at = stop


def skip_blanks(text: str, at: int) -> int:
    blanks = _BLANKS.match(text, at)
    assert blanks is not None
    return blanks.end()


@functools.cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For any of the markers, and for the beginning of one at the end of the text."""
    beginnings = {marker[:count] for marker in markers for count in range(1, len(marker))}
    whole, begun = ("|".join(map(re.escape, texts)) for texts in (markers, beginnings))
    return re.compile(whole), re.compile(rf"(?:{begun})\Z")
