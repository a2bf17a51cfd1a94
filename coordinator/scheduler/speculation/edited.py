"""Drafts for a request whose every position has a logits edit of its own.

A draft's row samples the next position, so a guess can be sent only once the edit after it is
there. `Request.edited` has those guesses. They follow its tokens, and begin with its drafts.
"""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from coordinator.scheduler.request import EditedGuess, Guess, Request
from coordinator.scheduler.speculation.policy import HORIZON, Drafter
from coordinator.scheduler.speculation.track_record import FORCED


class EditedDrafter:
    """Gives an edited request the guesses that have edits, and then those that could have.

    The scheduler sends only the first kind. The second, which are left in `Request.unedited`, tell
    which edits are worth computing, and keep the drafter's record up to date while none is.
    """

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def __call__(self, request: Request) -> Iterable[Guess]:
        if not request.is_edited:
            return self._drafter(request)
        ready = [own.guess for own in request.edited[len(request.drafts) :]]
        edit = request.edited[-1].edit if request.edited else request.pick.logits_edit
        mask = edit.mask if edit else b""
        further = self._after_edited(request, max(0, HORIZON - len(ready)))
        if further and not allows(mask, further[0][0]):
            further = []
        if (forced := _only_token(mask)) is not None:
            further[:1] = [(forced, FORCED)]
        ends = request.stop_token_ids  # nothing is sampled after one
        request.unedited = [*takewhile(lambda guess: guess[0] not in ends, further)]
        return [*ready, *request.unedited]

    def _after_edited(self, request: Request, count: int) -> list[Guess]:
        """A drafter goes on from a request's drafts, so for a moment they are all of `edited`."""
        drafts, request.drafts = request.drafts, request.edited_tokens
        try:
            return [*islice(self._drafter(request), count)]
        finally:
            request.drafts = drafts


def graft(request: Request, first: int, lead: list[int], guesses: Sequence[EditedGuess]) -> int:
    """Add guesses that were made to follow `lead`, which began at the position `first`.

    The request may have gone on since then. Returns how many of them are of use.
    """
    way = lead + [own.guess[0] for own in guesses]
    taken = request.token_ids[first:] + request.edited_tokens
    if request.awaits_edit or len(taken) < len(lead) or way[: len(taken)] != taken:
        return 0
    request.edited += guesses[len(taken) - len(lead) :]
    return len(way) - len(taken)


def allows(mask: bytes, token_id: int) -> bool:
    return not mask or bool(mask[token_id // 8] >> token_id % 8 & 1)


def _only_token(mask: bytes) -> int | None:
    bits = int.from_bytes(mask, "little") if len(mask.strip(b"\0")) == 1 else 0
    return bits.bit_length() - 1 if bits.bit_count() == 1 else None
