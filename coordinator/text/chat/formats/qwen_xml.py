"""Qwen3-Coder's and Qwen3.5's calls, in which only the tool's schema tells a value's type.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

import re
from typing import Any

from coordinator.text.chat.formats.format import ChatFormat, History, call_part, read_json
from coordinator.text.chat.formats.history import joined
from coordinator.text.chat.formats.reader import Part
from coordinator.text.chat.tools import Tool, Tools, is_plain_string, keywords, string_choices
from coordinator.text.constraints.lark import Rules

_HEAD = re.compile(r"\s*<function=([^>\n]+)>\s*")
_TAIL = re.compile(r"</function>\s*+(?=</tool_call>|\Z)")
_PARAMETER = re.compile(
    rf"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*+(?=<parameter=|{_TAIL.pattern})", re.DOTALL
)
_VALUE_END = "\n</parameter>\n"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as its template writes them
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
    type(None): {"null"},
}


class QwenXml(ChatFormat):
    signs = ("<function=", "<parameter=")
    opener, closer = "<tool_call>", "</tool_call>"

    def history(self, messages: History, source: str) -> History:
        """Qwen3.5's template refuses a second system message."""
        return joined(messages, ("system", "system"))

    def read_calls(self, text: str, tools: Tools) -> tuple[list[Part], str]:
        head = _HEAD.match(text)
        if head is None:
            raise ValueError("not a call")
        name, at = head[1], head.end()
        if text.startswith("{", at):
            arguments, at = read_json(text, at)
            tail = _TAIL.search(text, at)
        else:
            arguments, at = _read_parameters(text, at, tools.find(name))
            tail = _TAIL.match(text, at)
        if tail is None:
            raise ValueError("not a call")
        return [call_part(name, arguments)], text[tail.end() :]

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """Whatever the tags cannot hold to its schema is written as JSON."""
        if tool.has_separable_arguments:
            body = " ".join(_parameter_rule(rules, tool, key) for key in tool.schema["properties"])
        else:
            body = rf'{rules.json(tool.schema, tool.is_strict)} "\n"'
        head, tail = f"\n<function={tool.name}>\n", "</function>\n"
        return f"{rules.text(head)} {body} {rules.text(tail)}"


def _read_parameters(text: str, at: int, tool: Tool | None) -> tuple[dict[str, Any], int]:
    properties, arguments = tool.schema.get("properties") if tool else None, {}
    while parameter := _PARAMETER.match(text, at):
        key, value, at = parameter[1], parameter[2], parameter.end()
        schema = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = _typed(value, schema)
    return arguments, at


def _parameter_rule(rules: Rules, tool: Tool, key: str) -> str:
    schema = tool.schema["properties"][key]
    if is_plain_string(schema):
        value = rules.through(_VALUE_END)
    elif choices := string_choices(schema):
        value = rules.either(rules.text(choice + _VALUE_END) for choice in choices)
    elif keywords(schema) == {"type"} and schema["type"] == "boolean":
        words = ("true", "false", "True", "False")
        value = rules.either(rules.text(word + _VALUE_END) for word in words)
    else:
        value = f"{rules.json(tool.part(schema), tool.is_strict)} {rules.text(_VALUE_END)}"
    head = rules.text(f"<parameter={key}>\n")
    return f"({head} {value})" + "?" * (key not in tool.schema.get("required", ()))


def _typed(text: str, schema: Any) -> Any:
    if is_plain_string(schema) or text in string_choices(schema):
        return text
    source = _PYTHON_WORDS.get(text.strip(), text)
    try:
        value, end = read_json(source)
    except ValueError:
        return text
    allowed = _types(schema)
    is_allowed = allowed is None or allowed & _TYPE_NAMES[type(value)]
    return value if end == len(source) and is_allowed else text


def _types(schema: Any) -> set[str] | None:
    """The names of the types that a schema allows, or None if it does not say."""
    if not isinstance(schema, dict):
        return None
    if kind := schema.get("type"):
        return set(map(str, kind if isinstance(kind, list) else [kind]))
    options = schema.get("anyOf") or schema.get("oneOf")
    found = [*map(_types, options)] if isinstance(options, list) else [None]
    return None if None in found else {name for names in found for name in names or ()}
