"""The formats with a tag for each argument: Qwen XML, MiMo, GLM, MiniMax and DeepSeek's DSML."""

import re
from typing import Any

from coordinator.text.chat.formats.calls import Cursor, Reading
from coordinator.text.chat.formats.history import joined
from coordinator.text.chat.formats.notation import as_json
from coordinator.text.chat.formats.tags import TaggedCalls, read_tag
from coordinator.text.chat.messages import History
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.chat.tools import Tool
from coordinator.text.constraints.lark import Rules

_BARE_NAME = re.compile(r"[^\s<{]*")
_DSML = "｜DSML｜"
_DSML_KEY = re.compile(r'"([^"]*)"(?:\s+string="(true|false)")?\s*')
_DSML_GUIDE = """## Tools

These functions are at your disposal. To call one or several, put such a block into your reply:
{}

A parameter whose value is a string has string="true", and its text stands there as it is, with \
no quotes or escapes. Any other has string="false", and its value is JSON.

The results come back in {}. In thinking mode, think about them before you go on.

Each function's JSON Schema:
{}
"""


class QwenXml(TaggedCalls):
    """<tool_call> <function=NAME> <parameter=KEY> VALUE </parameter> </function> </tool_call>

    Each of these has a line of its own.
    """

    signs: tuple[str, ...] = ("<function=", "<parameter=")
    opener, closer, has_section = "<tool_call>", "</tool_call>", False
    head, tail = "<function=", "</function>"
    key_head, value_end, is_padded = "<parameter=", "</parameter>", True

    def history(self, messages: History, source: str) -> History:
        """Qwen3.5's template refuses a second system message."""
        return super().history(joined(messages, ("system", "system")), source)

    def name_tag(self, name: str) -> str:
        return f"\n{self.head}{name}>"

    def key_tag(self, key: str, is_text: bool) -> str:
        return f"{self.key_head}{key}>"


class MiMo(QwenXml):
    """A value is on the line of its tags, so a newline at either end is its own."""

    signs = (*QwenXml.signs, "value_1</parameter>")
    thought_layout, is_padded = ("", "</think>"), False


class Glm45(TaggedCalls):
    """<tool_call>NAME <arg_key>KEY</arg_key> <arg_value>VALUE</arg_value> </tool_call>

    Each of these has a line of its own.
    """

    signs = ("<arg_key>", "<arg_value>")
    opener, closer, has_section = "<tool_call>", "</tool_call>", False
    key_head, value_end = "<arg_key>", "</arg_value>"
    other_markers = (key_head, "</arg_key>", "<arg_value>", value_end)
    thought_layout, is_spaced = ("", "</think>\n"), True
    thought_lead = answer_lead = "\n"

    def name_tag(self, name: str) -> str:
        return name

    def key_tag(self, key: str, is_text: bool) -> str:
        return f"<arg_key>{key}</arg_key>{self.line_end}<arg_value>"

    def read_name(self, cursor: Cursor) -> Reading[str]:
        yield from cursor.blanks()
        return (yield from cursor.run(_BARE_NAME))

    def read_key(self, cursor: Cursor, properties: dict[str, Any]) -> Reading[tuple[str, Any]]:
        pieces: list[str] = []
        yield from cursor.expect(self.key_head)
        yield from cursor.copy_until("</arg_key>", pieces.append)
        yield from cursor.expect("<arg_value>")
        key = "".join(pieces).strip()
        return key, properties.get(key)


class Glm47(Glm45):
    """From GLM-4.7 on, there are no newlines."""

    signs = ("<arg_key>", "</arg_key><arg_value>")
    thought_layout, is_spaced = ("", "</think>"), False
    thought_lead = answer_lead = line_end = ""


class MiniMax(TaggedCalls):
    """<minimax:tool_call>
    <invoke name="NAME">
    <parameter name="KEY">VALUE</parameter>
    </invoke>
    </minimax:tool_call>
    """

    signs = ("<minimax:tool_call>", "<invoke name=")
    opener, closer, margin = "<minimax:tool_call>", "</minimax:tool_call>", "\n"
    head, tail = "<invoke name=", "</invoke>"
    key_head, value_end = "<parameter name=", "</parameter>"

    def name_tag(self, name: str) -> str:
        return f'{self.head}"{name}">'

    def key_tag(self, key: str, is_text: bool) -> str:
        return f'{self.key_head}"{key}">'


class Dsml(MiniMax):
    """DeepSeek V3.2's. Each tag has a token after its bracket, and a key says if it is of text."""

    signs = (_DSML, "function_calls>")
    opener, closer = f"<{_DSML}function_calls>", f"</{_DSML}function_calls>"
    head, tail = f"<{_DSML}invoke name=", f"</{_DSML}invoke>"
    key_head, value_end = f"<{_DSML}parameter name=", f"</{_DSML}parameter>"
    other_markers = (_DSML,)
    thought_layout, is_spaced = ("", "</think>"), True
    results_tag, listing = "<function_results>", "<functions>\n{}\n</functions>"

    def guide(self, tools: list[Any]) -> str:
        values = (("$TEXT_PARAMETER", True, "$TEXT"), ("$OTHER_PARAMETER", False, "$JSON"))
        arguments = (self.key_tag(key, own) + value + self.value_end for key, own, value in values)
        example = (self.opener, self.name_tag("$FUNCTION"), *arguments, self.tail, self.closer)
        schemas = "\n".join(as_json(tool["function"]) for tool in tools)
        listed = self.listing.format(schemas)
        return _DSML_GUIDE.format("\n".join(example), self.results_tag, listed)

    def key_tag(self, key: str, is_text: bool) -> str:
        return f'{self.key_head}"{key}" string="{as_json(is_text)}">'

    def read_key(self, cursor: Cursor, properties: dict[str, Any]) -> Reading[tuple[str, Any]]:
        if not (found := _DSML_KEY.fullmatch((yield from read_tag(cursor, self.key_head)))):
            raise ValueError("not a key")
        key, is_text = found.groups()
        return key, {"true": {"type": "string"}, "false": {}}.get(is_text, properties.get(key))

    def arguments_rule(self, rules: Rules, tool: Tool) -> str:
        """In the model's own encoding, a call with no arguments has an empty line."""
        return rf'{super().arguments_rule(rules, tool)} "\n"?'


class DsmlV4(Dsml):
    signs = (_DSML, "tool_calls>")
    opener, closer = f"<{_DSML}tool_calls>", f"</{_DSML}tool_calls>"
    results_tag, listing = "<tool_result>", "{}"

    def variables(self, template: ChatTemplate, tools: list[Any]) -> dict[str, Any]:
        """The built-in template has no words of its own for them."""
        return {"tools_guide": self.guide(tools)} if template.reads("tools_guide") else {}
