"""One stage against llama.cpp on the same file and cores, and against the machine's limits."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import typer

from benchmarks.demand import Demand, demand_of
from benchmarks.limits import Limits, measure_limits
from benchmarks.rounds import take_turns
from stageline import Coordinator
from stageline.cli.commands.bench import time_one_stream, time_streams
from stages.checkpoints.formats import open_model

_STREAM_PROMPT = 16  # as in `time_streams`


@dataclass(frozen=True)
class Workload:
    prompt: int = 256
    new_tokens: int = 32
    streams: int = 0  # that decode together, in a run of their own
    stream_tokens: int = 16


class Figure(NamedTuple):
    """One kind of work. Each list has an entry for each round."""

    what: str
    demand: Demand
    rates: list[float]  # tokens per second
    peer_rates: list[float]  # empty without a peer
    limits: list[Limits]

    @property
    def ratios(self) -> list[float]:
        return [ours / theirs for ours, theirs in zip(self.rates, self.peer_rates)]

    @property
    def memory_share(self) -> float:
        return self._share(lambda limits: self.demand.memory_bytes / limits.memory_bytes)

    @property
    def arithmetic_share(self) -> float:
        _, floats, whole = self.demand
        return self._share(lambda top: floats / top.float_products + whole / top.byte_products)

    def _share(self, least_s: Callable[[Limits], float]) -> float:
        return statistics.median(r * least_s(top) for r, top in zip(self.rates, self.limits))


def measure(
    model: str, workload: Workload, threads: int, rounds: int, random_weights: str | None = None
) -> list[Figure]:
    """Prefill, decode, and perhaps decode of many streams. Random weights have no peer."""
    prompt, streams = workload.prompt, workload.streams
    peer = None if random_weights else _open_peer(model, workload, threads)
    limits = []
    with Coordinator(
        model,
        device="cpu",
        threads=threads,
        prefix_cache=False,
        speculate="off",
        random_weights=random_weights,
    ) as llm:

        def ours() -> list[float]:
            limits.append(measure_limits(threads))
            rates = list(time_one_stream(llm, prompt, workload.new_tokens))
            return rates + ([time_streams(llm, streams, workload.stream_tokens)] if streams else [])

        time_one_stream(llm, min(prompt, 16), 4)  # to warm up
        mine, theirs = zip(*take_turns(ours, peer or list, rounds))
        chunk = min(prompt, llm.status().chunk)
    checkpoint = open_model(model, random_weights=random_weights).checkpoint
    kinds = [
        (f"prefill of {prompt:,}", chunk, prompt / 2, True),
        ("decode", 1, prompt + workload.new_tokens / 2, False),
        (f"decode of {streams} streams", streams, _STREAM_PROMPT + workload.stream_tokens, False),
    ]
    peer_rates = [*zip(*theirs)] or [()] * len(kinds)
    return [
        Figure(what, demand_of(checkpoint, rows, keys, is_prompt), [*rates], [*others], limits)
        for (what, rows, keys, is_prompt), rates, others in zip(kinds, zip(*mine), peer_rates)
    ]


def _open_peer(gguf: str, workload: Workload, threads: int) -> Callable[[], list[float]]:
    from benchmarks.peer import Peer  # the other figures need no llama.cpp

    streams = workload.streams
    alone = Peer(gguf, threads, context=workload.prompt + 2 * workload.new_tokens)
    together = Peer(gguf, threads, streams, context=256) if streams else None
    for peer in filter(None, (alone, together)):
        peer.time_streams(1, 16, 4)  # to warm up

    def run() -> list[float]:
        rates = list(alone.time_streams(1, workload.prompt, workload.new_tokens))
        if together is not None:
            rates.append(together.time_streams(streams, _STREAM_PROMPT, workload.stream_tokens)[1])
        return rates

    return run


COLUMNS = ("tokens/s", "llama.cpp", "ratio (range)", "GB/s (of limit)", "GOP/s (of limit)")


def describe(figure: Figure) -> list[str]:
    """Cells under COLUMNS. A multiplication and its addition are two operations."""
    rate, ratios, demand = statistics.median(figure.rates), figure.ratios, figure.demand
    operations = 2 * (demand.float_products + demand.byte_products)
    against_peer = ["", ""]
    if ratios:
        against_peer = [
            f"{statistics.median(figure.peer_rates):.1f}",
            f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        ]
    return [
        f"{rate:.1f}",
        *against_peer,
        f"{rate * demand.memory_bytes / 1e9:.1f} ({figure.memory_share:.0%})",
        f"{rate * operations / 1e9:.0f} ({figure.arithmetic_share:.0%})",
    ]


def describe_limits(figures: Iterable[Figure]) -> str:
    rounds = [limits for figure in figures for limits in figure.limits]
    memory, floats, whole = (statistics.median(each) / 1e9 for each in zip(*rounds))
    return (
        f"Median limits: {memory:.1f} GB/s from memory, {2 * floats:.0f} GOP/s in float32, "
        f"{2 * whole:.0f} GOP/s in 8 bits."
    )


def print_row(*cells: str, is_heading: bool = False) -> None:
    rule = "\n" + "|---" * len(cells) + "|" if is_heading else ""
    print(f"| {' | '.join(cells)} |{rule}", flush=True)


def main(
    gguf: str, threads: int = 2, prompt: int = 256, streams: int = 16, rounds: int = 5
) -> None:
    figures = measure(gguf, Workload(prompt, streams=streams), threads, rounds)
    print_row("work", *COLUMNS, is_heading=True)
    for figure in figures:
        print_row(figure.what, *describe(figure))
    print(f"\n{describe_limits(figures)}")


if __name__ == "__main__":
    typer.run(main)
