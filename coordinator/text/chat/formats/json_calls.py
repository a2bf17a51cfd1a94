"""The formats whose calls are JSON: Hermes (also SmolLM3), Llama 3, Mistral, Granite, Nemotron."""

import json
import re
from typing import Any

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading
from coordinator.text.chat.formats.format import ChatFormat
from coordinator.text.chat.formats.history import (
    in_order_of_calls,
    joined,
    one_call_at_a_time,
    with_hermes_calls,
    with_short_ids,
)
from coordinator.text.chat.formats.notation import JSON, add_call
from coordinator.text.chat.messages import History
from coordinator.text.chat.tools import Tool, Tools
from coordinator.text.constraints.lark import SPACE, Rules

_SEPARATORS = re.compile(r"[\s,;]*")
_NAME, _ID = re.compile(r"[^\s\[\]{]*"), re.compile(r"\w*")


class _JsonCalls(ChatFormat):
    """A call is {"name": ..., "arguments": ...}. Several may come in a list, or one by one."""

    arguments_key = "arguments"

    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.blanks()
        is_list = yield from cursor.accept("[")
        while True:
            yield from self._read_call(cursor, calls)
            yield from cursor.run(_SEPARATORS)
            if is_list and (yield from cursor.accept("]")):
                is_list = False
                yield from cursor.run(_SEPARATORS)
            if not (yield from cursor.sees("{")):
                return

    def _read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """Arguments that come before the name, or in quotes, have to wait for the call's end."""
        fields: dict[str, Any] = {}
        is_open = False
        yield from cursor.expect("{")
        while True:
            key = str((yield from JSON.read(cursor)))
            yield from cursor.expect(":")
            yield from cursor.blanks()
            may_open = key in ("arguments", "parameters") and "name" in fields and not is_open
            if may_open and (yield from cursor.sees("{")):
                calls.open(self._checked(fields["name"], calls.tools))
                is_open = True
                yield from JSON.copy(cursor, calls.write)
            else:
                fields[key] = yield from JSON.read(cursor)
            yield from cursor.blanks()
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if is_open:
            calls.close()
        else:
            arguments = fields.get("arguments", fields.get("parameters")) or {}
            add_call(calls, self._checked(fields.get("name"), calls.tools), arguments)

    def _checked(self, name: Any, tools: Tools) -> Any:
        if self.has_bare_calls and not tools.find(name):
            raise ValueError("an answer that happens to be JSON")
        return name

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        # In JSON's own words at first, or the lexer could not tell it from an answer in JSON.
        head = ("{", '"name"', ":", " ", json.dumps(tool.name, ensure_ascii=False), ",", " ")
        words = " ".join(map(rules.text, (*head, f'"{self.arguments_key}"', ": ")))
        return f'{words} {tool.rule(rules)} "}}"'


class Hermes(_JsonCalls):
    opener, closer = "<tool_call>", "</tool_call>"

    def any_call(self, rules: Rules, tools: Tools) -> str:
        return rf'"\n" {super().any_call(rules, tools)} "\n"'


class SmolLm3(Hermes):
    signs = ("xml_tools",)
    thought_layout = ("\n", "\n</think>\n")

    def history(self, messages: History, source: str) -> History:
        """Its template prints only a message's text, so calls and their reasoning go into that."""
        messages = in_order_of_calls(messages)
        return messages if "tool_calls" in source else [*map(self._with_calls_as_text, messages)]

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        spelt, reasoning = with_hermes_calls(message), message.get("reasoning_content")
        if not (reasoning and "tool_calls" in message):
            return spelt
        thought = self.thought[0] + reasoning.strip("\n").join(self.thought_layout)
        return spelt | {"content": thought + spelt["content"]}


