"""The tools of /v1/responses as the plain functions that chat templates know, and back again.

A tool in a namespace is the function NAMESPACE.NAME. A custom tool, which takes free text, is a
function of one string.
"""

import json
from collections.abc import Callable, Iterable
from typing import Any

from coordinator.grammars import compile_check
from coordinator.text.formats.reader import Part
from coordinator.text.tools import MAX_TOOLS
from stageline.server.body import Json, member, unsupported
from stages.errors import StagelineError

_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Toolbox:
    def __init__(self, tools: Iterable[Any]) -> None:
        self.functions: list[Json] = []
        self._names: dict[str, Json] = {}  # as the client knows each function
        self._checks: dict[str, Callable[[str], bool]] = {}  # one for each custom tool
        for tool in tools:
            if member(tool, "type", str) != "namespace":
                self._add(tool, None, "")
                continue
            lead = member(tool, "description", str, "")
            for index, own in enumerate(member(tool, "tools", list)):
                self._add(own, member(tool, "name", str), "" if index else lead)

    def checked(self, part: Part) -> Part:
        """A custom call's text becomes its input. If that breaks its grammar, it is content."""
        if not self.is_custom(part):
            return part
        text = json.loads(part.text).get("input")
        if isinstance(text, str) and self._checks[part.name](text):
            return part._replace(text=text)
        return Part("content", text if isinstance(text, str) and text else part.text)

    def is_custom(self, part: Part) -> bool:
        return part.name in self._checks

    def names(self, call: Part) -> Json:
        return self._names.get(call.name, {"name": call.name})

    def _add(self, tool: Any, namespace: str | None, lead: str) -> None:
        if (kind := member(tool, "type", str)) not in ("function", "custom"):
            raise StagelineError(
                f"The tool type {kind!r:.40} is not supported; switch it off in the client, and "
                "use function, custom or namespace."
            )
        if len(self.functions) == MAX_TOOLS:  # before any more grammars are compiled
            raise StagelineError(f"There are over {MAX_TOOLS:,} tools; offer fewer.")
        own_name = member(tool, "name", str)
        name, words = _full_name(namespace, own_name), [lead, member(tool, "description", str, "")]
        more = {key: tool[key] for key in ("parameters", "strict") if tool.get(key) is not None}
        if kind == "custom":
            guide, self._checks[name] = _read_format(member(tool, "format", dict, {"type": "text"}))
            words, more = [*words, guide], {"parameters": _ONE_STRING}
        described = {"description": "\n\n".join(filter(None, words))} if any(words) else {}
        self.functions.append({"type": "function", "function": {"name": name} | described | more})
        if namespace:
            self._names[name] = {"name": own_name, "namespace": namespace}


def earlier_call(item: Json) -> Json:
    """A function_call or custom_tool_call item, as a call in a chat message."""
    name = _full_name(member(item, "namespace", str, ""), member(item, "name", str))
    is_custom = item["type"] == "custom_tool_call"
    arguments = {"input": member(item, "input", str)} if is_custom else item.get("arguments")
    return {"id": member(item, "call_id", str), "function": {"name": name, "arguments": arguments}}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _read_format(given: Json) -> tuple[str, Callable[[str], bool]]:
    """What the model is told of a custom tool's input, and what that has to pass."""
    guide = "Give the whole text as the argument `input`."
    if member(given, "type", str) == "text":
        return guide, lambda text: True
    if given["type"] != "grammar" or (syntax := given.get("syntax")) not in ("lark", "regex"):
        raise unsupported("format", given)
    definition = member(given, "definition", str)
    guide += f" It must match this {syntax} grammar:\n{definition}"
    return guide, compile_check(definition, is_regex=syntax == "regex")
