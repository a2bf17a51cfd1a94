"""Values of Arrow, numpy and pandas tables as plain lists, dicts and scalars.

A table gives all the dicts of a column the same keys, and fills the gaps with nulls. So a null in
a dict is dropped, unless it is one that a JSON Schema means.
"""

import math
from typing import Any

import numpy as np

from stages.errors import StagelineError

_SCHEMA_FIELDS = ("json_schema", "response_format", "tools")
_BY_NAME = ("$defs", "definitions", "patternProperties", "properties")  # keys are not keywords
_LITERALS = ("const", "default", "enum", "examples")
_RULES = ("$ref", "allOf", "anyOf", "enum", "items", "oneOf", "properties", "type")


def plain_value(field: str, value: Any) -> Any:
    value = _plain(value)
    return _schema(value) if field in _SCHEMA_FIELDS else _without_nulls(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    is_gap = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
    return None if is_gap else value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def _schema(value: Any) -> Any:
    if isinstance(value, list):
        return [_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema: dict[str, Any] = {}
    for key, item in value.items():
        if key in _BY_NAME and isinstance(item, dict):
            schema[key] = {name: _schema(own) for name, own in item.items() if own is not None}
        elif item is not None:
            schema[key] = item if key in _LITERALS else _schema(item)
        elif key in ("const", "default") and _is_meant(key, value):
            schema[key] = None
    return schema


def _is_meant(key: str, schema: dict[str, Any]) -> bool:
    """A null is a gap where the rest of the schema rules it out."""
    rules = [schema[name] for name in _RULES if schema.get(name)]
    if rules in ([], ["null"]):
        return key == "const" or schema.get("const") is None
    if not _mentions_null(rules):
        return False
    if key == "const":
        raise StagelineError(
            "A schema has a null const, which may be only a gap in the table. Give the schema as "
            "JSON text."
        )
    return True


def _mentions_null(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_mentions_null, value))
    if isinstance(value, dict):
        return _mentions_null(value.get("type") or [])
    return value in (None, "null")
