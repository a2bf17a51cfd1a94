"""Lines of OpenAI's batch files, whose bodies mean what they mean to the server."""

from dataclasses import replace

from stageline.batch.input.json_rows import JsonObject
from stageline.batch.input.rows import KNOWN_FIELDS, Row, named
from stageline.labels import LABELS
from stages.errors import StagelineError

_URLS = ("/v1/chat/completions", "/v1/completions")
_HARMLESS = LABELS | {"stream", "stream_options"}
_NEUTRAL = {
    "best_of": 1,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "n": 1,
    "skip_special_tokens": True,
    "suffix": "",
    "verbosity": "medium",
}


def unwrap_request(row: Row) -> Row:
    """An option that is not supported is refused, because the reply would not be what was asked."""
    if not isinstance(row.fields.get("body"), JsonObject):
        return row
    if (url := row.fields.get("url", _URLS[0])) not in _URLS:
        raise StagelineError(f"The url is {url!r:.60}; use {' or '.join(_URLS)}.")
    given = row.fields["body"]
    limits = [key for key in ("max_completion_tokens", "max_tokens") if given.get(key) is not None]
    superseded = sorted(limits, key=lambda key: given.get(key) == -1)[1:]  # -1 sets nothing
    body = named(pair for pair in given.pairs if pair[0] not in superseded)
    if type(body.get("logprobs")) is int:  # as /v1/completions has it
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise StagelineError(f"The body has {len(prompt):,} prompts. Give each a line.")
        body["prompt"] = prompt[0]
    for name, value in body.items():
        if name not in KNOWN_FIELDS and name not in _HARMLESS and value != _NEUTRAL.get(name):
            raise StagelineError(f"{name:.60}={value!r:.60} is not supported. Leave it out.")
    fields = {name: value for name, value in body.items() if name in KNOWN_FIELDS}
    return replace(row, fields=fields, is_openai=True)
