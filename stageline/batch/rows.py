"""One row of input, and how its fields become a prompt and its sampling."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.coordinator import Coordinator
from coordinator.intake import Prompt
from coordinator.sampling import Sampling
from coordinator.text.conversation import CHAT_FIELDS, chat_keywords
from coordinator.text.schemas import read_response_format
from stages.errors import StagelineError

PROMPT_FIELDS = frozenset({"prompt", "messages"})
_CHAT_FIELDS = (*CHAT_FIELDS, "chat_template_kwargs")
KNOWN_FIELDS = PROMPT_FIELDS | {"id", "response_format", *_CHAT_FIELDS, *Sampling.model_fields}
_NAME_OF = {name.replace("_", ""): name for name in (*KNOWN_FIELDS, "body")} | {
    "customid": "custom_id",
    "maxcompletiontokens": "max_tokens",
    "maxnewtokens": "max_tokens",
}
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_DECIMAL_COMMA = re.compile(r"\d*,\d+")


@dataclass(frozen=True)
class Row:
    line: int  # where it begins, from 1; the one thing about a row that is sure to be unique
    id: str | int | float | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None  # why it could not be read


def field_name(spelling: str) -> str:
    """`Max Tokens` and `maxTokens` are `max_tokens`. A name that is not ours is only trimmed."""
    return _NAME_OF.get(re.sub(r"[\s_-]", "", spelling).lower(), spelling.strip())


def named(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Fields by their names. A null counts as absent."""
    fields: dict[str, Any] = {}
    for spelling, value in pairs:
        name = field_name(spelling)
        if value is None:
            continue
        if name in KNOWN_FIELDS and name in fields and fields[name] != value:
            raise StagelineError(f"The field {name!r} is given twice. Keep one.")
        fields[name] = value
    return fields


@dataclass(frozen=True)
class Defaults:
    """What holds for every row that does not say otherwise."""

    sampling: Sampling
    chat: bool  # a text prompt is a user's message
    system: str | None

    @classmethod
    def checked(cls, sampling: Sampling | None, chat: bool, system: str | None) -> "Defaults":
        if not isinstance(sampling, Sampling | None):
            raise StagelineError(f"Expected Sampling(...), not {sampling!r:.80}.")
        return cls(sampling or Sampling(), chat or system is not None, system)

    def check_model(self, llm: Coordinator) -> None:
        """Refuse once what would otherwise fail in every row."""
        if self.chat:
            self.prompt(llm, {"prompt": "Hello"})
        if self.sampling.logit_bias or self.sampling.reply_schema is not None:
            llm.generate([0], self.sampling.replace(max_tokens=0))

    def prompt(self, llm: Coordinator, fields: Mapping[str, Any]) -> Prompt:
        prompt, messages = fields.get("prompt"), fields.get("messages")
        if prompt is not None and messages is not None:
            raise StagelineError("The row has both 'prompt' and 'messages'. Keep one.")
        if messages is None:
            if prompt is None:
                raise StagelineError("The row has neither 'prompt' nor 'messages'. Give one.")
            if not (self.chat and isinstance(prompt, str)):
                if fields.get("tool_choice") not in (None, "auto", "none"):
                    raise StagelineError("tool_choice needs a chat. Give 'messages', or --chat.")
                return prompt
            messages = [{"role": "user", "content": prompt}]
        messages = _list_if_json(messages)
        if self.system is not None and _lacks_system(messages):
            messages = [{"role": "system", "content": self.system}, *messages]
        options = {name: _parse_if_json(fields.get(name)) for name in _CHAT_FIELDS}
        return llm.chat_prompt(messages, **chat_keywords(options))

    def sampling_for(self, fields: Mapping[str, Any]) -> Sampling:
        own = {
            name: _from_cell(name, value) if isinstance(value, str) else value
            for name, value in fields.items()
            if name in Sampling.model_fields
        }
        if "response_format" in fields:
            kind = _parse_if_json(fields["response_format"])
            given = read_response_format({"type": kind.strip()} if isinstance(kind, str) else kind)
            own = {"json_object": None, "json_schema": None} | own | given
        return self.sampling.replace(**own) if own else self.sampling


def _lacks_system(messages: Any) -> bool:
    first = messages[0] if isinstance(messages, list) and messages else None
    return isinstance(first, Mapping) and first.get("role") != "system"


def _list_if_json(value: Any) -> Any:
    return _parse_if_json(value, (list,))


def _parse_if_json(value: Any, kinds: tuple[type, ...] = (list, dict, bool)) -> Any:
    """A cell of a table holds these as JSON, but a spreadsheet writes TRUE and FALSE."""
    if bool in kinds and isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return value.strip().lower() == "true"
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, kinds) else value


def _from_cell(name: str, text: str) -> Any:
    if isinstance(Sampling.model_fields[name].default, tuple):
        return _list_if_json(text)
    text = text.strip()
    is_fraction = Sampling.model_fields[name].annotation is float
    if _GROUPED_DIGITS.fullmatch(text) and not (is_fraction and "," not in text):
        raise StagelineError(f"{name}={text!r} is ambiguous. Write it with no thousands separator.")
    return text.replace(",", ".") if is_fraction and _DECIMAL_COMMA.fullmatch(text) else text
