"""Starts a Coordinator, and shows its split and its loading on stderr."""

import sys
import time
from collections.abc import Callable

import rich.console
import rich.progress

from coordinator.coordinator import Coordinator
from coordinator.progress import Progress
from coordinator.results import Status
from coordinator.settings import Settings
from stageline.terminal import describe_split, note
from stages.errors import describe_bytes


def open_coordinator(
    model: str, settings: Settings, *, says_ready: bool = True, say: Callable[[str], None] = note
) -> Coordinator:
    began_s = time.monotonic()
    display = _Display(say)
    try:
        llm = Coordinator(model, progress=display, **dict(settings))
    finally:
        display.stop()
    if says_ready:
        say(f"ready in {time.monotonic() - began_s:.1f} s")
    return llm


class _Display(Progress):
    """Bars on a terminal; elsewhere a line as each stage finishes."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._bars: rich.progress.Progress | None = None
        self._reported: set[str] = set()

    def placed(self, status: Status) -> None:
        for line in describe_split(status):
            self._say(line)
        self._weight_bytes = [stage.weight_bytes for stage in status.stages]
        if sys.stderr.isatty():
            self._bars = rich.progress.Progress(
                rich.progress.TextColumn("  {task.description}"),
                rich.progress.BarColumn(),
                rich.progress.DownloadColumn(binary_units=True),
                console=rich.console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            for index, total in enumerate(self._weight_bytes):
                self._bars.add_task(f"stage {index}", total=total)
            self._bars.start()

    def fetching(self, stage: int, fetched_bytes: int, total_bytes: int) -> None:
        self._show(stage, "fetched", fetched_bytes, total_bytes)

    def loading(self, stage: int, loaded_bytes: int) -> None:
        if loaded_bytes:
            self._show(stage, "loaded", loaded_bytes, self._weight_bytes[stage])

    def _show(self, stage: int, verb: str, done: int, total: int) -> None:
        label = f"stage {stage} {verb}"
        if self._bars is not None:
            task = self._bars.task_ids[stage]
            self._bars.update(task, completed=done, total=total, description=label)
        elif done == total and label not in self._reported:
            self._reported.add(label)
            self._say(f"  {label} {describe_bytes(total)}")

    def stop(self) -> None:
        if self._bars is not None:
            self._bars.stop()
