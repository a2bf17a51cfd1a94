"""A reply to a conversation, told apart into reasoning, content and tool calls."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from coordinator.results import Completion, Delta
from coordinator.sampling import Sampling
from coordinator.text.chat.formats.format import Turn
from coordinator.text.chat.formats.reader import Part
from coordinator.text.reply import ReplyText
from coordinator.text.stops import Stops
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
    """`text` keeps the model's markup where that is readable, unless JSON was asked for.

    Stop strings count in the answer only, not in reasoning or in calls.
    """

    def __init__(self, turn: Turn, is_json: bool, stops: Sequence[str] = ()) -> None:
        self._reader = turn.format.reader(turn)
        self._keeps_markup = turn.format.is_readable and not is_json
        self._stops = Stops(stops) if stops else None
        self._unsure = ""  # the end of the text with its markup, where a stop string may begin
        self._parts: list[Part] = []
        self._num_reasoning = 0

    def read(self, delta: Delta) -> ChatDelta:
        is_last, reader = delta.finish_reason is not None, self._reader
        if self._stops is None:
            text, parts = delta.text, reader.feed(delta.text, is_last)
        else:
            text, parts = self._read_to_stop(delta.text, is_last, self._stops)
        self._parts += parts
        self._num_reasoning += reader.is_reasoning * len(delta.token_ids)
        changes: dict[str, Any] = {
            "text": text if self._keeps_markup else _joined(parts, "content"),
            "finish_reason": "stop" if reader.is_done or self._stop_string else delta.finish_reason,
        }
        return ChatDelta(**vars(delta) | changes, parts=tuple(parts))

    def complete(self, completion: Completion, stop_string: str | None) -> ChatCompletion:
        """`stop_string` is one that ended the reply before its text came here."""
        calls = [part for part in self._parts if part.kind == "call"]
        return ChatCompletion(
            **vars(completion),
            content=_joined(self._parts, "content"),
            reasoning=_joined(self._parts, "reasoning"),
            tool_calls=[{"name": call.name, "arguments": json.loads(call.text)} for call in calls],
            reasoning_tokens=self._num_reasoning,
            stop_string=self._stop_string or stop_string,
        )

    @property
    def _stop_string(self) -> str | None:
        return self._stops.found if self._stops else None

    def _read_to_stop(self, text: str, is_last: bool, stops: Stops) -> tuple[str, list[Part]]:
        """It goes by the letter, so that the text with its markup is cut where the answer is."""
        reader, safe = self._reader, ""
        parts: list[Part] = []
        for letter in [*text, *[""] * is_last]:
            self._unsure += letter
            for part in reader.feed(letter, is_last=not letter):
                if part.kind == "content":
                    _append(parts, part._replace(text=stops.add(part.text)))
                elif stops.found is None:
                    _append(parts, Part("content", stops.flush()), part)
            if stops.found is not None:
                return safe + self._unsure[: max(0, self._unsure.find(stops.found))], parts
            if cut := max(0, len(self._unsure) - reader.num_held - len(stops.held)):
                safe, self._unsure = safe + self._unsure[:cut], self._unsure[cut:]
        if is_last or reader.is_done:
            _append(parts, Part("content", stops.flush()))
            safe += self._unsure
        return safe, parts


def chat_readers(
    tokenizer: Tokenizer, prompt: list[int], sampling: Sampling, turn: Turn
) -> tuple[ReplyText, ChatReply]:
    """What turns a reply's tokens into text, and what tells that text apart."""
    # A hidden marker such as BOS never reaches the answer, so its stop strings are sought earlier.
    hidden = [tokenizer.decode([token_id], special=True) for token_id in tokenizer.end_ids]
    stops = [stop for stop in sampling.stop if any(text and text in stop for text in hidden)]
    reply = ReplyText(tokenizer, prompt, stops, not turn.is_begun, tokenizer.end_ids)
    is_json = sampling.json_object or sampling.json_schema is not None
    return reply, ChatReply(turn, is_json, sampling.stop)


def _append(parts: list[Part], *more: Part) -> None:
    for part in more:
        if parts and parts[-1].kind == part.kind != "call":
            parts[-1] = part._replace(text=parts[-1].text + part.text)
        elif part.text:
            parts.append(part)


def _joined(parts: list[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
