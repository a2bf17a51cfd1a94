"""The commands, and how the program ends."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

import stageline
from stageline.cli.commands.batch import batch
from stageline.cli.commands.bench import bench
from stageline.cli.commands.cache import cache
from stageline.cli.commands.chat import chat
from stageline.cli.commands.doctor import doctor
from stageline.cli.commands.drain import drain, restore
from stageline.cli.commands.llama2c import llama2c
from stageline.cli.commands.machines import head, join
from stageline.cli.commands.plan import plan
from stageline.cli.commands.run import run
from stageline.cli.commands.serve import serve
from stageline.cli.commands.status import status
from stageline.cli.commands.verify import verify
from stageline.terminal import note
from stages.errors import StagelineError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    run,
    chat,
    serve,
    status,
    drain,
    restore,
    batch,
    plan,
    doctor,
    cache,
    verify,
    bench,
    llama2c,
    head,
    join,
):
    app.command()(command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"stageline {stageline.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run one language model across several devices."""


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def run_app() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    logger = logging.getLogger("stageline")
    logger.addHandler(_Notes())
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="stageline")
    except StagelineError as error:
        note(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # the reader has what it wanted; keep Python from flushing again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
