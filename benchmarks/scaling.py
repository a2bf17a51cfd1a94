"""Several Ray stages of one thread against one stage of one thread."""

import contextlib
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks import charts
from stageline import Coordinator, Sampling
from stageline.cli.bench import time_one_stream, time_streams
from stageline.cli.workload import random_prompts

NEW_TOKENS = 16
Work = Callable[[Coordinator], float]


def main(
    model: str,
    stages: int = 2,
    also: str = typer.Option("", help="More splits to try, such as 16,16/18,14."),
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
    with contextlib.ExitStack() as cleanup:
        llms = [cleanup.enter_context(start(stages=1))]
        for layers in [None, *filter(None, also.split("/"))]:
            llms.append(cleanup.enter_context(start(stages=stages, layers=layers, runtime="ray")))
        names = ["/".join(str(len(stage.layers)) for stage in llm.status().stages) for llm in llms]
        names[1] += " (default)"
        for llm in llms:  # to warm up
            time_one_stream(llm, 128, 4)
        print(f"| tokens/s | 1 stage | {' | '.join(names[1:])} |\n{'|---' * (len(llms) + 1)}|")
        medians: dict[str, list[float]] = {name: [] for name in names[1:]}
        for what, (measure, repeats) in works.items():
            rates: list[list[float]] = [[] for _ in llms]
            for index in range(rounds * repeats):
                for own, llm in [*zip(rates, llms)][:: (-1) ** index]:
                    own.append(measure(llm))
                    llm.score([1, 2])  # until the Steps of closed streams have ended
            cells = [what, f"{statistics.median(rates[0]):.1f}"]
            for name, own in zip(names[1:], rates[1:]):
                ratios = [ours / one for ours, one in zip(own, rates[0])]
                medians[name].append(statistics.median(ratios))
                cells.append(f"{medians[name][-1]:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {' | '.join(cells)} |", flush=True)
        if only in "gap":
            print(f"\nThe longest gap in a 4,000-token prompt: {_gap(llms[1]):.1f}x the usual one.")
    if charts_in is not None:
        title = f"{stages} stages against one, by layers on each"
        charts.bars(charts_in / "stages.svg", title, "times one stage", [*works], medians)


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
