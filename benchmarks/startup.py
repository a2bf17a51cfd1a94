"""Seconds from the command to its first token, and what hashing the weights adds to them.

A first start hashes every byte, and a second finds the hashes remembered. The baseline is the same
start with hashing taken out. The model is already downloaded.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.rounds import rotate
from benchmarks.tables import print_row
from stages.caches import DIGESTS
from stages.checkpoints.formats import open_model
from stages.checkpoints.storage.digests import file_digest
from stages.tensors.tensor import pieces_by_path

BASELINE, FIRST, SECOND = STARTS = ("no hashing", "first start", "second start")
_LAUNCHER = f"""
import runpy, sys
from stages.checkpoints.storage.model_files import ModelFiles
assert ModelFiles._hash
if sys.argv.pop(1) == {BASELINE!r}:
    ModelFiles._hash = lambda *args: None
runpy.run_module("stageline", run_name="__main__")
"""


def first_token_s(model: str, stages: int, start: str, cache: Path) -> float:
    if start == FIRST:
        shutil.rmtree(cache / DIGESTS, ignore_errors=True)
    arguments = ["run", model, "Name three rivers.", "--max-tokens", "2", "--stages", str(stages)]
    began_s = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-c", _LAUNCHER, start, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"STAGELINE_CACHE": str(cache)},
    ) as process:
        assert process.stdout is not None
        process.stdout.read(1)
        elapsed_s = time.perf_counter() - began_s
        process.stdout.read()
    if process.returncode:
        sys.exit(f"stageline {' '.join(arguments)} failed")
    return elapsed_s


def drop_from_page_cache(model: str) -> None:
    for path in pieces_by_path(open_model(model).checkpoint.tensors.values()):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(model: str, stages: int, rounds: int, is_cold: bool) -> dict[str, list[float]]:
    """The three starts take turns to go first, after one to warm up."""

    def time_start(start: str, cache: Path) -> float:
        if is_cold:
            drop_from_page_cache(model)
        return first_token_s(model, stages, start, cache)

    with tempfile.TemporaryDirectory() as cache:
        first_token_s(model, stages, FIRST, Path(cache))
        runs = [partial(time_start, start, Path(cache)) for start in STARTS]
        return dict(zip(STARTS, rotate(runs, rounds)))


def remembered_s(model: str) -> float:
    """All that a second start does for hashes. It is far below the noise between starts."""
    paths = pieces_by_path(open_model(model).checkpoint.tensors.values())
    for path in paths:
        file_digest(path)
    began_s = time.perf_counter()
    for path in paths:
        file_digest(path)
    return time.perf_counter() - began_s


def main(
    model: str,
    rounds: int = 6,
    stages: Annotated[list[int] | None, typer.Option(help="1 and 2, unless given.")] = None,
    cold: Annotated[bool, typer.Option(help="Read the weights from the disk each time.")] = False,
) -> None:
    print(f"Finding the hashes remembered takes {1e3 * remembered_s(model):.2f} ms.")
    print_row(
        "stages", "start", "s", "without hashing", "ratio", "range of ratios", is_heading=True
    )
    for count in stages or (1, 2):
        seconds = measure(model, count, rounds, cold)
        for start in (FIRST, SECOND):
            ratios = [ours / other for ours, other in zip(seconds[start], seconds[BASELINE])]
            print_row(
                "inline" if count == 1 else f"{count} on Ray",
                start,
                *(f"{statistics.median(seconds[own]):.2f}" for own in (start, BASELINE)),
                f"{statistics.median(ratios):.2f}x",
                f"{min(ratios):.2f} to {max(ratios):.2f}",
            )


if __name__ == "__main__":
    typer.run(main)
