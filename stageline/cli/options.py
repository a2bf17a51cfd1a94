"""Flags made from the fields of Settings and Sampling, so that each is declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, get_type_hints

import typer
from pydantic.fields import FieldInfo

from coordinator.sampling import CommandSampling, Sampling
from coordinator.settings import Settings
from stageline.server.keys import KEY_VARIABLE
from stages.checkpoints.config.generation import SAMPLER_FIELDS

Model = Annotated[str, typer.Argument(help="A Hub id, a folder or a model file.")]
ApiKey = Annotated[str | None, typer.Option(help=f"The server's key. Default: ${KEY_VARIABLE}.")]

_GROUPS: dict[str, type[Settings] | type[Sampling]] = {
    "sampling": CommandSampling,
    "settings": Settings,
}
NO_REUSE = {"prefix_cache": False, "kv_store": None, "kv_copies": None}  # for Settings.replace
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
                typed = {name: v for name, v in flags.items() if _was_typed(invocation, name)}
                if group == "settings" and config is not None:
                    values[group] = Settings.from_yaml(config, **typed)
                else:
                    values[group] = _GROUPS[group](**typed)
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
    """A flag wins over a file, and over the model's own, even where it repeats the default."""
    source = invocation.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _flag(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Values arrive as text. The model converts them, so that every complaint reads the same."""
    default = field.default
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
    is_json = name in ("json_schema", "logit_bias", "structured_outputs")
    option = typer.Option(
        f"--{flag}",
        help=field.description,
        show_default=f"the model's own, or {default}" if name in SAMPLER_FIELDS else True,
        metavar="JSON" if is_json else "N" if is_number else None,
        rich_help_panel=panel,
    )
    return _keyword(name, Annotated[kind, option], default)


def _keyword(name: str, kind: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
