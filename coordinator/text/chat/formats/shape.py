"""What a tool's schema allows at one place in its arguments, for formats that write no types."""

from collections.abc import Iterable
from typing import Any

from coordinator.text.chat.schema_kinds import keywords, types_of
from coordinator.text.constraints.schemas import Schema, definition

_COMBINING = {"anyOf", "oneOf", "allOf", "not", "if", "$ref", "const"}
_MOST_PARTS = 256  # that are looked at for one place; the rest may be anything


class Shape:
    """The value fits one of `options`, or is null. References and unions are taken apart."""

    def __init__(self, root: Schema, schemas: Iterable[Any]) -> None:
        self._root = root
        self.options: list[Schema] = []
        self.is_nullable = False
        left, seen = [*schemas], set[str]()
        for _ in range(_MOST_PARTS):
            if not left:
                break
            schema = left.pop()
            if not isinstance(schema, dict):
                self.options.append({})
            elif keywords(schema) == {"type"} and schema["type"] == "null":
                self.is_nullable = True
            elif keywords(schema) == {"$ref"} and (named := definition(root, schema)):
                left += [] if schema["$ref"] in seen else [named]
                seen.add(schema["$ref"])
            elif parts := _alternatives(schema):
                left += parts
            else:
                self.options.append(schema)
        if left:
            self.options += [{"type": "string"}, {}]
        self.schema = self.options[0] if len(self.options) == 1 else {"anyOf": self.options}
        self.types = types_of(self.schema)  # None if it does not say

    def of_key(self, key: str) -> "Shape":
        objects = [own for own in self.options if "object" in (types_of(own) or ["object"])]
        named = [own["properties"][key] for own in objects if key in _properties(own)]
        others = [own.get("additionalProperties") for own in objects]
        return Shape(self._root, named or others or [{}])

    def of_item(self, index: int) -> "Shape":
        arrays = [own for own in self.options if "array" in (types_of(own) or ["array"])]
        return Shape(self._root, [_item(own, index) for own in arrays] or [{}])

    def required_keys(self) -> list[str]:
        required = self.schema.get("required")
        return [key for key in required if type(key) is str] if isinstance(required, list) else []


def _alternatives(schema: Schema) -> list[Any]:
    """Those of a schema that is nothing but a choice among others."""
    own, types = keywords(schema) - {"discriminator"}, schema.get("type")
    if own in ({"anyOf"}, {"oneOf"}, {"allOf"}) and isinstance(parts := schema[min(own)], list):
        return [] if "allOf" in own and len(parts) > 1 else parts
    if not isinstance(types, list) or len(types) > _MOST_PARTS or own & _COMBINING:
        return []
    is_nullable = "null" in types
    if isinstance(choices := schema.get("enum"), list):
        is_nullable &= None in choices
        schema = schema | {"enum": [choice for choice in choices if choice is not None]}
    others = [schema | {"type": str(name)} for name in types if name != "null"]
    return others + [{"type": "null"}] * is_nullable


def _properties(schema: Schema) -> Schema:
    return found if isinstance(found := schema.get("properties"), dict) else {}


def _item(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems", schema.get("items"))
    return first[index] if isinstance(first, list) and index < len(first) else schema.get("items")
