"""The `stageline` command. Text goes to stdout; progress, figures and errors go to stderr."""

import sys

from stageline.origins import ShadowedError, check_origins


def main() -> None:
    try:
        check_origins()
    except ShadowedError as error:
        sys.exit(f"error: {error}")
    from stageline.cli.app import run_app

    run_app()
