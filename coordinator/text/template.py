"""Chat templates. They come with the model, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from stages.errors import StagelineError, first_line

Message = Mapping[str, Any]
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'


class ChatTemplate:
    def __init__(self, source: str, markers: Mapping[str, str] | None = None) -> None:
        self._source, self._markers = source, markers or {}

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
            raise StagelineError(f"The messages are {messages!r:.80}; give a list like {_EXAMPLE}.")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        given = {"messages": [_checked(message) for message in messages]}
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
            return environment.from_string(self._source)
        except jinja2.TemplateSyntaxError as error:
            raise StagelineError(
                f"The chat template is invalid at line {error.lineno}: {first_line(error)}. "
                "Name a correct one with chat_template."
            ) from None


def _checked(message: Any) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise StagelineError(f"The message {message!r:.80} has no role; write it as in {_EXAMPLE}.")
    content = message.get("content")
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    elif content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise StagelineError(f"A message's content is {content!r:.80}; only text is supported.")
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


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
