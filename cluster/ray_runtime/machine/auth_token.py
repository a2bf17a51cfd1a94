"""A cluster's token. It is kept where Ray looks by default, so Ray's own commands find it too."""

import os
import re
import secrets
import tempfile
from pathlib import Path

from stages.errors import StagelineError

VARIABLE = "RAY_AUTH_TOKEN"
PATH_VARIABLE = "RAY_AUTH_TOKEN_PATH"
PLACEHOLDER = "TOKEN"  # in the manual, and in a log


def token_file() -> Path:
    return Path.home() / ".ray" / "auth_token"


def find_token() -> str | None:
    """The environment's, or else the kept one. One that another Ray may need is never replaced."""
    kept = _read(token_file()) if os.path.exists(token_file()) else None
    if VARIABLE in os.environ:
        source, given = VARIABLE, _checked(os.environ[VARIABLE], VARIABLE)
    elif PATH_VARIABLE in os.environ:
        source, given = PATH_VARIABLE, _read(Path(os.environ[PATH_VARIABLE]))
    else:
        return kept
    if kept not in (None, given):
        raise StagelineError(
            f"{token_file()} holds another token than {source} gives. Delete that file if no "
            f"other Ray needs it, or unset {source} to use the file's."
        )
    return given


def new_token() -> str:
    return secrets.token_hex(32)


def keep_token(token: str) -> None:
    """The file is whole or absent after a power cut, and nobody else can ever read it."""
    path = token_file()
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                file.write(token)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)
        elif path.stat().st_mode & 0o077:
            path.chmod(0o600)
    except OSError as error:
        raise StagelineError(
            f"Cannot keep the token in {path}: {error.strerror}. Set HOME to a folder of your own."
        ) from None


def _read(path: Path) -> str:
    try:
        return _checked(path.read_text(errors="replace"), str(path))
    except OSError as error:
        raise StagelineError(
            f"Cannot read the token in {path}: {error.strerror}. Check its path and its owner."
        ) from None


def _checked(text: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", token := text.strip()):
        raise StagelineError(
            f"The token in {source} is empty, or has spaces or characters outside ASCII. "
            "Correct it, or remove it."
        )
    if token == PLACEHOLDER:
        raise StagelineError(
            f"{source} has the word {PLACEHOLDER}. Put what ~/.ray/auth_token holds on the head "
            "in its place."
        )
    return token
