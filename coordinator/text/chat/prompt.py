"""A conversation's token ids, which carry how the reply to them is to be read."""

import logging
from collections.abc import Iterable
from typing import Any, NamedTuple

from coordinator.text.chat.formats.format import Turn
from stages.errors import StagelineError

logger = logging.getLogger("stageline")


class Ending(NamedTuple):
    """The last tokens of a prompt, and the reply that they ask for."""

    token_ids: list[int]
    turn: Turn


class ChatPrompt(list[int]):
    """Token ids whose reply is a message of its own, not the rest of their text.

    Slices, copies and sums are ChatPrompts too. Each has the turn for as long as it has the ending.
    """

    def __init__(self, token_ids: Iterable[int], ending: Ending) -> None:
        super().__init__(token_ids)
        self.ending = ending

    @property
    def turn(self) -> Turn | None:
        count = min(len(self), len(self.ending.token_ids))
        is_intact = count and self[-count:] == self.ending.token_ids[-count:]
        return self.ending.turn if is_intact else None

    def copy(self) -> "ChatPrompt":
        return ChatPrompt(self, self.ending)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return ChatPrompt(found, self.ending) if isinstance(index, slice) else found

    def __add__(self, more: Any) -> Any:
        if not isinstance(more, list):
            return NotImplemented
        last = more if isinstance(more, ChatPrompt) and more else self
        return ChatPrompt([*self, *more], last.ending)

    def __radd__(self, head: Any) -> Any:
        return ChatPrompt([*head, *self], self.ending) if isinstance(head, list) else NotImplemented


def turn_of(prompt: object, wants_reply: bool) -> Turn | None:
    """None for a raw prompt, which is what a chat prompt becomes when its ending is changed."""
    if not isinstance(prompt, ChatPrompt):
        return None
    if prompt.turn is None and wants_reply:
        problem = "This chat prompt no longer ends as its template ended it, so its reply cannot be"
        remedy = (
            "To begin the reply, end the messages with an assistant's and pass "
            "continue_final_message=True. For raw text, pass list(prompt)."
        )
        if prompt.ending.turn.tools.needs_grammar:
            raise StagelineError(f"{problem} held to its tools. {remedy}")
        logger.warning("%s told apart into reasoning, content and calls. %s", problem, remedy)
    return prompt.turn
