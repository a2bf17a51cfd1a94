"""A stream as a draft model has it: its known tokens, then a tail that may be taken back."""

from collections.abc import Sequence

from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Guesses, Holding, Request
from stages.step import BLOCK_SIZE, Pick, Span


class Follower:
    """The tail is its own request's drafts, so the KV manager treats it as it does any others."""

    def __init__(self, kv: KVManager, own: Request) -> None:
        self._kv, self.own = kv, own
        self._sureness: list[int | None] = []  # for the tail. None is another drafter's guess.
        self.is_admitted = False

    @property
    def length(self) -> int:
        return self.own.drafted_length

    @property
    def guesses(self) -> Guesses:
        """While it is behind, they only show how far it has read."""
        own = self.own
        if own.num_sent < len(own.token_ids) - 1:
            return Guesses(own.num_sent)
        return Guesses(len(own.token_ids), [*zip(own.drafts, self._sureness)])

    def follow(self, new_ids: Sequence[int], tail: Sequence[int]) -> None:
        """Take the tokens that are known now. Its own guesses stay if they go on from `tail`."""
        own = self.own
        for token_id in new_ids:
            own.token_ids.append(token_id)
            if own.drafts and own.drafts[0] == token_id:
                del own.drafts[0], self._sureness[0]
            elif own.drafts:
                self._cut(0, len(own.token_ids) - 1)
        pairs = enumerate(zip(own.drafts, tail))
        num_same = next((i for i, (a, b) in pairs if a != b), min(len(own.drafts), len(tail)))
        if num_same < len(tail):
            self._cut(num_same, len(own.token_ids) + num_same)
            own.drafts += tail[num_same:]
            self._sureness += [None] * (len(tail) - num_same)
        elif None in self._sureness[num_same:]:
            count = self._sureness.index(None, num_same)
            self._cut(count, len(own.token_ids) + count - 1)
        if own.update_rope_variant():
            self.release()

    def admit(self) -> bool:
        self.is_admitted = self.is_admitted or self._kv.admit(self.own, headroom=0)
        return self.is_admitted

    def next_span(self, first_row: int, most: int) -> tuple[Span, list[Pick]] | None:
        """It has a pick if it reaches the end of the tail. None if a pool has no room."""
        kv, own = self._kv, self.own
        start = own.num_sent
        stop = start + min(kv.longest_span(own), most)
        if stop >= len(own.token_ids):
            limit = self.length if own.held.slot is None else kv.slot_manager.draft_limit(own)
            stop = max(stop, min(self.length, start + most, limit))
        if stop == start or not kv.extend(own, stop):
            return None
        span, own.num_sent = kv.span(own, own.tokens(start, stop)), stop
        last_row = first_row + stop - start - 1
        return span, own.picks(last_row, stop - 1, stop) if stop == self.length else []

    def add_guess(self, token_id: int, sureness: int) -> None:
        self.own.drafts.append(token_id)
        self._sureness.append(sureness)

    def publish(self) -> None:
        """Once its Step has come back. The conversation's next turn will find these blocks."""
        own = self.own
        self._kv.slot_manager.settle(own)
        self._kv.publish(own, min(own.num_sent, len(own.token_ids)) // BLOCK_SIZE)

    def release(self) -> None:
        if self.is_admitted:
            self._kv.release(self.own)
        self.own.held, self.own.num_sent, self.is_admitted = Holding(), 0, False

    def _cut(self, count: int, position: int) -> None:
        """Keep so much of the tail, and no KV from this position on."""
        own, slots = self.own, self._kv.slot_manager
        del own.drafts[count:], self._sureness[count:]
        if own.num_sent <= position:
            return
        if own.held.slot is None:
            own.num_sent = position
            return
        slots.settle(own)
        if own.held.snapshots and own.held.snapshots[0].position <= position:
            own.num_sent = slots.rewind(own)
        else:
            self.release()
