"""Checks a conversation's messages, and gives them the one shape that templates expect."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from coordinator.text.constraints.schemas import MAX_SCHEMA_DEPTH, is_deeper
from stages.errors import StagelineError

Message = dict[str, Any]  # as `read_messages` gives them
History = list[Message]

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TEXT_TYPES = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = ("image", "audio", "video", "file", "document")
_LEFT_OUT = "[Left out: {} input. The model reads only text.]"
_SURROGATE = re.compile(r"[\ud800-\udfff]")  # what is left of a character that was cut in half


class _Arguments(dict[str, Any]):
    """Most templates walk a call's arguments. Some print them or add them to text, as JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def read_messages(messages: Any) -> History:
    """Copies in which content is one string, and a tool call's arguments are a dict.

    A user can change instructions and the newest question, but not an agent's history. So what
    cannot be shown to the model is refused in those, and becomes a short note anywhere else.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise StagelineError(f"The messages are {messages!r:.80}; give a list like {_EXAMPLE}.")
    return [_read_message(m, at == len(messages)) for at, m in enumerate(messages, 1)]


def text_of(content: Any) -> str:
    """Text, or a list of text parts."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        _refuse_media(content)
        raise StagelineError(f"A message's content is {content!r:.80}; only text is supported.")
    return "\n".join(map(_read_part, content))


def _read_part(part: Any) -> str:
    _refuse_media(part)
    if isinstance(part, Mapping):
        kind = part.get("type")
        text = part.get("refusal" if kind == "refusal" else "text")
        if isinstance(text, str) and kind in (*_TEXT_TYPES, "refusal"):
            return text
    raise StagelineError(
        f"A message has the part {part!r:.80}; only text is supported, as in "
        '{"type": "text", "text": "Hello"}.'
    )


def _refuse_media(part: Any) -> None:
    if medium := _medium_of(part):
        raise _media_refusal(medium)


def _medium_of(part: Any) -> str | None:
    if not isinstance(part, Mapping):
        return None
    names = [part["type"]] if part.get("type") else [k for k in part if part[k] is not None]
    return next((m for m in _MEDIA for name in names if m in str(name)), None)


def _media_refusal(medium: str) -> StagelineError:
    return StagelineError(
        f"A message has {medium} input, and only text is supported. Remove the {medium} part."
    )


def _earlier_text(content: Any) -> str:
    parts = content if isinstance(content, list | tuple) else [content]
    return _SURROGATE.sub("\ufffd", "\n".join(map(_earlier_part, parts)))


def _earlier_part(part: Any) -> str:
    """A tool's result may be any JSON."""
    if isinstance(part, str):
        return part
    with contextlib.suppress(StagelineError):
        return _read_part(part)
    source = part.get("source") if isinstance(part, Mapping) else None
    if isinstance(source, Mapping) and source.get("type") == "text":  # a document of plain text
        return str(source.get("data"))
    if medium := _medium_of(part):
        return _LEFT_OUT.format(medium)
    return _as_json(part) or _LEFT_OUT.format("data")


def _as_json(value: Any) -> str | None:
    if isinstance(value, dict | list) and is_deeper(value, MAX_SCHEMA_DEPTH):
        return None
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError, RecursionError):
        return None


def _read_message(given: Any, is_last: bool) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise StagelineError(f"The message {given!r:.80} has no role; write it as in {_EXAMPLE}.")
    # Templates ask whether a key is there, so one with nothing in it must not be.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    role, notes = given["role"], []
    is_earlier = role in ("assistant", "tool") or (role == "user" and not is_last)
    for medium, key in ((m, key) for m in _MEDIA for key in (m, f"{m}s") if key in message):
        if not is_earlier:
            raise _media_refusal(medium)
        del message[key]
        notes.append(_LEFT_OUT.format(medium))
    if "function_call" in message:
        raise StagelineError("A message has function_call, which is not supported; use tool_calls.")
    if "tool_calls" in message:
        calls = message["tool_calls"]
        message["tool_calls"] = [*map(_read_call, calls if isinstance(calls, list) else [None])]
    if isinstance(message.get("reasoning"), str):
        message.setdefault("reasoning_content", message["reasoning"])
    for key in ("reasoning_content", "tool_call_id", "name"):
        if not isinstance(message.get(key, ""), str):
            raise StagelineError(f"A message's {key} is {message[key]!r:.80}; give text.")
    if "reasoning_content" in message:
        message["reasoning_content"] = _earlier_text(message["reasoning_content"])
    content = given.get("content")
    if content is None and (role in ("assistant", "tool") or "tool_calls" in message):
        content = ""
    is_shaped = role == "tool" or isinstance(content, str | list | tuple)
    text = _earlier_text(content) if is_earlier and is_shaped else text_of(content)
    return message | {"content": "\n".join(filter(None, (text, *notes)))}


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise StagelineError(
            f"A message has the tool call {call!r:.80}; give a list of calls like "
            '{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}.'
        )
    own_id = {} if call.get("id") is None else {"id": str(call["id"])}
    arguments = _Arguments(_read_arguments(function.get("arguments")))
    function = {"name": function["name"], "arguments": arguments}
    return own_id | {"type": "function", "function": function}


def _read_arguments(given: Any) -> Mapping[str, Any]:
    """Templates need an object, also for a call that was cut off."""
    value = given
    with contextlib.suppress(ValueError, RecursionError):
        while isinstance(value, str):  # some clients quote them twice
            value = json.loads(value) if value.strip() else None
    if not value:
        return {}
    value = dict(value) if isinstance(value, Mapping) else value
    if isinstance(value, dict) and (text := _as_json(value)):
        return json.loads(_earlier_text(text)) if _SURROGATE.search(text) else value
    shown = _earlier_text(given if isinstance(given, str) else _as_json(given) or "")
    return {"note": f"The arguments were no valid JSON object. They began: {shown:.200}"}
