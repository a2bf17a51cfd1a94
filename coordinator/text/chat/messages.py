"""Checks a conversation's messages, and gives them the one shape that templates expect."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from stages.errors import StagelineError

_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_TEXT_TYPES = (None, "text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = ("image", "audio", "video", "file", "document")


class _Arguments(dict[str, Any]):
    """Most templates walk a call's arguments. Some print them or add them to text, as JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, text: str) -> str:
        return str(self) + text

    def __radd__(self, text: str) -> str:
        return text + str(self)


def read_messages(messages: Any) -> list[dict[str, Any]]:
    """Copies in which content is one string, and a tool call's arguments are a dict."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise StagelineError(f"The messages are {messages!r:.80}; give a list like {_EXAMPLE}.")
    return [_read_message(message) for message in messages]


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
    if isinstance(part, Mapping):
        names = [part["type"]] if part.get("type") else [k for k in part if part[k] is not None]
        for medium in (m for m in _MEDIA for name in names if m in str(name)):
            raise _media_refusal(medium)


def _media_refusal(medium: str) -> StagelineError:
    return StagelineError(
        f"A message has {medium} input, and only text is supported. Remove the {medium} part."
    )


def _read_message(given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise StagelineError(f"The message {given!r:.80} has no role; write it as in {_EXAMPLE}.")
    # Templates ask whether a key is there, so one with nothing in it must not be.
    message = {key: value for key, value in given.items() if value is not None and value != []}
    for medium in (m for m in _MEDIA if m in message or f"{m}s" in message):
        raise _media_refusal(medium)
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
    may_be_empty = given["role"] in ("assistant", "tool") or "tool_calls" in message
    content = given.get("content")
    return message | {"content": "" if content is None and may_be_empty else text_of(content)}


def _read_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise StagelineError(
            f"A message has the tool call {call!r:.80}; give a list of calls like "
            '{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}.'
        )
    given = function.get("arguments") or {}
    try:
        arguments = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, Mapping):
        raise StagelineError(
            f"A message calls {function['name']!r:.80} with {given!r:.80}; "
            "the arguments must be a JSON object."
        )
    own_id = {} if call.get("id") is None else {"id": str(call["id"])}
    function = {"name": function["name"], "arguments": _Arguments(arguments)}
    return own_id | {"type": "function", "function": function}
