"""A reply to a conversation, told apart into reasoning, content and tool calls."""

import json
from dataclasses import dataclass, field
from typing import Any

from coordinator.results import Completion, Delta
from coordinator.sampling import Sampling
from coordinator.text.formats.format import Turn
from coordinator.text.formats.reader import Part
from coordinator.text.reply import ReplyText
from coordinator.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatDelta(Delta):
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class ChatCompletion(Completion):
    content: str = ""  # the answer alone
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # a name and arguments each
    reasoning_tokens: int = 0
    stop_string: str | None = None

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation."""
        calls = [{"type": "function", "function": call} for call in self.tool_calls]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {k: v for k, v in more.items() if v}


class ChatReply:
    """`text` keeps the model's markup where that is readable, unless JSON was asked for."""

    def __init__(self, turn: Turn, is_json: bool) -> None:
        self._reader = turn.format.reader(turn)
        self._keeps_markup = turn.format.is_readable and not is_json
        self._parts: list[Part] = []
        self._num_reasoning = 0

    def read(self, delta: Delta) -> ChatDelta:
        parts = self._reader.feed(delta.text, is_last=delta.finish_reason is not None)
        self._parts += parts
        self._num_reasoning += self._reader.is_reasoning * len(delta.token_ids)
        changes: dict[str, Any] = {
            "text": delta.text if self._keeps_markup else _joined(parts, "content"),
            "finish_reason": "stop" if self._reader.is_done else delta.finish_reason,
        }
        return ChatDelta(**vars(delta) | changes, parts=tuple(parts))

    def complete(self, completion: Completion, stop_string: str | None) -> ChatCompletion:
        calls = [part for part in self._parts if part.kind == "call"]
        return ChatCompletion(
            **vars(completion),
            content=_joined(self._parts, "content"),
            reasoning=_joined(self._parts, "reasoning"),
            tool_calls=[{"name": call.name, "arguments": json.loads(call.text)} for call in calls],
            reasoning_tokens=self._num_reasoning,
            stop_string=stop_string,
        )


def chat_readers(
    tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, turn: Turn
) -> tuple[ReplyText, ChatReply]:
    """What turns a reply's tokens into text, and what tells that text apart."""
    marker_ids = {*tokenizer.marker_ids(turn.markers).values()}
    reply = ReplyText(tokenizer, prompt, sampling.stop, not turn.is_begun, marker_ids)
    return reply, ChatReply(turn, sampling.json_object or sampling.json_schema is not None)


def _joined(parts: list[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
