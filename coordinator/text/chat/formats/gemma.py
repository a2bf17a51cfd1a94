"""Gemma 4's calls, whose keys are bare and whose strings have a token for a quote, not escapes.

<|tool_call>call:NAME{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

import re
from typing import Any

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading, Write
from coordinator.text.chat.formats.format import ChatFormat
from coordinator.text.chat.formats.history import with_results, with_short_ids
from coordinator.text.chat.formats.notation import Json, as_json, escaped
from coordinator.text.chat.messages import History
from coordinator.text.chat.schema_kinds import (
    is_plain_object,
    is_plain_string,
    keywords,
    string_choices,
)
from coordinator.text.chat.tools import Tool
from coordinator.text.constraints.lark import Rules

_QUOTE = '<|"|>'
_NAME = re.compile(r"[^\s{]*")


class _Notation(Json):
    def copy_string(self, cursor: Cursor, write: Write) -> Reading[bool]:
        if not (yield from cursor.accept(_QUOTE)):
            return (yield from super().copy_string(cursor, write))
        write('"')
        yield from cursor.copy_until(_QUOTE, lambda text: write(escaped(text)))
        write('"')
        return True

    def spell(self, word: str, is_key: bool) -> str:
        if is_key:
            return as_json(word)
        return "null" if word == "None" else super().spell(word, is_key)


class Gemma4(ChatFormat):
    signs = ("<|tool_call>",)
    opener, closer = "<|tool_call>", "<tool_call|>"
    thought = ("<|channel>thought", "<channel|>")
    thought_layout = ("\n", "\n<channel|>")
    other_markers = (_QUOTE, "<|channel>")
    is_readable = False

    def history(self, messages: History, source: str) -> History:
        """Its first templates take results only as a part of the message that called."""
        messages = [part for message in messages for part in _words_first(message, source)]
        if "tool_call_id" in source:
            return with_short_ids(messages)  # by which it finds the name of each result
        folded = []
        for message, pairs in with_results(messages):
            responses = [
                {
                    "name": call["function"]["name"] if call else "tool",
                    "response": result["content"],
                }
                for call, result in pairs
                if result
            ]
            folded.append(message | {"tool_responses": responses} if responses else message)
        return folded

    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("call:")
        yield from _Notation().read_call(cursor, (yield from cursor.run(_NAME)), calls)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """Whatever its own notation cannot hold to the schema is written as JSON."""
        if tool.has_separable_arguments:
            body = _object_rule(rules, tool, tool.schema)
        else:
            body = tool.rule(rules)
        return f"{rules.text(f'call:{tool.name}')} {body}"


def _words_first(message: dict[str, Any], source: str) -> History:
    """Its templates put a calling message's text after the results, where it ends the turn."""
    if not ("tool_calls" in message and message["content"]):
        return [message]
    if "reasoning_content" not in source:
        return [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
    thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return [message | {"content": "", "reasoning": thought, "reasoning_content": thought}]


def _value_rule(rules: Rules, tool: Tool, schema: Any) -> str:
    if is_plain_string(schema):
        return f"{rules.text(_QUOTE)} {rules.through(_QUOTE)}"
    if choices := string_choices(schema):
        return rules.either(rules.text(_QUOTE + choice + _QUOTE) for choice in choices)
    if is_plain_object(schema):
        return _object_rule(rules, tool, schema)
    if keywords(schema) == {"type", "items"} and schema["type"] == "array":
        item = rules.rule(_value_rule(rules, tool, schema["items"]))
        return f'"[" ({item} ("," {item})*)? "]"'
    return tool.rule(rules, schema)


def _object_rule(rules: Rules, tool: Tool, schema: Any) -> str:
    """Keys come sorted, as in its template. It is built from the last one backwards."""
    required = set(schema.get("required", ()))
    rest = first = '"}"'  # what may follow another key, and what may follow the brace
    for key in sorted(schema["properties"], key=str.lower, reverse=True):
        value = _value_rule(rules, tool, schema["properties"][key])
        entry = rules.rule(f"{rules.text(f'{key}:')} {value}")
        first = rules.either([f"{entry} {rest}", *([] if key in required else [first])])
        rest = rules.either([f'"," {entry} {rest}', *([] if key in required else [rest])])
    return f'"{{" {first}'
