"""How a row's fields become a prompt and its sampling."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.coordinator import Coordinator
from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling, without_unset
from coordinator.text.chat.conversation import chat_keywords
from coordinator.text.constraints.schemas import read_response_format
from coordinator.text.tokenizer import Tokenizer, check_unicode
from coordinator.text.tokenizers.control import Allowance, Quoter
from stageline.batch.input.rows import CHAT_OPTIONS, SAMPLING_COLUMNS, Row
from stageline.server.apis.chat import Chat
from stageline.server.apis.choices import Choices
from stages.errors import StagelineError

_MAX_TEMPERATURE = 5
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_DECIMAL_COMMA = re.compile(r"\d*,\d+")


@dataclass(frozen=True)
class Defaults:
    """What holds for every row that does not say otherwise."""

    sampling: Sampling
    chat: bool | None  # whether a text prompt is a user's message; None: if there is a template
    system: str | None
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    limits_completions: bool = True  # to the default length of /v1/completions
    sampling_columns: frozenset[str] = SAMPLING_COLUMNS

    @classmethod
    def checked(
        cls,
        sampling: Sampling | None,
        chat: bool | None,
        system: str | None,
        raw: bool = False,
        chat_template_kwargs: Mapping[str, Any] | str | None = None,
    ) -> "Defaults":
        if not isinstance(sampling, Sampling | None):
            raise StagelineError(f"Expected Sampling(...), not {sampling!r:.80}.")
        chat = True if system is not None else chat
        if raw and chat:
            raise StagelineError("--chat and --system need the chat template; drop --raw.")
        variables = chat_keywords({"chat_template_kwargs": _parse_if_json(chat_template_kwargs)})
        try:
            variables = json.loads(json.dumps(variables))  # as the resume record holds them
        except (TypeError, ValueError) as error:
            raise StagelineError(f"chat_template_kwargs is no JSON: {error}. Correct it.") from None
        return cls(sampling or Sampling(), False if raw else chat, system, variables)

    def check_model(self, llm: Coordinator) -> None:
        """Refuse once what would otherwise fail in every row."""
        if self.chat:
            self.prompt(llm, Row(0, fields={"prompt": "Hello"}))
        if self.sampling.logit_bias or self.sampling.is_structured:
            llm.generate([0], self.sampling.replace(max_tokens=0))

    def plan(self, llm: Coordinator, row: Row) -> tuple[Choices, list[Prompt], list[Sampling]]:
        """For an OpenAI line. What neither it nor the job sets is as the server has it."""
        assert row.request is not None
        body, is_chat = {**row.fields}, isinstance(row.request, Chat)
        if self.sampling.wants_logprobs and "logprobs" not in body:
            body["logprobs"] = True if is_chat else self.sampling.top_logprobs
        if is_chat:
            body["messages"] = self._with_system(body["messages"])
            own = chat_keywords({"chat_template_kwargs": body.get("chat_template_kwargs")})
            body["chat_template_kwargs"] = {**self.chat_template_kwargs, **own}
        else:
            body.setdefault("echo", self.sampling.echo)
        request = row.request.read(body)
        prompts, choices = request.plan(llm, self._request_defaults)
        if self.chat and not is_chat:
            prompts = [self.prompt(llm, Row(row.line, fields={"prompt": own})) for own in prompts]
        return request, prompts, choices

    def prompt(self, llm: Coordinator, row: Row) -> Prompt:
        fields = row.fields
        if "prompt" not in fields:
            messages = _list_if_json(fields["messages"])
        elif _is_conversation(fields["prompt"]):
            messages = fields["prompt"]
        elif isinstance(fields["prompt"], str) and self._is_chat(llm):
            messages = [{"role": "user", "content": fields["prompt"]}]
        elif fields.get("tool_choice") in (None, "auto", "none"):
            return _raw_prompt(llm, row)
        else:
            raise StagelineError("tool_choice needs a chat. Give 'messages', or --chat.")
        messages = self._with_system(messages)
        options = {name: _parse_if_json(fields.get(name)) for name in CHAT_OPTIONS}
        return llm.chat_prompt(messages, **{**self.chat_template_kwargs, **chat_keywords(options)})

    def sampling_for(self, row: Row) -> Sampling:
        own = self._own(row)
        if "response_format" in row.fields:
            kind = _parse_if_json(row.fields["response_format"])
            given = read_response_format({"type": kind.strip()} if isinstance(kind, str) else kind)
            own = dict.fromkeys(("json_object", "json_schema", "structured_outputs")) | own | given
        return self.sampling.replace(**own) if own else self.sampling

    def max_tokens(self, row: Row) -> int | None:
        """As `sampling_for` or `plan` has it, at less cost. None also for a bad value."""
        try:
            if row.request is not None:
                return row.request.sampling_over(self._request_defaults).max_tokens
            limit = self._own(row).get("max_tokens", self.sampling.max_tokens)
            return None if limit is None else int(float(limit))
        except (StagelineError, TypeError, ValueError, OverflowError):
            return None

    @functools.cached_property
    def _request_defaults(self) -> dict[str, Any]:
        given = self.sampling.model_dump(exclude_unset=True)
        return given if self.limits_completions else {"max_tokens": None} | given

    def _own(self, row: Row) -> dict[str, Any]:
        given = ((n, value) for n, value in row.fields.items() if n in self.sampling_columns)
        return without_unset({n: _from_cell(n, v) if isinstance(v, str) else v for n, v in given})

    def _with_system(self, messages: Any) -> Any:
        if self.system is not None and _lacks_system(messages):
            return [{"role": "system", "content": self.system}, *messages]
        return messages

    def _is_chat(self, llm: Coordinator) -> bool:
        return bool(llm.tokenizer and llm.tokenizer.template) if self.chat is None else self.chat


def refuse_likely_data(row: Row) -> None:
    """This ends the job, since the same column's low values would pass for settings."""
    value = None if row.is_openai else row.fields.get("temperature")
    is_high = False
    with contextlib.suppress(ValueError):
        is_high = value is not None and float(str(value).replace(",", ".")) > _MAX_TEMPERATURE
    if is_high:
        raise StagelineError(
            f"A temperature of {value!s:.20} is above {_MAX_TEMPERATURE}, so it is likely data and "
            "no setting. Say so with --keep temperature or --template, or rename the column."
        )


def _raw_prompt(llm: Coordinator, row: Row) -> Prompt:
    """A template's own text may hold control tokens, and the cells in it stay text."""
    text, tokenizer = row.fields["prompt"], llm.tokenizer
    if not row.pieces or tokenizer is None:
        return text
    context = llm.status().context
    tokenizer.refuse_huge(check_unicode(text), context)
    quoter, allowance = _quoter(tokenizer), Allowance(context)
    quoted = "".join(own + quoter.quote(cell, allowance) for own, cell in row.pieces)
    return tokenizer.with_prefix(tokenizer.control.encode(quoted))


@functools.lru_cache(maxsize=1)
def _quoter(tokenizer: Tokenizer) -> Quoter:
    return Quoter(tokenizer.control.markers)


def _is_conversation(prompt: Any) -> bool:
    """As many data sets have it, under the name `prompt`."""
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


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
    if text == "-1.0":  # pandas writes so the whole numbers of a column that has gaps
        return -1
    is_fraction = Sampling.model_fields[name].annotation is float
    if _GROUPED_DIGITS.fullmatch(text) and not (is_fraction and "," not in text):
        raise StagelineError(f"{name}={text!r} is ambiguous. Write it with no thousands separator.")
    return text.replace(",", ".") if is_fraction and _DECIMAL_COMMA.fullmatch(text) else text
