"""MiniMax M3's format, in which objects and arrays are tags inside one another."""

from collections.abc import Callable
from typing import Any

from coordinator.text.chat.formats.calls import Cursor, Reading, Write
from coordinator.text.chat.formats.notation import as_json
from coordinator.text.chat.formats.shape import Shape
from coordinator.text.chat.formats.tags import bare_value_rule, copy_bare_value, read_tag
from coordinator.text.chat.formats.xml_calls import MiniMax
from coordinator.text.chat.schema_kinds import is_plain_object, is_plain_string, keywords
from coordinator.text.chat.tools import Tool
from coordinator.text.constraints.lark import Rules
from coordinator.text.constraints.schemas import MAX_SCHEMA_DEPTH, Schema

_MARK = "]<]minimax[>["  # a token, before every tag
_OPEN, _CLOSE = f"{_MARK}<", f"{_MARK}</"
_ITEM = "item"
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_MOST_TAGGED_DEPTH = 8  # in a grammar, which cannot follow a recursive schema for ever
_MOST_COUNTED_ITEMS = 1000


class MiniMaxM3(MiniMax):
    """<tool_call>
    <invoke name="NAME"><KEY>VALUE</KEY><KEY><item>VALUE</item></KEY></invoke>
    </tool_call>

    Each tag follows the mark. A key whose value is null is left out.
    """

    signs = (_MARK, "<invoke name=")
    opener, closer = f"{_OPEN}tool_call>", f"{_CLOSE}tool_call>"
    head, tail, line_end = f"{_OPEN}invoke name=", f"{_CLOSE}invoke>", ""
    other_markers = (_MARK, "<tool_call>", "</tool_call>")
    thought, thought_layout = ("<mm:think>", "</mm:think>"), ("", "</mm:think>")
    calls_end_thought = closes_no_thought = True

    def copy_arguments(self, cursor: Cursor, tool: Tool | None, write: Write) -> Reading[None]:
        schema = tool.schema if tool else {}
        yield from _Elements(cursor, write).copy_object("invoke", Shape(schema, [schema]), 0)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return rf'{super().call_rule(rules, tool)} "\n"'

    def arguments_rule(self, rules: Rules, tool: Tool) -> str:
        return _ElementRules(rules, tool).members(tool.schema, 0)


class _Elements:
    """Writes tags as JSON. Each method reads from after an opening tag, through its closing one."""

    def __init__(self, cursor: Cursor, write: Write) -> None:
        self._cursor, self._write = cursor, write

    def copy_object(self, tag: str, shape: Shape, depth: int) -> Reading[None]:
        keys: set[str] = set()

        def begin(key: str) -> None:
            self._write(f"{', ' * bool(keys)}{as_json(key)}: ")
            keys.add(key)

        self._write("{")
        while key := (yield from self._next_child(tag)):
            begin(key)
            yield from self._copy_value(key, shape.of_key(key), depth + 1)
        for key in shape.required_keys():
            if key not in keys and shape.of_key(key).is_nullable:
                begin(key)
                self._write("null")
        self._write("}")

    def _copy_array(self, tag: str, shape: Shape, depth: int) -> Reading[None]:
        count = 0
        self._write("[")
        while key := (yield from self._next_child(tag)):
            if key != _ITEM:
                raise ValueError("not an item")
            self._write(", " * bool(count))
            yield from self._copy_value(key, shape.of_item(count), depth + 1)
            count += 1
        self._write("]")

    def _copy_value(self, tag: str, shape: Shape, depth: int) -> Reading[None]:
        """Nothing between the tags may be text, an array, an object or null, in that order."""
        if depth > MAX_SCHEMA_DEPTH:
            raise ValueError("too deep")
        cursor, end, types = self._cursor, f"{_CLOSE}{tag}>", shape.types
        if shape.is_nullable and (yield from cursor.accept(f"null{end}")):
            self._write("null")
            return
        blanks = yield from cursor.blanks()
        if (yield from cursor.sees(end)):
            is_bare = types is None or "string" in types
        else:
            is_bare = is_plain_string(shape.schema) or not (yield from cursor.sees(_OPEN))
        types = types or set()
        if is_bare:
            yield from copy_bare_value(cursor, shape.schema, self._write, self._text(tag, blanks))
        elif (yield from self._sees_array(end, types)):
            yield from self._copy_array(tag, shape, depth)
        elif "object" in types or not (yield from cursor.accept(end)):
            yield from self.copy_object(tag, shape, depth)
        else:
            self._write("null" if shape.is_nullable else as_json(blanks))

    def _sees_array(self, end: str, types: set[str]) -> Reading[bool]:
        if (yield from self._cursor.sees(end)):
            return "array" in types
        may_be_array = "array" in types or "object" not in types
        return may_be_array and (yield from self._cursor.sees(f"{_OPEN}{_ITEM}>"))

    def _text(self, tag: str, start: str) -> Callable[[Write], Reading[None]]:
        """Any other closing tag is a part of it."""

        def copy(write: Write) -> Reading[None]:
            write(start)
            while True:
                yield from self._cursor.copy_until(_CLOSE, write)
                if (yield from self._cursor.accept(f"{tag}>")):
                    return
                write(_CLOSE)

        return copy

    def _next_child(self, tag: str) -> Reading[str | None]:
        """Its key, or None after the closing tag."""
        yield from self._cursor.blanks()
        if (yield from self._cursor.accept(f"{_CLOSE}{tag}>")):
            return None
        if (key := (yield from read_tag(self._cursor, _OPEN))).startswith("/"):
            raise ValueError("the wrong tag is closed")
        return key


