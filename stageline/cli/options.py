"""Flags made from the fields of Settings and Sampling, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer
from pydantic.fields import FieldInfo

from coordinator.sampling import Sampling
from coordinator.settings import Settings

Model = Annotated[str, typer.Argument(help="A Hub id, a folder or a model file.")]

# Small models ramble at 1.0, and repeat themselves at 0.
_COMMAND_DEFAULTS = {"temperature": 0.6}
_GROUPS: dict[str, type[Settings] | type[Sampling]] = {"sampling": Sampling, "settings": Settings}


def with_flags(*hidden: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn a command's `settings` and `sampling` parameters into one flag for each field."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = inspect.signature(command).parameters
        groups = {
            group: {name: f for name, f in model.model_fields.items() if name not in hidden}
            for group, model in _GROUPS.items()
            if group in own
        }

        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            for group, fields in groups.items():
                values[group] = _GROUPS[group](**{name: values.pop(name) for name in fields})
            command(**values)

        hints = get_type_hints(command, include_extras=True)
        parameters = [p.replace(annotation=hints[n]) for n, p in own.items() if n not in groups]
        for group, fields in groups.items():
            parameters += [_flag(name, field, group.title()) for name, field in fields.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Values arrive as text. The model converts them, so that every complaint reads the same."""
    default = _COMMAND_DEFAULTS.get(name, field.default)
    flag = name.replace("_", "-")
    kind: Any = str | None
    if field.annotation is bool:
        kind, flag = bool, f"{flag}/--no-{flag}" if default else flag
    elif default == ():
        kind, default = list[str] | None, None
    elif default is not None:
        default = str(default)
    is_number = any(word in str(field.annotation) for word in ("int", "'float'"))
    option = typer.Option(
        f"--{flag}",
        help=field.description,
        metavar="N" if is_number else None,
        rich_help_panel=panel,
    )
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )
