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
_CONFIG = typer.Option(
    "--config",
    metavar="FILE",
    help="A YAML file of these settings. Flags win over it.",
    rich_help_panel="Settings",
)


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
        def wrapper(invocation: typer.Context, config: str | None = None, **values: Any) -> None:
            for group, fields in groups.items():
                flags = {name: values.pop(name) for name in fields}
                if group == "settings" and config is not None:
                    typed = {name: v for name, v in flags.items() if _was_typed(invocation, name)}
                    values[group] = Settings.from_yaml(config, **typed)
                else:
                    values[group] = _GROUPS[group](**flags)
            command(**values)

        hints = get_type_hints(command, include_extras=True)
        parameters = [p.replace(annotation=hints[n]) for n, p in own.items() if n not in groups]
        parameters.append(_keyword("invocation", typer.Context, None))
        if "settings" in groups:
            parameters.append(_keyword("config", Annotated[str | None, _CONFIG], None))
        for group, fields in groups.items():
            parameters += [_flag(name, field, group.title()) for name, field in fields.items()]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


def _was_typed(invocation: typer.Context, name: str) -> bool:
    """A flag wins over the file even where it repeats the default."""
    source = invocation.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Values arrive as text. The model converts them, so that every complaint reads the same."""
    default = _COMMAND_DEFAULTS.get(name, field.default)
    flag = name.replace("_", "-")
    kind: Any = str | None
    if field.annotation is bool:
        can_be_on = default or panel == "Settings"  # a file may have switched it on
        kind, flag = bool, f"{flag}/--no-{flag}" if can_be_on else flag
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
    return _keyword(name, Annotated[kind, option], default)


def _keyword(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
