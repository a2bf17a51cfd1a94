"""Interleaved rounds. A machine's speed drifts, so only ratios within a round are compared."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from benchmarks.tables import print_row

Figures = Mapping[str, float]
T = TypeVar("T")


def take_turns(ours: Callable[[], T], baseline: Callable[[], T], rounds: int) -> list[tuple[T, T]]:
    """Our result and the baseline's for each round. The two take turns to go first."""
    return [*zip(*rotate([ours, baseline], rounds))]


def rotate(runs: Sequence[Callable[[], T]], rounds: int) -> list[list[T]]:
    """Each run's results, one for each round. They take turns to go first."""
    results: list[list[T]] = [[] for _ in runs]
    for first in range(rounds):
        for turn in range(first, first + len(runs)):
            results[turn % len(runs)].append(runs[turn % len(runs)]())
    return results


def compare(
    names: tuple[str, str],
    ours: Callable[[], Figures],
    baseline: Callable[[], Figures],
    rounds: int,
) -> None:
    """Print a table of medians, after one round to warm up."""
    pairs = take_turns(ours, baseline, rounds + 1)[1:]
    print_row("tokens/s", *names, "ratio", "range of ratios", is_heading=True)
    for what in pairs[0][0]:
        mine, theirs = ([figures[what] for figures in side] for side in zip(*pairs))
        ratios = [a / b for a, b in zip(mine, theirs)]
        print_row(
            what,
            *(f"{statistics.median(rates):.1f}" for rates in (mine, theirs)),
            f"{statistics.median(ratios):.2f}x",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
        )


def describe_ratios(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
