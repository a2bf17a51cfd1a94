"""Writes every Step on every stage in Chrome's trace format, which Perfetto opens."""

import contextlib
import json
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from coordinator.results import StepRecord
from stages.errors import StagelineError

logger = logging.getLogger("stageline")
_PROCESS_OF = {"main": 1, "prefill": 2}


@contextlib.contextmanager
def open_trace(path: str) -> Iterator[Callable[[StepRecord], None]]:
    """Yields a watcher of Steps. A thread does the writing, so a slow disk holds up no Step."""
    try:
        file = open(os.path.expanduser(path), "w")  # noqa: SIM115  (the thread closes it)
    except OSError as error:
        raise StagelineError(
            f"Cannot write the trace to {path}: {error.strerror}. Name another file."
        ) from None
    records: queue.SimpleQueue[StepRecord | None] = queue.SimpleQueue()
    writer = threading.Thread(target=_write, args=(file, records), name="stageline-trace")
    writer.start()
    try:
        yield records.put
    finally:
        records.put(None)
        writer.join()


def _write(file: TextIO, records: queue.SimpleQueue[StepRecord | None]) -> None:
    """Until the end the array lacks its closing bracket, which the format allows."""
    began_s, separator = time.monotonic(), ""
    ends_us: dict[tuple[str, int], int] = {}  # of each track's last slice
    remaining = iter(records.get, None)
    try:
        with file:
            file.write("[")
            for record in remaining:
                for event in _events(record, began_s, ends_us):
                    file.write(f"{separator}\n{json.dumps(event)}")
                    separator = ","
                if records.empty():
                    file.flush()
            file.write("\n]\n")
    except OSError as error:
        logger.warning("The trace ends here, because it cannot be written: %s.", error.strerror)
        for _ in remaining:
            pass


def _events(
    record: StepRecord, began_s: float, ends_us: dict[tuple[str, int], int]
) -> Iterator[dict[str, Any]]:
    """A track's slices must not overlap, though the estimate of a node's clock may step back."""
    counts = {"prompt": record.prompt_tokens, "decode": record.decode_tokens}
    for index, span_s in enumerate(record.timings):
        process = _PROCESS_OF[record.pipeline]
        track = {"pid": process, "tid": 1000 * process + index}
        if (record.pipeline, index) not in ends_us:
            names = {"process": f"{record.pipeline} pipeline", "thread": f"stage {index}"}
            for kind, name in names.items():
                yield track | {"ph": "M", "name": f"{kind}_name", "args": {"name": name}}
        earliest_us = ends_us.get((record.pipeline, index), 0)
        start_us, end_us = (max(earliest_us, round((at_s - began_s) * 1e6)) for at_s in span_s)
        ends_us[record.pipeline, index] = end_us
        yield track | {
            "ph": "X",
            "name": " and ".join(kind for kind, count in counts.items() if count) or "transfer",
            "ts": start_us,
            "dur": end_us - start_us,
            "args": {"epoch": record.epoch, "sequence": record.sequence}
            | {f"{kind}_tokens": count for kind, count in counts.items()},
        }
