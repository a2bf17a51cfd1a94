"""What the chat formats have in common. A format states only what differs."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading
from coordinator.text.chat.formats.reader import Reader
from coordinator.text.chat.messages import History
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.chat.tools import Tool, Tools
from coordinator.text.constraints.lark import SPACE, TEXT, Rules
from coordinator.text.constraints.schemas import schema_text
from stages.errors import StagelineError


@dataclass(frozen=True)
class Turn:
    """The reply that a prompt asks for."""

    format: "ChatFormat"
    tools: Tools
    may_reason: bool = False
    is_reasoning: bool = False  # the prompt has opened the reasoning already
    is_begun: bool = False  # the prompt holds the beginning of the reply

    def grammar(self, rules: Rules, answer: str | None) -> str:
        if self.is_begun and not self.is_reasoning:
            raise StagelineError(
                "A reply that is begun for the model cannot be held to a schema or to a tool. "
                "Remove the last assistant message."
            )
        return self.format.grammar(rules, self, answer)


class ChatFormat(ABC):
    signs: tuple[str, ...] = ()  # a template that holds all of these is of this format
    tokens: tuple[str, ...] = ()  # if its vocabulary has all of these
    opener, closer = "", ""  # around a call; with no closer, calls run to the end of the reply
    other_openers: tuple[str, ...] = ()  # which the model may write in place of that
    thought = ("<think>", "</think>")
    thought_layout = ("\n", "\n</think>\n\n")  # before and after reasoning, as the model writes it
    other_markers: tuple[str, ...] = ()
    thought_lead = ""  # between the template's last word and reasoning
    answer_lead = ""  # between the template's last word and an answer
    is_readable = True  # whether people can be shown the raw text
    has_bare_calls = False  # whether a reply that begins with { may be a call
    is_spaced = False  # whether a reply begins with blanks that mean nothing
    calls_end_thought = False  # whether the model may call without closing its reasoning
    closes_no_thought = False  # whether a reply with no reasoning may begin with its closer

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(filter(None, (*self.thought, self.opener, self.closer, *self.other_markers)))

    @property
    def own_markers(self) -> tuple[str, ...]:
        """Those that count as markup in an assistant's earlier text."""
        return self.markers

    def reader(self, turn: Turn) -> Reader:
        return Reader(turn)

    def history(self, messages: History, source: str) -> History:
        """Earlier calls and results, as the template with this source wants them."""
        return messages

    def describe(self, tool: Any) -> Any:
        """A tool, as the template wants it."""
        function = {k: v for k, v in tool.get("function", tool).items() if v is not None}
        if not isinstance(function.get("parameters", {}), dict):  # JSON, or a pydantic model
            function["parameters"] = json.loads(schema_text(function["parameters"] or {}, "A tool"))
        if "function" in tool:
            return {**tool, "function": function}
        return {"type": function.pop("type", "function"), "function": function}

    def guide(self, tools: list[Any]) -> str | None:
        """Instructions for the described tools, if its templates show calls but list no tools."""
        return None

    def variables(self, template: ChatTemplate, tools: list[Any]) -> dict[str, Any]:
        """What else the template wants to know of the described tools."""
        return {}

    @abstractmethod
    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """What follows an opener, up to the closer."""

    @abstractmethod
    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """What stands between the opener and the closer."""

    def calls_rule(self, rules: Rules, tools: Tools) -> str:
        """All that follows the first opener."""
        call = f"{self.any_call(rules, tools)} {rules.text(self.closer)}"
        more = f"({SPACE} {rules.text(self.opener)} {call})*" if tools.is_parallel else ""
        return f"{call} {more} {SPACE}"  # a newline must not commit the model to another call

    def any_call(self, rules: Rules, tools: Tools) -> str:
        return rules.either(self.call_rule(rules, tool) for tool in tools.offered)

    def options(self, rules: Rules, tools: Tools, answer: str | None) -> list[str]:
        """What may follow the reasoning. `answer` is the rule for content, unless that is free."""
        options = [] if tools.is_required else [answer or TEXT]
        if tools.offered:
            lead = rules.text if tools.is_required or answer else rules.through
            options.append(f"{lead(self.opener)} {self.calls_rule(rules, tools)}")
        return options

    def grammar(self, rules: Rules, turn: Turn, answer: str | None) -> str:
        body = rules.either(self.options(rules, turn.tools, answer))
        blanks = SPACE * self.is_spaced
        if not (turn.is_reasoning or turn.may_reason):
            return f"{blanks} {body}"
        rest = f"{rules.through(self.thought[1])} {SPACE}"
        if turn.is_reasoning:
            return f"{rest} {body}"
        skip = f" | {rules.text(self.thought[1])}" * self.closes_no_thought
        return f"{blanks} ({rules.text(self.thought[0])} {rest}{skip})? {body}"


class FramedCalls(ChatFormat):
    """Each call has a frame of its own, so several can stand between one opener and its closer."""

    head, tail = "", ""  # the first and the last of a call
    has_section = True  # whether the model does put them all there
    margin, gap = "", ""  # in a section: before the first call, and perhaps between two

    @abstractmethod
    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """From its head to its tail."""

    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        while True:
            yield from self.read_call(cursor, calls)
            yield from cursor.blanks()
            calls.drop_markup()
            if calls.is_full or not (self.head and (yield from cursor.sees(self.head))):
                return

    def calls_rule(self, rules: Rules, tools: Tools) -> str:
        if not self.has_section:
            return super().calls_rule(rules, tools)
        call, gap = self.any_call(rules, tools), f"{rules.text(self.gap)}?" if self.gap else ""
        more = f"({gap} {call})*" if tools.is_parallel else ""
        return f"{rules.text(self.margin)} {call} {more} {rules.text(self.closer)} {SPACE}"
