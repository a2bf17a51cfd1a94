"""Several Ray stages of one thread against one stage of one thread."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks import charts
from benchmarks.rounds import describe_ratios, take_turns
from benchmarks.tables import print_row
from stageline import Coordinator, Sampling
from stageline.cli.timers import time_one_stream, time_streams
from stageline.cli.workload import random_prompts

NEW_TOKENS = 16
Work = Callable[[Coordinator], float]


def main(
    model: str,
    stages: int = 2,
    also: str = typer.Option("", help="More splits to try, such as 16,16/18,14."),
    copies: bool = typer.Option(False, help="Also time a whole model on each core: the ceiling."),
    prompt: int = 2048,
    streams: int = 32,
    rounds: int = 5,
    only: str = typer.Option("", help="Take only the rows whose names have this."),
    charts_in: Path | None = None,
) -> None:
    works: dict[str, tuple[Work, int]] = {  # short ones are noisier, and get more rounds
        f"prefill of {prompt:,} tokens": (lambda llm: time_one_stream(llm, prompt, 1)[0], 1),
        f"decode of {streams} streams": (lambda llm: time_streams(llm, streams, NEW_TOKENS), 2),
        "decode of one stream": (lambda llm: time_one_stream(llm, 16, 2 * NEW_TOKENS)[1], 2),
    }
    works = {what: work for what, work in works.items() if only in what}
    start = partial(
        Coordinator, model, device="cpu", threads=1, prefix_cache=False, speculate="off"
    )
    ratios: dict[str, dict[str, list[float]]] = {}
    alone: dict[str, list[float]] = {what: [] for what in works}

    def compare(name: str, llms: Sequence[Coordinator]) -> None:
        ratios[name] = {}
        for llm in (one, *llms):  # to warm up
            time_one_stream(llm, 128, 4)
        for what, (measure, repeats) in works.items():
            first, second = (partial(_total_rate, measure, side) for side in ([one], llms))
            pairs = take_turns(first, second, rounds * repeats)
            alone[what] += [rate for rate, _ in pairs]
            ratios[name][what] = [ours / rate for rate, ours in pairs]
            print(f"{name}, {what}: {describe_ratios(ratios[name][what])}", file=sys.stderr)

    # One pipeline at a time, since even an idle Ray actor takes about 1% of a core.
    with start(stages=1) as one:
        for layers in [None, *filter(None, also.split("/"))]:
            with start(stages=stages, layers=layers, runtime="ray") as llm:
                name = "/".join(str(len(stage.layers)) for stage in llm.status().stages)
                compare(name + " (default)" * (layers is None), [llm])
                if layers is None and only in "gap":
                    print(f"The longest gap in a 4,000-token prompt: {_gap(llm):.1f}x the usual.\n")
        if copies:
            with contextlib.ExitStack() as cleanup:
                others = [cleanup.enter_context(start(stages=1)) for _ in range(stages - 1)]
                compare(f"{stages} whole copies", [one, *others])
    print_row("tokens/s", "1 stage", *ratios, is_heading=True)
    for what, rates in alone.items():
        cells = (describe_ratios(own[what]) for own in ratios.values())
        print_row(what, f"{statistics.median(rates):.1f}", *cells)
    if charts_in is not None:
        title = f"{stages} stages against one, by layers on each"
        medians = {name: [*map(statistics.median, own.values())] for name, own in ratios.items()}
        charts.bars(charts_in / "stages.svg", title, "times one stage", [*works], medians)


def _total_rate(measure: Work, llms: Sequence[Coordinator]) -> float:
    """While they all run at once."""
    with ThreadPoolExecutor(len(llms)) as pool:
        rate = sum(pool.map(measure, llms))
    for llm in llms:
        llm.score([1, 2])  # until the Steps of closed streams have ended
    return rate


def _gap(llm: Coordinator) -> float:
    short, long = random_prompts(llm, [16, 4000], seed=2)
    with llm.stream(short, Sampling(ignore_eos=True)) as stream:
        calm = [time.monotonic() for _ in zip(range(48), stream)]
        reading, times = llm.submit(long, Sampling(max_tokens=1)), calm[-1:]
        while not reading.done():
            next(stream)
            times.append(time.monotonic())
    usual_s = statistics.median(b - a for a, b in pairwise(calm))
    return max(b - a for a, b in pairwise(times)) / usual_s


if __name__ == "__main__":
    typer.run(main)