class Llama3(_JsonCalls):
    signs: tuple[str, ...] = ("<|start_header_id|>", "ipython")
    opener, arguments_key, has_bare_calls = "<|python_tag|>", "parameters", True

    def history(self, messages: History, source: str) -> History:
        return one_call_at_a_time(messages)

    def options(self, rules: Rules, tools: Tools, answer: str | None) -> list[str]:
        options = [] if tools.is_required else [answer or r"/[^{\s](?s:.*)/"]
        return options + ([self.any_call(rules, tools)] if tools.offered else [])


class _CallList(_JsonCalls):
    def calls_rule(self, rules: Rules, tools: Tools) -> str:
        call = self.any_call(rules, tools)
        more = f'(", " {call})*' if tools.is_parallel else ""
        return f'{SPACE} "[" {call} {more} "]"'


class Granite(_CallList):
    signs: tuple[str, ...] = ("<|tool_call|>", "<|start_of_role|>")
    opener, other_openers = "<|tool_call|>", ("<tool_call>",)  # Granite 3.1 writes the second

    def history(self, messages: History, source: str) -> History:
        """Its templates print only a message's text, so its calls have to be in that."""
        return messages if "tool_calls" in source else [*map(self._with_calls_as_text, messages)]

    def _with_calls_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        calls = [call["function"] for call in message.get("tool_calls", ())]
        text = f"{message['content']}{self.opener}{json.dumps(calls, ensure_ascii=False)}"
        return message | {"content": text} if calls else message


class Nemotron(_CallList):
    """Nemotron Nano v2's. Nemotron 3 has Qwen's XML."""

    signs = ("<TOOLCALL>", "<AVAILABLE_TOOLS>")
    opener, closer = "<TOOLCALL>", "</TOOLCALL>"

    def history(self, messages: History, source: str) -> History:
        return in_order_of_calls(messages)

    def calls_rule(self, rules: Rules, tools: Tools) -> str:
        return f"{super().calls_rule(rules, tools)} {rules.text(self.closer)} {SPACE}"


class Mistral(_CallList):
    signs: tuple[str, ...] = ("[TOOL_CALLS]",)
    opener, thought = "[TOOL_CALLS]", ("[THINK]", "[/THINK]")
    thought_layout = ("", "[/THINK]")

    def history(self, messages: History, source: str) -> History:
        """Its templates insist on short ids and on one system message."""
        messages = joined(messages, ("system", "system"))
        if "must alternate" in source:  # a result does not count as a turn between two of a user's
            messages = joined(messages, ("tool", "user"))
        if "loop.last and system_message" in source:
            messages = _system_in_last_question(messages)
        if self.thought[0] in source:
            messages = [*map(self._with_reasoning_as_text, messages)]
        return with_short_ids(messages)

    def _with_reasoning_as_text(self, message: dict[str, Any]) -> dict[str, Any]:
        reasoning = message.get("reasoning_content", "")
        text = reasoning.join(self.thought) + message["content"]
        return message | {"content": text} if reasoning else message


class MistralNamed(Mistral):
    """From Mistral Small 3.2 on, a call is [TOOL_CALLS]name[ARGS]{...}."""

    signs = ("[TOOL_CALLS]", "[ARGS]")
    other_markers = ("[ARGS]", "[CALL_ID]")

    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.blanks()
        name = yield from cursor.run(_NAME)
        yield from cursor.blanks()
        if (yield from cursor.accept("[CALL_ID]")):
            yield from cursor.run(_ID)
        yield from cursor.accept("[ARGS]")
        yield from JSON.read_call(cursor, name, calls)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        return f"{rules.text(f'{tool.name}[ARGS]')} {tool.rule(rules)}"

    def calls_rule(self, rules: Rules, tools: Tools) -> str:
        return ChatFormat.calls_rule(self, rules, tools)


def _system_in_last_question(messages: History) -> History:
    """Older templates put it there themselves, but drop it once a call or a result follows."""
    system, *rest = messages
    questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if system["role"] != "system" or not questions:
        return messages
    last = rest[questions[-1]]
    rest[questions[-1]] = last | {"content": f"{system['content']}\n\n{last['content']}"}
    return rest
