"""Every speed target of one stage, in one run of a few minutes, with its charts."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from benchmarks import charts
from benchmarks.speed import (
    COLUMNS,
    Figure,
    Workload,
    describe,
    describe_limits,
    measure,
    print_row,
)

_SHAPES = Path(__file__).parents[1] / "configs" / "shapes"


class Target(NamedTuple):
    """Reaching either is enough."""

    ratio: float | None = None  # to llama.cpp
    memory_share: float | None = None

    def judge(self, figure: Figure) -> str:
        goals = {}
        if self.ratio:
            goals[f"{self.ratio}x"] = statistics.median(figure.ratios) >= self.ratio
        if self.memory_share:
            goals[f"{self.memory_share:.0%} of memory"] = figure.memory_share >= self.memory_share
        return f"{' or '.join(goals)}: {'met' if any(goals.values()) else 'MISSED'}"


@dataclass(frozen=True)
class Row:
    label: str
    model: str  # a GGUF file in the folder, or a shape that runs on random weights
    workload: Workload
    targets: tuple[Target | None, ...]  # in the order of `measure`; None leaves a figure out
    rounds: int = 3

    @property
    def is_shape(self) -> bool:
        return not self.model.endswith(".gguf")


_QUANTISED = (Target(1.4), Target(1.3, 0.88), Target(1.5))
ROWS = {
    "q8": Row("360M Q8_0", "360M-q8_0.gguf", Workload(streams=16), _QUANTISED),
    "q4": Row("1.7B Q4_K_M", "1.7B-q4_k_m.gguf", Workload(streams=16), _QUANTISED),
    "long": Row("360M Q8_0 at 4,096", "360M-q8_0.gguf", Workload(4096), (Target(1.3),) * 2, 1),
    "f16": Row("360M F16", "360M-f16.gguf", Workload(), (Target(1.0),) * 2),
    "15m": Row("15M F32", "llama2c-15m", Workload(8, 240), (None, Target(memory_share=0.8)), 5),
    "110m": Row("110M F32", "llama2c-110m", Workload(8, 240), (None, Target(memory_share=0.9)), 5),
}


def main(
    folder: Annotated[Path, typer.Argument(help="Holds the SmolLM2 GGUF files.")] = Path(),
    rows: Annotated[str, typer.Option(help="Which to run, with commas.")] = ",".join(ROWS),
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int | None, typer.Option(min=1, help="By default 1 to 5, by row.")] = None,
    charts_in: Annotated[Path | None, typer.Option(help="By default docs/, for all rows.")] = None,
) -> None:
    chosen = [_find(name.strip(), folder) for name in rows.split(",")]
    results: dict[str, tuple[Figure, Target]] = {}
    print_row("model", "work", *COLUMNS, "target", is_heading=True)
    for row in chosen:
        path, weights = (_SHAPES, "float32") if row.is_shape else (folder, None)
        figures = measure(
            str(path / row.model), row.workload, threads, rounds or row.rounds, weights
        )
        for figure, target in zip(figures, row.targets):
            if target is not None:
                results[f"{row.label}, {figure.what}"] = (figure, target)
                print_row(row.label, figure.what, *describe(figure), target.judge(figure))
    print(f"\n{describe_limits(figure for figure, _ in results.values())}")
    if charts_in or set(chosen) == set(ROWS.values()):
        _draw(results, threads, charts_in or charts.DOCS)


def _find(name: str, folder: Path) -> Row:
    if name not in ROWS:
        raise typer.BadParameter(f"There is no row {name!r}. Choose among {', '.join(ROWS)}.")
    row = ROWS[name]
    if not row.is_shape and not (folder / row.model).is_file():
        raise typer.BadParameter(
            f"{folder / row.model} is missing. Make it with llama-quantize, or leave {name} out "
            "of --rows."
        )
    return row


def _draw(results: dict[str, tuple[Figure, Target]], threads: int, folder: Path) -> None:
    if compared := {label: both for label, both in results.items() if both[0].ratios}:
        charts.bars(
            folder / "one-stage-speed.svg",
            f"One stage against llama.cpp, on {threads} threads",
            "tokens/s, as a multiple of llama.cpp's",
            list(compared),
            {"Stageline": [statistics.median(figure.ratios) for figure, _ in compared.values()]},
            [target.ratio for _, target in compared.values()],
            "{:.2f}x",
        )
    figures = [figure for figure, _ in results.values()]
    charts.bars(
        folder / "one-stage-limits.svg",
        f"One stage against the machine's limits, on {threads} threads",
        "% of the measured limit",
        list(results),
        {
            "memory bandwidth": [100 * figure.memory_share for figure in figures],
            "arithmetic": [100 * figure.arithmetic_share for figure in figures],
        },
        number_format="{:.0f}%",
    )


if __name__ == "__main__":
    typer.run(main)
