"""A replica as one front sees it: its link, its state, and the replies that it has from there."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from cluster.transport.duplex import Caller
from coordinator.frontend.logits_processor import ReplyGrammarError
from stageline.fleet.edition import Edition
from stageline.fleet.messages import Card, Profile, State
from stageline.fleet.reply import Reply
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_SILENT_AFTER_S = 3


class Peer:
    """It belongs to the front's loop."""

    # These are there once it has joined.
    profile: Profile
    edition: Edition

    def __init__(self, card: Card, on_change: Callable[["Peer"], None]) -> None:
        """`on_change` is called for a new condition, and when the link is lost."""
        self.id, self.is_closed = card.id, False
        self.state = State(False, False, False, None, 0)
        self.replies: dict[int, Reply] = {}
        self._on_change, self._numbers, self._heard_s = on_change, count(), time.monotonic()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._link = Caller(card.invitation, self._receive, self._lose)

    @property
    def is_usable(self) -> bool:
        return not self.is_closed and self.state.error is None

    @property
    def is_staying(self) -> bool:
        """If not, its replies are better off on any replica that is."""
        return self.is_usable and not (self.state.is_leaving or self.state.awaits_node)

    @property
    def is_silent(self) -> bool:
        return time.monotonic() > self._heard_s + _SILENT_AFTER_S

    @property
    def standing(self) -> tuple[bool, bool]:
        """Only the highest get new replies."""
        return self.is_staying, self.state.is_ready and not self.is_silent

    @property
    def num_replies(self) -> int:
        return self.state.num_others + len(self.replies)

    @property
    def _room(self) -> int:
        return min(self.profile.context, self.profile.kv_tokens)

    def can_take(self, reply: Reply) -> bool:
        return self.is_usable and self.edition is reply.edition and reply.room_needed <= self._room

    def can_finish(self, reply: Reply) -> bool:
        """One that can only take it may run out of room, and end it early."""
        return self.can_take(reply) and reply.output.request.max_length <= self._room

    def assign(self, reply: Reply) -> None:
        """Each has a new number, so that no late sample of an earlier stay is taken for its own."""
        reply.seat = (self, number := next(self._numbers))
        self.replies[number] = reply

    def generate(self, replies: list[Reply]) -> None:
        """Those of one request, once they are assigned."""
        numbers = [reply.seat[1] for reply in replies if reply.seat]
        self._send("generate", replies[0].terms, numbers, [own.position() for own in replies])

    def withdraw(self, numbers: list[int]) -> list[Reply]:
        replies = [self._unseat(number) for number in numbers]
        self._send("cancel", numbers)
        return replies

    async def ask(self, *question: Any, timeout_s: float) -> Any:
        """Raises OSError if no answer comes."""
        if self.is_closed:
            raise ConnectionResetError
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            self._send("ask", number, *question)
            async with asyncio.timeout(timeout_s):
                return await self._answers[number]
        finally:
            del self._answers[number]

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._link.close()
            for answer in self._answers.values():
                if not answer.done():
                    answer.set_exception(ConnectionResetError())

    def _send(self, *message: Any) -> None:
        if not self.is_closed:
            self._link.send(message)

    def _lose(self) -> None:
        self.close()
        self._on_change(self)

    def _unseat(self, number: int) -> Reply:
        reply = self.replies.pop(number)
        reply.seat = None
        return reply

    def _receive(self, message: list[Any]) -> None:
        self._heard_s = time.monotonic()
        match message:
            case ["samples", batch]:
                self._take_samples(batch)
            case ["failed", numbers, reason, is_of_grammar]:
                for number in self.replies.keys() & numbers:
                    kind = ReplyGrammarError if is_of_grammar else StagelineError
                    self._unseat(number).fail(kind(reason))
            case ["answer", number, value] if number in self._answers:
                if not self._answers[number].done():
                    self._answers[number].set_result(value)
            case ["state", state, events]:
                for event in events:
                    logger.warning("Replica %s: %s", self.id, event)
                before, self.state = self.state, State(*state)
                if before[:4] != self.state[:4]:
                    self._on_change(self)

    def _take_samples(self, batch: list[Any]) -> None:
        for number, samples, finish_reason, start in batch:
            reply = self.replies.get(number)
            if reply and reply.take(samples, finish_reason, start, self._heard_s):
                self._unseat(number)
                if not finish_reason:  # its text has ended it
                    self._send("cancel", [number])


async def ask_all(peers: Iterable[Peer], *question: Any, timeout_s: float) -> dict[Peer, Any]:
    """The answers of those that give one in time."""
    asked = {peer: peer.ask(*question, timeout_s=timeout_s) for peer in peers}
    answers = await asyncio.gather(*asked.values(), return_exceptions=True)
    return {peer: own for peer, own in zip(asked, answers) if not isinstance(own, BaseException)}
