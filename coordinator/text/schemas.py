"""JSON Schemas as callers give them, and their limits."""

import json
from typing import Any

from stages.errors import StagelineError, first_line

MAX_SCHEMA_CHARS = 1 << 20
MAX_SCHEMA_DEPTH = 100  # objects and arrays inside one another

Schema = dict[str, Any]


def is_deeper(value: Any, most: int) -> bool:
    """Whether JSON nests more than so many objects and arrays."""
    level = [value]
    for _ in range(most):
        groups = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in groups for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


def schema_text(schema: Any, label: str) -> str:
    """The JSON of a schema that is given as a dict, as JSON or as a pydantic model."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise StagelineError(f"{label} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(schema, dict):
        raise StagelineError(f'{label} is {text:.80}; give a schema such as {{"type": "object"}}.')
    if len(text) > MAX_SCHEMA_CHARS:
        raise StagelineError(
            f"{label} has {len(text):,} characters, and the limit is {MAX_SCHEMA_CHARS:,}. "
            "Shorten it."
        )
    if is_deeper(schema, MAX_SCHEMA_DEPTH):
        raise StagelineError(f"{label} nests over {MAX_SCHEMA_DEPTH} deep. Flatten it with $ref.")
    return text


def read_response_format(given: Any) -> dict[str, Any]:
    """Sampling's fields for a reply format, in the shape of any of the three APIs."""
    kind = given.get("type") if isinstance(given, dict) else None
    if given is None or kind == "text":
        return {}
    if kind not in ("json_object", "json_schema"):
        raise StagelineError(
            f"The response format {given!r:.80} is not supported. Give an object whose type is "
            "text, json_object or json_schema."
        )
    holder = given.get("json_schema") or given
    schema = holder.get("schema") if isinstance(holder, dict) else None
    if schema is None and kind == "json_schema":
        raise StagelineError(f"The response format {given!r:.80} has no 'schema'. Add one.")
    return {"json_object": True} if schema is None else {"json_schema": schema}
