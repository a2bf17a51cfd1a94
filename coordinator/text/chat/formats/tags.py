"""Reads and enforces calls that have a tag for each argument, with its text bare in it."""

import re
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading, Write
from coordinator.text.chat.formats.format import FramedCalls
from coordinator.text.chat.formats.history import in_order_of_calls
from coordinator.text.chat.formats.notation import JSON, as_json, escaped, read_json
from coordinator.text.chat.messages import History
from coordinator.text.chat.schema_kinds import is_plain_string, keywords, string_choices, types_of
from coordinator.text.chat.tools import Tool
from coordinator.text.constraints.lark import Rules

T = TypeVar("T")

_NAME = re.compile(r"[^>\n]*")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_JSON_START = re.compile(
    r'(?P<string>")|(?P<array>\[)|(?P<object>\{)|(?P<number>-?\d)'
    r"|(?P<boolean>[Tt]rue|[Ff]alse)|(?P<null>null|None)"
)


class TaggedCalls(FramedCalls):
    """Unless its tag says so, only the tool's schema tells a value's type."""

    key_head, value_end = "", ""  # the first and the last of an argument
    line_end = "\n"  # after the name, each argument and the tail
    is_padded = False  # whether a newline on either side of a value is not a part of it

    @abstractmethod
    def name_tag(self, name: str) -> str:
        """How a call begins, as the template writes it."""

    @abstractmethod
    def key_tag(self, key: str, is_text: bool) -> str:
        """All that comes before a value, as the template writes it."""

    def history(self, messages: History, source: str) -> History:
        return in_order_of_calls(messages)

    def read_name(self, cursor: Cursor) -> Reading[str]:
        return (yield from read_tag(cursor, self.head)).strip("\"'")

    def read_key(self, cursor: Cursor, properties: dict[str, Any]) -> Reading[tuple[str, Any]]:
        """With the schema by which its value is read."""
        key = (yield from read_tag(cursor, self.key_head)).strip("\"'")
        return key, properties.get(key)

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        name = yield from self.read_name(cursor)
        yield from cursor.blanks()
        calls.open(name)
        if (yield from cursor.sees("{")):
            yield from JSON.copy(cursor, calls.write)
            if self.tail:
                yield from cursor.copy_until(self.tail, lambda _: None)
        else:
            yield from self.copy_arguments(cursor, calls.tools.find(name), calls.write)
        calls.close()

    def copy_arguments(self, cursor: Cursor, tool: Tool | None, write: Write) -> Reading[None]:
        """To the call's end, as an object in JSON."""
        write("{")
        if not (yield from self._accept_tail(cursor)):
            yield from self._copy_members(cursor, tool, write)
        write("}")

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """Whatever the tags cannot hold to its schema is written as JSON."""
        if tool.has_separable_arguments:
            body = self.arguments_rule(rules, tool)
        else:
            body = f"{tool.rule(rules)} {rules.text(self.line_end)}"
        head, tail = self.name_tag(tool.name) + self.line_end, self.tail + self.line_end
        return f"{rules.text(head)} {body} {rules.text(tail) if self.tail else ''}"

    def arguments_rule(self, rules: Rules, tool: Tool) -> str:
        return " ".join(self._argument_rule(rules, tool, key) for key in tool.schema["properties"])

    def _argument_rule(self, rules: Rules, tool: Tool, key: str) -> str:
        schema = tool.schema["properties"][key]
        padding, is_text = "\n" * self.is_padded, is_plain_string(schema) or string_choices(schema)
        value = bare_value_rule(rules, tool, schema, padding + self.value_end + self.line_end)
        head = rules.text(self.key_tag(key, bool(is_text)) + padding)
        return f"({head} {value})" + "?" * (key not in tool.schema.get("required", ()))

    def _accept_tail(self, cursor: Cursor) -> Reading[bool]:
        """With no tail, only a whole closer shows that no argument is missing."""
        return cursor.accept(self.tail) if self.tail else cursor.sees(self.closer)

    def _copy_members(self, cursor: Cursor, tool: Tool | None, write: Write) -> Reading[None]:
        properties = tool.schema.get("properties") if tool else None
        properties = properties if isinstance(properties, dict) else {}
        while True:
            key, schema = yield from self.read_key(cursor, properties)
            write(f"{as_json(key)}: ")
            if self.is_padded:
                yield from cursor.accept("\n")
            copy = partial(self._copy_value, cursor, (yield from cursor.blanks()))
            if (yield from copy_bare_value(cursor, schema, write, copy)):
                return
            write(", ")

    def _copy_value(self, cursor: Cursor, start: str, write: Write) -> Reading[bool]:
        """Whether it was the last. An end tag is a part of it, unless the right tags follow."""
        padding, held = "\n" * self.is_padded, ""

        def add(text: str) -> None:
            nonlocal held
            text = held + text
            held = padding * text.endswith(padding)
            write(text.removesuffix(padding))

        add(start)
        while True:
            yield from cursor.copy_until(self.value_end, add)
            tags = self.value_end + (yield from cursor.blanks())
            if (yield from cursor.sees(self.key_head)):
                return False
            if (yield from self._accept_tail(cursor)):
                tags += self.tail + (yield from cursor.blanks())
                for marker in filter(None, (self.closer, self.opener, self.head)):
                    if (yield from cursor.sees(marker, may_be_cut=True)):
                        return True
            add(tags)


def read_tag(cursor: Cursor, head: str) -> Reading[str]:
    """What stands between the head and the closing bracket."""
    yield from cursor.expect(head)
    name = yield from cursor.run(_NAME)
    if not (name and (yield from cursor.accept(">"))):
        raise ValueError("not a tag")
    return name


def copy_bare_value(
    cursor: Cursor, schema: Any, write: Write, copy: Callable[[Write], Reading[T]]
) -> Reading[T]:
    """`copy` reads its text. One that may be JSON waits until it is whole, as it may not be."""
    if _may_be_json((yield from cursor.peek(len("false"))), schema):
        pieces: list[str] = []
        result = yield from copy(pieces.append)
        write(as_json(_typed("".join(pieces), schema)))
    else:
        write('"')
        result = yield from copy(lambda text: write(escaped(text)))
        write('"')
    return result


def bare_value_rule(rules: Rules, tool: Tool, schema: Any, end: str) -> str:
    """For a value that `copy_bare_value` reads as fitting the schema, and for what follows it."""
    if is_plain_string(schema):
        return rules.through(end)
    is_flag = keywords(schema) == {"type"} and schema["type"] == "boolean"
    if words := ["true", "false", "True", "False"] if is_flag else string_choices(schema):
        return rules.either(rules.text(word + end) for word in words)
    return f"{tool.rule(rules, schema)} {rules.text(end)}"


def _may_be_json(start: str, schema: Any) -> bool:
    if is_plain_string(schema) or not (found := _JSON_START.match(start)):
        return False
    allowed = types_of(schema)
    return allowed is None or found.lastgroup in {t.replace("integer", "number") for t in allowed}


def _typed(text: str, schema: Any) -> Any:
    if text in string_choices(schema):
        return text
    try:
        return read_json(_PYTHON_WORDS.get(text.strip(), text.strip()))
    except ValueError:
        return text
