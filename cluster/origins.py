"""Checks that an actor's `cluster`, `coordinator` and `stages` are Stageline's own."""

from collections.abc import Mapping
from pathlib import Path

from stages.errors import StagelineError


def check_actor_origins(stage: str, origins: Mapping[str, str | None]) -> None:
    """`origins` maps each top-level package to the file that the actor would import."""
    home = origins["stageline"]
    if home is None:
        raise StagelineError(
            f"{stage} cannot import Stageline. Install it in the Python that Ray was started with."
        )
    for name, origin in origins.items():
        if origin is None or Path(origin).parent.parent != Path(home).parent.parent:
            raise StagelineError(
                f"In {stage.lower()}, {origin or 'a folder'} hides Stageline's own {name!r} "
                "package. Rename it."
            )
