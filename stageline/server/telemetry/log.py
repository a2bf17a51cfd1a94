"""The form of a server's log: a line for each record on stderr, as text or as JSON."""

import logging
import select
from datetime import UTC, datetime

from pythonjsonlogger.json import JsonFormatter

from stageline.terminal import escape_controls

# The split and the address show at every level, since scripts wait for them.
start_logger = logging.getLogger("stageline.start")
_STDERR = 2


def start_log(level: str, as_json: bool) -> None:
    """For the rest of the process. Libraries' warnings take the same form."""
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: _has_room())
    names = {"asctime": "time", "levelname": "level", "name": "logger"}
    handler.setFormatter(
        _Json([*names, "message"], rename_fields=names)
        if as_json
        else _Text("%(asctime)s %(levelname)s %(message)s")
    )
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("stageline")
    own.handlers, own.propagate = [], True
    own.setLevel(level.upper())
    start_logger.setLevel(logging.INFO)


def _has_room() -> bool:
    """A pipe that nobody reads costs lines, and must not stop the server."""
    return bool(select.select([], [_STDERR], [], 0)[1])


class _Timed(logging.Formatter):
    def formatTime(self, record: logging.LogRecord, datefmt: str | None = None) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        return time.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(_Timed):
    def format(self, record: logging.LogRecord) -> str:
        """Further lines are indented, so that none can pass for a record."""
        return escape_controls(super().format(record)).replace("\n", "\n    ")


class _Json(_Timed, JsonFormatter):
    """What a record has as `extra` becomes keys of its own."""
