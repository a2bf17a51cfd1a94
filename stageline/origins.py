"""Checks that `cluster`, `coordinator` and `stages` are Stageline's own packages."""

from importlib.util import find_spec
from pathlib import Path


class ShadowedError(ImportError):
    """Not a StagelineError, because that class may be among the things that are hidden."""


def check_origins() -> None:
    """Name the file that is in the way, without running it."""
    root = Path(__file__).resolve().parent.parent
    for name in ("cluster", "coordinator", "stages"):
        spec = find_spec(name)
        if spec is None:
            continue
        origin = spec.origin or next(iter(spec.submodule_search_locations or []), None)
        if origin is not None and Path(origin).resolve().parent.parent != root:
            raise ShadowedError(f"{origin} hides Stageline's own {name!r} package. Rename it.")
