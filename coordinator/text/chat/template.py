"""Chat templates. They come with the model, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.sandbox

from coordinator.text.chat.messages import read_messages
from stages.errors import StagelineError, first_line

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(
        self, source: str, markers: Mapping[str, str] | None = None, tool_source: str | None = None
    ) -> None:
        """Some models have a second template, for conversations with tools."""
        self.source, self._markers = source, markers or {}
        self.arguments = (source, dict(self._markers), tool_source)  # they make an equal one
        self._for_tools = self if tool_source is None else ChatTemplate(tool_source, markers)

    def choose(self, has_tools: bool) -> "ChatTemplate":
        return self._for_tools if has_tools else self

    def reads(self, variable: str) -> bool:
        return variable in self._variables

    @cached_property
    def _variables(self) -> set[str]:
        tree = self._compiled.environment.parse(self.source)
        return {node.name for node in tree.find_all(jinja2.nodes.Name)}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        given = {"messages": read_messages(messages)}
        template = self._compiled
        try:
            return template.render({**defaults, **self._markers, **variables, **given})
        except Exception as error:
            raise StagelineError(
                f"The chat template refused these messages: {first_line(error)}. Change them, or "
                "name another template with chat_template."
            ) from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        """Compiled at first use, so that a broken template does not stop raw prompts."""
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        try:
            return environment.from_string(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise StagelineError(
                f"The chat template is invalid at line {error.lineno}: {first_line(error)}. "
                "Name a correct one with chat_template."
            ) from None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks text for training. Here its body is simply kept."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
