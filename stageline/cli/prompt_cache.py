"""--prompt-cache, which run and chat share."""

from pathlib import Path
from typing import Annotated

import typer

from coordinator import prefix_file
from coordinator.coordinator import Coordinator
from stageline.cli.loading import plural
from stageline.cli.terminal import note
from stages.errors import StagelineError

PromptCache = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Load KV from this file if it is there, and save to it."),
]


def stored_note(path: str | None) -> str | None:
    """None if nothing is stored yet. What can be refused without the model is refused here."""
    if path is None:
        return None
    file = Path(path).expanduser()
    if not file.absolute().parent.is_dir():
        raise StagelineError(f"There is no folder for --prompt-cache {path}. Make it first.")
    if not file.exists() or (file.is_file() and not file.stat().st_size):
        return None
    with prefix_file.opened(file, None) as prefix:
        return str(prefix.metadata.get("note", ""))


def load_cache(llm: Coordinator, path: str | None) -> None:
    """A model that cannot save one is refused now, and not after its reply."""
    if path is not None and stored_note(path) is None:
        llm.save_prefix([0], path)
    elif path is not None:
        note(f"loaded {plural(llm.load_prefix(path), 'token')} from {path}")
