"""Where drafts come from: the request's own text, or the guesses that were given to the core."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import cycle
from typing import NamedTuple
from weakref import WeakKeyDictionary

from coordinator.scheduler.request import Guess, Request
from coordinator.scheduler.speculation import HORIZON

_MATCHES = (2, 3, 4, 8)  # tokens that must match, for each level of sureness


class NgramDrafter:
    """Guesses that the text goes on as it did the last time that it ended this way.

    A token is one character of a string, so the search runs in C and needs no index.
    """

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def __call__(self, request: Request) -> Iterator[Guess]:
        text = self._texts.get(request, "")
        self._texts[request] = text = text + "".join(map(chr, request.token_ids[len(text) :]))
        text += "".join(map(chr, request.drafts))
        start = length = 0
        for size in _MATCHES:
            if size >= len(text) or (at := text.rfind(text[-size:], 0, len(text) - 1)) < 0:
                break
            start, length = at + size, size
        for index, character in enumerate(cycle(text[start : start + HORIZON] if length else "")):
            yield ord(character), bisect_right(_MATCHES, length + index) - 1


class CheckedGuesses(NamedTuple):
    """A request's given guesses, against its tokens and drafts."""

    ahead: list[Guess]  # those that lie past them, or none if an earlier one is wrong
    is_wrong: bool
    num_behind: int  # tokens and drafts that lie past the last guess


def check_guesses(request: Request) -> CheckedGuesses:
    first, guesses = request.guesses
    known = request.tokens(first, len(request.token_ids) + len(request.drafts)) if guesses else []
    is_wrong = any(guess != truth for (guess, _), truth in zip(guesses, known))
    ahead = [] if is_wrong else [*guesses[len(known) :]]
    return CheckedGuesses(ahead, is_wrong, max(0, len(known) - len(guesses)))


def given_guesses(request: Request) -> list[Guess]:
    return check_guesses(request).ahead
