"""The formats in which tokens set a call's name apart from its JSON: DeepSeek V3's and Kimi's."""

import itertools
import re
from typing import Any

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading
from coordinator.text.chat.formats.format import FramedCalls
from coordinator.text.chat.formats.history import in_order_of_calls, with_ids
from coordinator.text.chat.formats.notation import JSON, add_call, as_json
from coordinator.text.chat.messages import History, Message
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.chat.tools import Tool
from coordinator.text.chat.typescript import declarations
from coordinator.text.constraints.lark import Rules

_NAME = re.compile(r"[^\s<`]*")
_DEEPSEEK_GUIDE = """## Tools
These tools are at your disposal:
{}
Call them in exactly this form, with a tool's own name, and JSON that fits its parameters:
{}

For several calls, repeat all from {} to {}."""


class _MarkedCalls(FramedCalls):
    middle = ""  # between the head and the tail
    fence = ""  # after the arguments
    thought_layout = ("", "</think>")

    @property
    def markers(self) -> tuple[str, ...]:
        return (*super().markers, self.head, self.middle, self.tail)

    def read_name(self, cursor: Cursor) -> Reading[str]:
        """All from the head to the arguments."""
        yield from cursor.blanks()
        name = yield from cursor.run(_NAME)
        yield from cursor.expect(self.middle)
        return name

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect(self.head)
        name = yield from self.read_name(cursor)
        yield from cursor.blanks()
        if (yield from cursor.sees(self.tail)):
            add_call(calls, name, {})
        else:
            yield from JSON.read_call(cursor, name, calls)
        for marker in (self.fence.strip(), self.tail):
            yield from cursor.blanks()
            yield from cursor.accept(marker, may_be_cut=True)


class DeepSeekV31(_MarkedCalls):
    """A call is the head, the name, the middle, the JSON and the tail."""

    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    head, middle, tail = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
    signs: tuple[str, ...] = (opener, middle)
    tokens = (opener,)  # Qwen and Llama that were distilled from R1 have its template only

    def history(self, messages: History, source: str) -> History:
        return in_order_of_calls(messages)

    def guide(self, tools: list[Any]) -> str:
        listed = "".join(
            f"\n### {own['name']}\nDescription: {own.get('description', '')}\n\n"
            f"Parameters: {as_json(own.get('parameters', {}))}\n"
            for own in (tool["function"] for tool in tools)
        )
        example = self._written([("tool_name", "tool_arguments")])
        return _DEEPSEEK_GUIDE.format(listed, example, self.head, self.tail)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        head, tail = rules.text(self._lead(tool.name)), rules.text(self.fence + self.tail)
        return f"{head} {tool.rule(rules)} {tail}"

    def _lead(self, name: str) -> str:
        return self.head + name + self.middle

    def _written(self, calls: list[tuple[str, str]]) -> str:
        texts = (self._lead(name) + arguments + self.fence + self.tail for name, arguments in calls)
        return self.opener + self.gap.join(texts) + self.closer


class DeepSeekV3(DeepSeekV31):
    """And R1. The name follows the word "function" and the middle, and the JSON is fenced."""

    signs = (*DeepSeekV31.signs, "```json")
    fence, gap = "\n```", "\n"
    thought_layout = ("\n", "\n</think>\n\n")

    def history(self, messages: History, source: str) -> History:
        """Its first templates drop calls that come with text, or open only the first section."""
        messages = super().history(messages, source)
        is_mended = "ns.is_first = false" in source
        return messages if is_mended else [*map(self._with_calls_as_text, messages)]

    def read_name(self, cursor: Cursor) -> Reading[str]:
        yield from super().read_name(cursor)
        name = yield from cursor.run(_NAME)
        yield from cursor.blanks()
        if (yield from cursor.accept("```")):
            yield from cursor.accept("json")
        return name

    def _lead(self, name: str) -> str:
        return f"{self.head}function{self.middle}{name}\n```json\n"

    def _with_calls_as_text(self, message: Message) -> Message:
        functions = [call["function"] for call in message.get("tool_calls", ())]
        text = self._written([(own["name"], as_json(own["arguments"])) for own in functions])
        return {"role": "assistant", "content": message["content"] + text} if functions else message


class Kimi(_MarkedCalls):
    """<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>"""

    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    head, middle, tail = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
    signs = (opener, middle)
    calls_end_thought = True

    def history(self, messages: History, source: str) -> History:
        """A call's id is all that names its tool. The model counts them through the whole chat."""
        numbers = itertools.count()
        is_recounted = "loop.index0|string" in source  # that template makes the calls' ids itself

        def make_id(call: Message, _: int, index: int) -> str:
            name = call["function"]["name"] if call else "unknown"
            return f"functions.{name}:{index if is_recounted else next(numbers)}"

        return with_ids(messages, make_id)

    def variables(self, template: ChatTemplate, tools: list[Any]) -> dict[str, Any]:
        """K2.5's own tokenizer gives its template the tools in TypeScript."""
        return {"tools_ts_str": declarations(tools)} if template.reads("tools_ts_str") else {}

    def read_name(self, cursor: Cursor) -> Reading[str]:
        own_id = (yield from super().read_name(cursor)).removeprefix("functions.")
        name, _, number = own_id.rpartition(":")
        return name if number.isdecimal() else own_id

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        own_id = f"{rules.text(f'{self.head}functions.{tool.name}:')} /[0-9]{{1,6}}/"
        return f"{own_id} {rules.text(self.middle)} {tool.rule(rules)} {rules.text(self.tail)}"
