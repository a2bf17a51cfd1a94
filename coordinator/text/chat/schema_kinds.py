"""Tells the simple kinds of schema, which a chat format can spell in its own notation."""

import re
from typing import Any

DEFINITIONS = ("$defs", "definitions")
_REMARKS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_BARE_KEY = re.compile(r"[\w./-]{1,256}")


def keywords(schema: Any) -> set[str]:
    """Those that restrict a value."""
    return schema.keys() - _REMARKS - {*DEFINITIONS} if isinstance(schema, dict) else {"unknown"}


def types_of(schema: Any) -> set[str] | None:
    """The names of the types that a schema allows, or None if it does not say."""
    if not isinstance(schema, dict):
        return None
    if kind := schema.get("type"):
        return set(map(str, kind if isinstance(kind, list) else [kind]))
    options = schema.get("anyOf") or schema.get("oneOf")
    found = [*map(types_of, options)] if isinstance(options, list) else [None]
    return None if None in found else {name for names in found for name in names or ()}


def is_plain_string(schema: Any) -> bool:
    return keywords(schema) == {"type"} and schema["type"] == "string"


def string_choices(schema: Any) -> list[str]:
    """The values of a schema that only lists strings, or else none."""
    if keywords(schema) - {"type"} != {"enum"} or schema.get("type", "string") != "string":
        return []
    values = schema["enum"]
    return values if isinstance(values, list) and all(type(v) is str for v in values) else []


def is_plain_object(schema: Any) -> bool:
    """Whether it only lists its properties, and which of them are required."""
    if keywords(schema) - {"required", "additionalProperties"} != {"type", "properties"}:
        return False
    properties, required = schema["properties"], schema.get("required", [])
    return (
        schema["type"] == "object"
        and schema.get("additionalProperties", False) is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(_BARE_KEY.fullmatch(name) for name in properties)
        and all(isinstance(name, str) and name in properties for name in required)
    )
