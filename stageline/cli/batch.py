"""stageline batch"""

import os
from pathlib import Path
from typing import Annotated

import typer

from coordinator.sampling import Sampling
from coordinator.settings import Settings
from stageline.batch.input_file import open_input
from stageline.batch.job import BatchJob
from stageline.batch.rows import Defaults
from stageline.cli.loading import open_coordinator
from stageline.cli.options import Model, with_flags


@with_flags()
def batch(
    model: Model,
    in_path: Annotated[
        str, typer.Argument(metavar="IN", help="JSON Lines, CSV, or one prompt on each line.")
    ],
    out_path: Annotated[str, typer.Argument(metavar="OUT", help="Gets a JSON line for each row.")],
    *,
    chat: Annotated[
        bool, typer.Option("--chat", help="Treat each prompt as a user's message.")
    ] = False,
    system: Annotated[str | None, typer.Option(help="A system message. Implies --chat.")] = None,
    format: Annotated[
        str | None, typer.Option(help="jsonl, csv or text. Default: by the name and content.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(help="Such as cp1252. Default: UTF-8, UTF-16 or UTF-32.")
    ] = None,
    sampling: Sampling,
    settings: Settings,
) -> None:
    """Answer each row of a file. Run again, it does only the rows that are missing."""
    job = BatchJob(model, settings, Defaults.checked(sampling, chat, system))
    with open_input(Path(os.path.expanduser(in_path)), format, encoding) as source:
        job.run(
            source, Path(os.path.expanduser(out_path)), lambda: open_coordinator(model, settings)
        )
