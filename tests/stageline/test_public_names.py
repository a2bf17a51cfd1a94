"""The names, signatures, flags, routes and metrics that the manual shows, or has ever shown.

Users' programs rely on each line of stored/public-names.txt. Add lines as the manual grows. To take
one out, give the upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import re

import pydantic
import pytest
import typer

import stageline
from stageline import Coordinator
from stageline.cli.app import app
from tests.support.checks import CHECKOUT
from tests.support.serving import serving

pytestmark = pytest.mark.quick

PROMISED = set((CHECKOUT / "tests" / "stored" / "public-names.txt").read_text().splitlines())


def parameters(name, function):
    """A line each, so that a new one breaks nothing. Only a positional one has a place."""
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(own):
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        default = "" if p.default is p.empty else f"={p.default!r}"
        where = f"{place}: " if p.kind is p.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({where}{stars}{p.name}{default})"


def members(name, kind):
    if issubclass(kind, pydantic.BaseModel):
        yield from (f"python {name}.{k}={f.default!r}" for k, f in kind.model_fields.items())
    elif dataclasses.is_dataclass(kind):
        yield from (f"python {name}.{field.name}" for field in dataclasses.fields(kind))
    elif name in ("Coordinator", "Predictor"):
        yield from parameters(name, kind.__init__)
    for base in kind.__mro__:
        for key, member in vars(base).items() if base.__module__ != "pydantic.main" else ():
            if not key.startswith("_") and isinstance(member, property):
                yield f"python {name}.{key}"
            elif not key.startswith("_") and inspect.isfunction(member):
                yield f"python {name}.{key}()"
                yield from parameters(f"{name}.{key}", member)


def python_names():
    for name in stageline.__all__:
        thing = getattr(stageline, name)
        yield f"python {name} in {thing.__module__}" if inspect.isclass(thing) else f"python {name}"
        yield from members(name, thing) if inspect.isclass(thing) else parameters(name, thing)


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"flag {name} {flag}" for flag in parameter.opts + parameter.secondary_opts)


def test_python_names_and_flags():
    promised = {line for line in PROMISED if line.startswith(("python ", "flag "))}
    assert len(promised) > 500 and promised - {*python_names(), *flags()} == set()


def test_routes_and_metrics(model):
    routes = [line.split()[1:] for line in PROMISED if line.startswith("route ")]
    metrics = {line.split()[1] for line in PROMISED if line.startswith("metric ")}
    with Coordinator(model, device="cpu") as llm, serving(llm) as server:
        answers = {path: server.call(path, {} if verb == "POST" else None) for verb, path in routes}
        shown = re.findall(r"^# TYPE (\S+)", server.call("/metrics").text, re.MULTILINE)
    assert len(answers) > 10 and {a.status for a in answers.values()} == {200, 400}
    assert len(metrics) > 10 and metrics - {*shown} == set()
