"""A new Ray can break one module only."""

import ast
import re
from pathlib import Path

import pytest

from cluster.ray_runtime import private_api

pytestmark = pytest.mark.quick


def private_names(path):
    """Those that its own classes do not have. A context's `worker` is one in all but name."""
    names, own = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                own.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                names.add(name)
            case ast.alias(name=name) | ast.ImportFrom(module=str(name)):
                names.update(name.removeprefix("cluster.worker").split("."))
    return {name for name in names - own if re.fullmatch(r"_[^_].*|worker", name)}


def test_one_module_holds_every_use_of_rays_private_apis():
    own = Path(private_api.__file__)
    assert {"_private", "_raylet", "_temp_dir", "worker"} <= private_names(own)
    users = {path: names for path in own.parent.rglob("*.py") if (names := private_names(path))}
    assert [*users] == [own], users