class _ElementRules:
    """For one tool. Where tags would be ambiguous or cannot keep to the schema, JSON fills one."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules, self._tool = rules, tool
        self._objects: dict[tuple[int, int], str] = {}  # many references may lead to one

    def members(self, schema: Schema, depth: int) -> str:
        required = {*schema.get("required", ())}
        return " ".join(
            self._element(key, own, depth + 1)
            + "?" * (key not in required or self._shape(own).is_nullable)
            for key, own in schema["properties"].items()
        )

    def _element(self, tag: str, schema: Any, depth: int) -> str:
        rules, shape, end = self._rules, self._shape(schema), f"{_CLOSE}{tag}>"
        if len(shape.options) != 1 or not isinstance(schema, dict):
            value = bare_value_rule(rules, self._tool, schema, end)
        else:
            value = self._value(shape.schema, end, depth)
            if shape.is_nullable and not is_plain_string(shape.schema):
                value = rules.either([value, rules.text(f"null{end}")])
        return rules.rule(f"{rules.text(f'{_OPEN}{tag}>')} {value}")

    def _value(self, schema: Schema, end: str, depth: int) -> str:
        """With its closing tag."""
        rules, is_tagged = self._rules, depth < _MOST_TAGGED_DEPTH
        place = (id(schema.get("properties")), depth)
        if place not in self._objects and is_plain_object(schema) and schema["properties"]:
            inner = self.members(schema, depth) if is_tagged else self._tool.rule(rules, schema)
            self._objects[place] = rules.rule(inner)
        if place in self._objects:
            return f"{self._objects[place]} {rules.text(end)}"
        if is_tagged and (times := _repetition(schema)):
            item = self._element(_ITEM, schema.get("items", {}), depth + 1)
            return f"{item}{times} {rules.text(end)}"
        return bare_value_rule(rules, self._tool, schema, end)

    def _shape(self, schema: Any) -> Shape:
        return Shape(self._tool.schema, [schema])


def _repetition(schema: Schema) -> str | None:
    """As a grammar writes it, for an array that limits only its items and their number."""
    if schema.get("type") != "array" or not keywords(schema) <= _ARRAY_KEYWORDS:
        return None
    least, most = schema.get("minItems", 0), schema.get("maxItems", _MOST_COUNTED_ITEMS)
    is_counted = type(least) is type(most) is int and 0 <= least <= most <= _MOST_COUNTED_ITEMS
    if not (is_counted and most and isinstance(schema.get("items", {}), dict)):
        return None
    return f"{{{least},{schema.get('maxItems', '')}}}"
