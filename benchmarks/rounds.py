"""Interleaved rounds. A machine's speed drifts, so only ratios within a round are compared."""

import statistics
from collections.abc import Callable, Mapping
from typing import TypeVar

Figures = Mapping[str, float]
T = TypeVar("T")


def take_turns(ours: Callable[[], T], baseline: Callable[[], T], rounds: int) -> list[tuple[T, T]]:
    """Our result and the baseline's for each round. The two take turns to go first."""
    pairs = []
    for index in range(rounds):
        first, second = (baseline(), ours()) if index % 2 else (ours(), baseline())
        pairs.append((second, first) if index % 2 else (first, second))
    return pairs


def compare(
    names: tuple[str, str],
    ours: Callable[[], Figures],
    baseline: Callable[[], Figures],
    rounds: int,
) -> None:
    """Print a table of medians, after one round to warm up."""
    pairs = take_turns(ours, baseline, rounds + 1)[1:]
    print(
        f"| tokens/s | {names[0]} | {names[1]} | ratio | range of ratios |\n|---|---|---|---|---|"
    )
    for what in pairs[0][0]:
        mine, theirs = ([figures[what] for figures in side] for side in zip(*pairs))
        ratios = [a / b for a, b in zip(mine, theirs)]
        print(
            f"| {what} | {statistics.median(mine):.1f} | {statistics.median(theirs):.1f} "
            f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
