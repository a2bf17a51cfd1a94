"""JSON Lines: our own rows, and those of OpenAI's batch files."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from stageline.batch.lines import Line, check_text
from stageline.batch.rows import KNOWN_FIELDS, Row, named
from stageline.labels import LABELS
from stages.errors import StagelineError, first_line

_EXAMPLE = '{"id": 1, "prompt": "Hello"}'
_URLS = ("/v1/chat/completions", "/v1/completions")
_HARMLESS = LABELS | {"stream"}
_NEUTRAL = {"best_of": 1, "modalities": ["text"], "n": 1}


class _Object(dict[str, Any]):
    """Keeps a key that is given twice, of which a dict would silently take the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def read_json_rows(lines: Iterable[Line]) -> Iterator[Row]:
    for line in lines:
        if line.is_blank:
            continue
        row_id = None
        try:
            fields = parse_object(check_text(line.text))
            row_id = _checked_id(fields.pop("id", fields.pop("custom_id", None)))
            if isinstance(fields.get("body"), _Object):
                fields = _openai_fields(fields)
        except StagelineError as error:
            yield Row(line.number, row_id, error=str(error))
        else:
            yield Row(line.number, row_id, fields)


def parse_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_Object, strict=False)
    except (ValueError, RecursionError) as error:
        reason = first_line(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise StagelineError(
            f"The row is not valid JSON: {reason}. Write it on one line, as in {_EXAMPLE}."
        ) from None
    if not isinstance(value, _Object):
        raise StagelineError(f"The row is {text!r:.60}, not an object. Write it as in {_EXAMPLE}.")
    return named(value.pairs)


def _checked_id(value: Any) -> str | int | float | None:
    if (
        value is None
        or type(value) in (str, int)
        or (type(value) is float and math.isfinite(value))
    ):
        return value
    raise StagelineError(f"The id is {value!r:.60}; give text or a number.")


def _openai_fields(request: dict[str, Any]) -> dict[str, Any]:
    """An option that is not supported is refused, because the reply would not be what was asked."""
    if request.get("url", _URLS[0]) not in _URLS:
        raise StagelineError(f"The url is {request['url']!r:.60}; use {' or '.join(_URLS)}.")
    body = named(request["body"].pairs)
    if type(body.get("logprobs")) is int:  # as /v1/completions has it
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    for name, value in body.items():
        if name not in KNOWN_FIELDS and name not in _HARMLESS and value != _NEUTRAL.get(name):
            raise StagelineError(f"{name:.60}={value!r:.60} is not supported. Leave it out.")
    return {name: value for name, value in body.items() if name in KNOWN_FIELDS}
