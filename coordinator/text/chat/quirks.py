"""Which conversations a template refuses or cuts, found by showing it short ones."""

import functools
from collections.abc import Callable
from typing import Any

from coordinator.text.chat.messages import History
from stages.errors import StagelineError

Render = Callable[[History, bool], str]  # the flag asks for a reply

_THOUGHT = "Qreasoningq"
_CALL = {"id": "000000001", "function": {"name": "probe", "arguments": {}}}


class Quirks:
    """Each answer is found once, so a conversation is arranged alike however far it has grown."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self.takes = functools.cache(self._takes)
        self.takes_late = functools.cache(self._takes_late)

    def _takes(self, *roles: str) -> bool:
        """Whether it shows the text of each of these messages. A "call" is an assistant's."""
        if self._text(("user",)) is None:  # it needs more than any of these can give
            return True
        text = self._text(roles) or ""
        return all(_word(index) in text for index, role in enumerate(roles) if role != "call")

    def _takes_late(self, role: str, is_after_result: bool) -> bool:
        """Whether an instruction keeps its place, and harms no reasoning or turn around it."""
        lead = ("system", "user", *(("call", "tool") if is_after_result else ("assistant", "user")))
        others = [(*lead, role, "user"), (*lead, role, "assistant", "user")]
        others += [] if is_after_result else [(*lead[:-1], role, "user")]
        without, text = self._text(lead) or "", self._text((*lead, role)) or ""
        return (
            all(self.takes(*roles) for roles in others)
            and text.find(_word(len(lead))) > text.find(_word(len(lead) - 1))
            and (_THOUGHT in text or _THOUGHT not in without)
            and all(own.endswith(self._reply_lead()) for own in (text, without))
        )

    def _reply_lead(self) -> str:
        asked, bare = (self._text(("user",), asks) or "" for asks in (True, False))
        return asked.removeprefix(bare) if bare and asked.startswith(bare) else ""

    def _text(self, roles: tuple[str, ...], asks_reply: bool = True) -> str | None:
        try:
            return self._render([*map(_message, roles, range(len(roles)))], asks_reply)
        except StagelineError:
            return None


def _word(index: int) -> str:
    return f"Qtext{index}q"


def _message(role: str, index: int) -> dict[str, Any]:
    if role == "call":
        return {"role": "assistant", "reasoning_content": _THOUGHT, "tool_calls": [_CALL]}
    more = {"tool_call_id": _CALL["id"]} if role == "tool" else {}
    return {"role": role, "content": _word(index)} | more
