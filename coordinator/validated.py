"""A frozen pydantic model whose complaints are one-line StagelineErrors."""

import difflib
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from stages.errors import StagelineError


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **values: Any) -> None:
        """None stands for the default."""
        known = type(self).model_fields
        for name in (name[:80] for name in values if name not in known):
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}."
            raise StagelineError(f"There is no option {name!r}. {remedy}")
        for name, value in values.items():  # pydantic would first make an error for each item
            if isinstance(value, Collection) and not isinstance(value, str):
                _check_length(name, value, known[name])
        try:
            super().__init__(**{name: v for name, v in values.items() if v is not None})
        except ValidationError as error:
            problem = error.errors(include_url=False, include_context=False)[0]
            name = str(problem["loc"][0])
            if values.get(name) is None:
                raise StagelineError(f"{name} is missing; it is required.") from None
            reason = (
                problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            )
            raise StagelineError(f"{name}={values[name]!r:.80} is invalid: {reason}.") from None

    def replace(self, **changes: Any) -> Any:
        """A checked copy with these changes. What was never set stays unset."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return type(self)(**given | changes)


def _check_length(name: str, items: Collection[Any], field: FieldInfo) -> None:
    for rule in field.metadata:
        if (most := getattr(rule, "max_length", None)) is not None and len(items) > most:
            raise StagelineError(
                f"{name}=... has {len(items):,} items, and the limit is {most:,}. Give fewer."
            )
