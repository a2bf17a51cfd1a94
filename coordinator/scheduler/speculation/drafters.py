"""Where drafts come from: the request's own text, or the guesses that were given to the core."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import cycle
from weakref import WeakKeyDictionary

from coordinator.scheduler.request import Guess, Request
from coordinator.scheduler.speculation.policy import HORIZON, Drafter
from coordinator.scheduler.speculation.track_record import MODEL, TrackRecords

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


class Guesser:
    """Takes each guess from the text or from those that were given, whichever has done better."""

    def __init__(self, from_text: Drafter, records: TrackRecords) -> None:
        self._from_text, self._records = from_text, records

    def __call__(self, request: Request) -> Iterator[Guess]:
        from_text = iter(self._from_text(request))
        if not request.guesses.tokens:
            yield from from_text
            return
        record, chain = self._records.of(request), list[int]()
        while True:
            own = next(from_text, None)
            given = [
                (token_id, MODEL + sureness)
                for token_id, sureness in request.given_after(chain)[:1]
            ]
            if not (offers := [*given, own] if own else given):
                return
            best = max(offers, key=lambda guess: record.chance(guess[1]))
            if own and own[0] != best[0]:
                from_text = iter(())
            chain.append(best[0])
            yield best
