"""The tools that a turn may call, and whether it has to."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from coordinator.text.chat.schema_kinds import DEFINITIONS, is_plain_object
from coordinator.text.constraints.lark import Rules
from coordinator.text.constraints.schemas import Schema, schema_text
from stages.errors import StagelineError

MAX_TOOLS = 1024
_NAME = re.compile(r"[\w.:/-]{1,256}")
_EXAMPLE = '{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}'
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Schema  # of its arguments
    is_strict: bool

    @cached_property
    def has_separable_arguments(self) -> bool:
        """Whether each argument can be held to its own schema, with no regard for the others."""
        return is_plain_object(self.schema) and not _OTHER_REFERENCE.search(json.dumps(self.schema))

    def rule(self, rules: Rules, part: Any = None) -> str:
        """For its arguments in JSON, or for a piece of their schema."""
        schema = self.schema if part is None else self._alone(part)
        return rules.json(schema, self.is_strict, f"schema of the tool {self.name!r}")

    def _alone(self, schema: Any) -> Schema:
        """A piece of the schema, made to stand alone."""
        if not isinstance(schema, dict):
            return {"allOf": [schema]}
        is_needed = '"$ref"' in json.dumps(schema)
        return schema | {k: self.schema[k] for k in DEFINITIONS if is_needed and k in self.schema}


@dataclass(frozen=True)
class Tools:
    offered: tuple[Tool, ...] = ()
    is_required: bool = False
    is_parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.is_required or any(tool.is_strict for tool in self.offered)

    def find(self, name: str) -> Tool | None:
        return next((tool for tool in self.offered if tool.name == name), None)


def read_tools(given: Any, choice: Any, is_parallel: Any) -> Tools:
    """The three are as OpenAI's chat API has them."""
    given = given or []
    if not isinstance(given, list | tuple):
        raise StagelineError(f"The tools are {given!r:.80}; give a list of tools like {_EXAMPLE}.")
    if len(given) > MAX_TOOLS:
        raise StagelineError(f"There are {len(given):,} tools; offer at most {MAX_TOOLS:,}.")
    if not isinstance(is_parallel, bool | None):
        raise StagelineError(f"parallel_tool_calls={is_parallel!r:.80}; give true or false.")
    tools: dict[str, Tool] = {}
    for tool in map(_read_tool, given):
        if tools.setdefault(tool.name, tool) is not tool:
            raise StagelineError(f"Two tools are named {tool.name!r}. Rename one.")
    if choice == "none":
        return Tools()
    if choice in (None, "auto") or (choice == "required" and tools):
        return Tools(tuple(tools.values()), choice == "required", is_parallel is not False)
    function = choice.get("function", choice) if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if isinstance(name, str) and name in tools:
        return Tools((tools[name],), is_required=True, is_parallel=False)
    remedy = f"Use none, auto, required or one of {[*tools]!r:.200}" if tools else "Give tools too"
    raise StagelineError(f"tool_choice={choice!r:.100} cannot be met. {remedy}.")


def _read_tool(given: Any) -> Tool:
    function = given.get("function", given) if isinstance(given, Mapping) else None
    if not isinstance(function, Mapping) or given.get("type", "function") != "function":
        raise StagelineError(f"The tool {given!r:.80} is not supported; give one like {_EXAMPLE}.")
    name = function.get("name")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise StagelineError(
            f"A tool is named {name!r:.80}; use up to 256 letters, digits and any of _ - . : /"
        )
    label, parameters = f"The schema of the tool {name!r}", function.get("parameters")
    schema = {"type": "object"} | json.loads(schema_text(parameters or {"properties": {}}, label))
    if schema["type"] != "object":
        raise StagelineError(f"{label} has the type {schema['type']!r:.80}; it must be 'object'.")
    if is_plain_object(schema):  # the tool would not know what to do with further arguments
        schema["additionalProperties"] = False
    return Tool(name, schema, function.get("strict") is True)
