"""One request's penalties, bias, bans and grammar, turned into each position's LogitsEdit."""

import copy
from concurrent.futures import Future

from coordinator.frontend.bans import Bans
from coordinator.frontend.penalties import Bias, Penalties
from coordinator.sampling import Sampling
from coordinator.scheduler.speculation.edited import allows
from coordinator.text.constraints.launcher import GrammarError
from coordinator.text.constraints.matcher import Matcher
from coordinator.text.constraints.scout import Move, Way
from stages.errors import StagelineError
from stages.step import LogitsEdit


class ReplyGrammarError(StagelineError):
    """A fault of the request's schema that showed only in the middle of the reply."""


class LogitsProcessor:
    """It holds memory of its own only from its first `read` until `close`."""

    def __init__(
        self,
        num_prompt: int,
        sampling: Sampling,
        bias: Bias,
        matcher: Matcher | None,
        bans: Bans | None = None,
    ) -> None:
        self._sampling, self._bias, self._matcher = sampling, bias, matcher
        self._num_prompt = num_prompt
        self._penalties: Penalties | None = None
        self._bans, self._reply = bans, list[int]()

    @property
    def is_quick(self) -> bool:
        """Whether the mask that `read` began is likely to be there in a moment."""
        return self._matcher is None or self._matcher.is_quick

    @property
    def explore_s(self) -> float:
        """What `explore` is likely to take."""
        return self._matcher.explore_s if self._matcher else 0.0

    def read(self, token_ids: list[int]) -> Future[bytes] | None:
        """Takes in the tokens known. Returns the next mask, if one has now to be computed."""
        self._take_in(token_ids)
        return self._matcher.advance(self._reply) if self._reply and self._matcher else None

    def edit(self) -> LogitsEdit:
        """For the position after the tokens read. It waits for the mask."""
        try:
            mask = self._matcher.mask() if self._matcher else b""
            return self._edit(self._penalties, mask, self._reply)
        except GrammarError as error:
            raise ReplyGrammarError(
                f"The reply's grammar cannot go on: {error}. Simplify the schema."
            ) from None

    def explore(self, token_ids: list[int], way: Way) -> Future[list[Move] | None]:
        """Takes in the tokens known, and starts on a way past them. See `Scout.explore`."""
        self._take_in(token_ids)
        if self._matcher is not None:
            return self._matcher.explore(self._reply, way)
        moves: Future[list[Move] | None] = Future()
        moves.set_result([Move(token_id, False, b"") for token_id in way.guesses])
        return moves

    def edits_along(self, first: int, lead: list[int], moves: list[Move]) -> list[LogitsEdit]:
        """The edit after each move, as far as the way can be gone. It changes nothing.

        `lead` began at the position `first`. There are none if the tokens read have gone elsewhere.
        """
        reply, penalties = self._reply[: first - self._num_prompt], copy.copy(self._penalties)
        way, since = lead + [move.token_id for move in moves], self._reply[len(reply) :]
        if way[: len(since)] != since:
            return []
        edits: list[LogitsEdit] = []
        for index, token_id in enumerate(way):
            if edits and not allows(edits[-1].mask, token_id):
                break
            reply.append(token_id)
            if penalties is not None and index >= len(since):
                penalties.add(token_id)
            if index < len(since):  # that position is past
                edits += [LogitsEdit()] * (index >= len(lead))
            elif index >= len(lead):
                try:
                    edits.append(self._edit(penalties, moves[index - len(lead)].mask, reply))
                except GrammarError:
                    break
        return edits

    def close(self) -> None:
        self._penalties, self._reply = None, []
        if self._matcher is not None:
            self._matcher.close()

    def _take_in(self, token_ids: list[int]) -> None:
        if self._penalties is None and self._sampling.has_penalties:
            self._penalties = Penalties(token_ids[: self._num_prompt], self._sampling, self._bias)
        new = token_ids[self._num_prompt + len(self._reply) :]
        self._reply += new
        if self._penalties is not None:
            for token_id in new:
                self._penalties.add(token_id)

    def _edit(self, penalties: Penalties | None, mask: bytes, reply: list[int]) -> LogitsEdit:
        edit = (penalties or self._bias).logits_edit
        if self._matcher is not None:
            edit = edit._replace(mask=self._matcher.end_number(mask, reply))
        return self._bans.apply(edit, reply) if self._bans else edit
