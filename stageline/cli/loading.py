"""Starts a Coordinator, and shows its split and its loading on stderr."""

import sys
import time

import rich.console
import rich.progress

from coordinator.coordinator import Coordinator
from coordinator.results import StageStatus, Status
from coordinator.settings import Settings
from coordinator.startup import Progress
from stageline.cli.terminal import note
from stages.errors import describe_bytes


def open_coordinator(model: str, settings: Settings) -> Coordinator:
    began_s = time.monotonic()
    display = _Display()
    try:
        llm = Coordinator(model, progress=display, **dict(settings))
    finally:
        display.stop()
    note(f"ready in {time.monotonic() - began_s:.1f} s")
    return llm


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


class _Display(Progress):
    """Bars on a terminal; elsewhere a line as each stage finishes."""

    def __init__(self) -> None:
        self._bars: rich.progress.Progress | None = None
        self._unfinished: dict[int, int] = {}

    def placed(self, status: Status) -> None:
        note(
            f"{status.model}: {plural(len(status.stages), 'stage')} ({status.runtime}), "
            f"context {status.context:,}, {'exact' if status.exact else 'not exact'}"
        )
        for stage in status.stages:
            note(_describe(stage))
        self._unfinished = {stage.index: stage.weight_bytes for stage in status.stages}
        if sys.stderr.isatty():
            self._bars = rich.progress.Progress(
                rich.progress.TextColumn("  loading stage {task.description}"),
                rich.progress.BarColumn(),
                rich.progress.DownloadColumn(binary_units=True),
                console=rich.console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
            )
            for index, total in self._unfinished.items():
                self._bars.add_task(str(index), total=total)
            self._bars.start()

    def loading(self, stage: int, loaded_bytes: int) -> None:
        if self._bars is not None:
            self._bars.update(self._bars.task_ids[stage], completed=loaded_bytes)
        elif self._unfinished.get(stage) == loaded_bytes:
            note(f"  stage {stage} loaded {describe_bytes(self._unfinished.pop(stage))}")

    def stop(self) -> None:
        if self._bars is not None:
            self._bars.stop()


def _describe(stage: StageStatus) -> str:
    return (
        f"  stage {stage.index}: layers {stage.layers[0]}-{stage.layers[-1]} on {stage.device}, "
        f"{plural(stage.threads, 'thread')}, {stage.kernels} kernels, "
        f"{describe_bytes(stage.weight_bytes)} of weights, pid {stage.pid}"
    )
