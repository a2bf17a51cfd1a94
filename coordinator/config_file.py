"""Settings in a YAML file.

Values stay text, as a flag's do, and the model converts them. YAML's own guesses would make
`off` a boolean and the revision `0123` the number 83.
"""

import difflib
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml

from coordinator.validated import Validated
from stages.checkpoints.storage.small_files import decode_text, read_bytes
from stages.errors import StagelineError, first_line

MAX_BYTES = 1 << 16
_EXAMPLE = "Write one setting on each line, as in `stages: 2`."
_PASTED_SPACE = re.compile(r"^(\w[\w -]*:) *\xa0[ \xa0]*", re.MULTILINE)  # as web pages have it
_NULL = "tag:yaml.org,2002:null"
Model = TypeVar("Model", bound=Validated)


def read_config(
    model: type[Model], path: str | os.PathLike[str], overrides: Mapping[str, Any]
) -> Model:
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in _entries(path):
        line = key.start_mark.line + 1
        try:
            name = _name(key, model.model_fields)
            if name in lines:
                raise StagelineError(f"{name!r} is already set on line {lines[name]}. Keep one.")
            values[name], lines[name] = _value(name, node), line
        except StagelineError as error:
            raise StagelineError(f"{path}, line {line}: {error}") from None
    try:
        return model(**{**values, **overrides})
    except StagelineError as error:
        name = str(error).partition("=")[0]
        if name in lines and name not in overrides:
            raise StagelineError(f"{path}, line {lines[name]}: {error}") from None
        raise


def _entries(path: str | os.PathLike[str]) -> list[tuple[yaml.Node, yaml.Node]]:
    text = decode_text(read_bytes(Path(os.path.expanduser(path)), MAX_BYTES), path)
    text = _PASTED_SPACE.sub(r"\1 ", text).removesuffix("\x1a")  # DOS ends a file with Ctrl-Z
    try:
        documents = [d for d in yaml.compose_all(text, yaml.SafeLoader) if d.tag != _NULL]
    except yaml.MarkedYAMLError as error:
        # An unfinished line is noticed on the next one, and the context says where it began.
        is_unfinished = (error.context or "").startswith(("while scanning", "while parsing a flow"))
        mark = (error.context_mark if is_unfinished else None) or error.problem_mark
        assert mark is not None
        problem = (error.problem or "").replace("character '\\t'", "a tab")
        raise StagelineError(
            f"{path}, line {mark.line + 1}: This is not valid YAML: {problem}. {_EXAMPLE}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StagelineError(f"{path} is not valid YAML: {first_line(error)}. {_EXAMPLE}") from None
    for index, document in enumerate(documents):
        where = f"{path}, line {document.start_mark.line + 1}"
        if index:
            raise StagelineError(f"{where}: A second YAML document begins. Remove the `---`.")
        if not isinstance(document, yaml.MappingNode):
            raise StagelineError(f"{where}: Expected `name: value`, with the space. {_EXAMPLE}")
    return documents[0].value if documents else []


def _name(key: yaml.Node, known: Collection[str]) -> str:
    """`kv-tokens`, `KV_TOKENS` and `kvTokens` are all `kv_tokens`."""
    if not isinstance(key, yaml.ScalarNode):
        raise StagelineError(f"Expected the name of a setting. {_EXAMPLE}")
    letters = re.sub(r"[\s_-]", "", key.value).lower()
    for name in known:
        if name.replace("_", "") == letters:
            return name
    close = difflib.get_close_matches(key.value.lower(), known, n=1)
    remedy = f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}."
    raise StagelineError(f"There is no setting {key.value!r:.60}. {remedy}")


def _value(name: str, node: yaml.Node) -> Any:
    """One level deep, so that aliases cannot multiply."""
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(name, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {_scalar(name, key): _scalar(name, item) for key, item in node.value}
    return _scalar(name, node)


def _scalar(name: str, node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith("tag:yaml.org,2002:"):
        raise StagelineError(
            f"{name} has a nested or tagged value. Give a plain value or a list, and put quotes "
            "around text that begins with a brace."
        )
    return None if node.tag == _NULL else node.value
