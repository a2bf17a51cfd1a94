"""gpt-oss's harmony format. A reply is several messages, and each one's header names a channel.

<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}
"""

import json
import re
from typing import Any

from coordinator.text.chat.formats.calls import Calls, Cursor, Reading
from coordinator.text.chat.formats.format import ChatFormat, Turn
from coordinator.text.chat.formats.history import one_call_at_a_time
from coordinator.text.chat.formats.notation import JSON
from coordinator.text.chat.formats.reader import Reader
from coordinator.text.chat.formats.scanner import Scanner
from coordinator.text.chat.messages import History
from coordinator.text.chat.tools import Tool
from coordinator.text.constraints.lark import TEXT, Rules

_START, _CHANNEL, _MESSAGE, _END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_HEADER_STARTS = ("<|", "to=", "assistant")


class Harmony(ChatFormat):
    signs = (_CHANNEL, _MESSAGE)
    thought = (f"{_CHANNEL}analysis{_MESSAGE}", _END)
    closer, answer_lead = _END, f"{_CHANNEL}final{_MESSAGE}"
    thought_layout = ("", f"{_END}{_START}assistant{answer_lead}")
    other_markers = (_START, _CHANNEL, _MESSAGE, "<|constrain|>")
    is_readable = False

    @property
    def own_markers(self) -> tuple[str, ...]:
        """Its markers frame turns too, and a reply's text never holds them."""
        return ()

    def reader(self, turn: Turn) -> Reader:
        return _HarmonyReader(turn)

    def history(self, messages: History, source: str) -> History:
        """Its template drops all but a message's first call, silently."""
        history = []
        for message in one_call_at_a_time(messages):
            if thinking := message.get("reasoning_content"):
                message = message | {"thinking": thinking}
                if "tool_calls" in message and message["content"]:  # it takes only one of the two
                    message |= {"thinking": f"{thinking}\n\n{message['content']}", "content": ""}
            history.append(message)
        return history

    def describe(self, tool: Any) -> Any:
        function = {"description": ""} | super().describe(tool)["function"]
        if isinstance(properties := function.get("parameters", {}).get("properties"), dict):
            properties = {name: _with_text_default(own) for name, own in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": properties}
        return {"type": "function", "function": function}

    def read_calls(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        """The text is one message, with its header."""
        header: list[str] = []
        yield from cursor.copy_until(_MESSAGE, header.append)
        recipient = _RECIPIENT.search("".join(header))
        yield from JSON.read_call(cursor, recipient and recipient[1], calls)

    def call_rule(self, rules: Rules, tool: Tool) -> str:
        """The model names the tool after the channel, and its template before."""
        channel, recipient = f"{_CHANNEL}commentary", f" to=functions.{tool.name}"
        headers = (f"{channel}{recipient} <|constrain|>", f"{recipient}{channel} ")
        header = rules.either(rules.text(f"{header}json{_MESSAGE}") for header in headers)
        return f"{header} {tool.rule(rules)}"

    def grammar(self, rules: Rules, turn: Turn, answer: str | None) -> str:
        options = [self.any_call(rules, turn.tools)] if turn.tools.offered else []
        if not turn.tools.is_required:
            options.append(f"{rules.text(self.answer_lead)} {answer or TEXT}")
        rest = f"{rules.through(_END)} {rules.text(f'{_START}assistant')}"
        lead = rest if turn.is_reasoning else f"({rules.text(self.thought[0])} {rest})?"
        return f"{lead} {rules.either(options)}"


def _with_text_default(schema: Any) -> Any:
    """Its template adds the default of a choice to a string, and fails on a number or a null."""
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


class _HarmonyReader(Reader):
    _message: Scanner  # of the latest call

    def _begin(self) -> bool:
        start = self._scanner.peek_past_blanks(max(map(len, _HEADER_STARTS)))
        if start.startswith(_HEADER_STARTS):
            return self._enter(self._header)
        if any(lead.startswith(start) for lead in _HEADER_STARTS):
            return False
        return self._enter(self._say)  # the model has left the header out

    def _header(self) -> bool:
        """It is read only once it is whole."""
        if not (marker := self._scanner.read_until((_MESSAGE, _END))):
            return False
        header = self._scanner.take()
        if marker == _END:  # a message with no body
            return self._enter(self._begin)
        if _RECIPIENT.search(header) and self._tools.offered:
            self._message = Scanner()
            self._message.add(header + _MESSAGE, is_last=False)
            return self._begin_calls(self._message)
        return self._enter(self._reason if f"{_CHANNEL}analysis" in header else self._say)

    def _reason(self) -> bool:
        return bool(self._pass_on("reasoning", (_END, _START))) and self._enter(self._begin)

    def _say(self) -> bool:
        return bool(self._pass_on("content", (_END, _START))) and self._enter(self._begin)

    def _call(self) -> bool:
        """Not even a string goes on past the message's end, so the message has its own scanner."""
        scanner, message = self._scanner, self._message
        text = scanner.read_before(_END)
        message.add(text, is_last=scanner.peek(len(_END)) == _END or scanner.is_last)
        if (is_call := self._advance_calls()) is None:
            return False
        return self._enter(self._skip if is_call else self._give_up)

    def _give_up(self) -> bool:
        return bool(self._pass_on("content", (_END,))) and self._enter(self._begin)

    def _read_calls(self, cursor: Cursor) -> Reading[None]:
        return self._format.read_calls(cursor, self._calls)

    def _skip(self) -> bool:
        """What is left of a call's message."""
        marker = self._scanner.read_until((_END,))
        self._scanner.take()
        return bool(marker) and self._enter(self._begin)
