"""Short requests beside a long prompt: how long they wait, and what sharing the Steps costs.

The second table compares with another checkout, which must have its kernels built in place.
"""

import json
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import typer

from stageline import Coordinator, Sampling

_SHORT, _NEW_TOKENS = 20, 16
_CLIENTS = 4
_PAUSE_S = 2.0
# It runs in either checkout, so `serve_rounds` uses only names that both have.
_SERVE = f"import runpy; runpy.run_path({str(Path(__file__).resolve())!r})['serve_rounds']()"


def main(
    other: Path, model: str, stages: int = 1, length: int = 7500, shorts: int = 96, rounds: int = 2
) -> None:
    from benchmarks.against import rounds_in
    from benchmarks.rounds import take_turns
    from benchmarks.tables import print_row

    settings = {"model": model, "stages": stages, "speculate": "off"}
    with _warm(settings) as llm:
        long_s, waits_s = time_probes(llm, length)
    print(
        f"{len(waits_s)} short requests in turn, behind {length:,} tokens that take {long_s:.1f} s"
    )
    print_row("first token", "s", "of that prompt's time", is_heading=True)
    for name, wait_s in (("median", statistics.median(waits_s)), ("slowest", max(waits_s))):
        print_row(name, f"{wait_s:.2f}", f"{wait_s / long_s:.1%}")

    work = (_SERVE, {"settings": settings, "length": length, "shorts": shorts})
    with rounds_in(Path(__file__).parents[1], *work) as ours, rounds_in(other, *work) as theirs:
        pairs = take_turns(ours, theirs, rounds)
    print(f"\nThat prompt, and {shorts} short requests from {_CLIENTS} clients")
    print_row("", "this", other.name, "ratio in each round", is_heading=True)
    for what in pairs[0][0]:
        mine, others = ([figures[what] for figures in side] for side in zip(*pairs))
        ratios = ", ".join(f"{a / b:.2f}" if b else "-" for a, b in zip(mine, others))
        print_row(what, f"{statistics.mean(mine):.1f}", f"{statistics.mean(others):.1f}", ratios)


def time_probes(llm: Coordinator, length: int) -> tuple[float, list[float]]:
    """The long prompt's time, and that of each short request sent at some point of it."""
    waits_s = []
    long = llm.submit(_prompt(llm, length), Sampling(max_tokens=1))
    while not long.done():
        waits_s.append(_time_short(llm, 1))
        wait([long], random.uniform(0, 2 * _PAUSE_S))
    return long.result().prefill_s, waits_s


def time_load(llm: Coordinator, length: int, shorts: int) -> dict[str, float]:
    """The work is the same in any order. Each client sends a request as soon as its last ends."""
    began_s = time.perf_counter()
    long = llm.submit(_prompt(llm, length), Sampling(max_tokens=1))
    with ThreadPoolExecutor(_CLIENTS) as clients:
        sent = [clients.submit(_time_short, llm, _NEW_TOKENS) for _ in range(shorts)]
        long_s, num_beside = long.result().prefill_s, sum(short.done() for short in sent)
    num_tokens = length + shorts * (_SHORT + _NEW_TOKENS)
    return {
        "tokens/s, read and generated": num_tokens / (time.perf_counter() - began_s),
        "the long prompt, s": long_s,
        "short requests that ended before it": num_beside,
        "the slowest first token of one, s": max(short.result() for short in sent),
    }


def serve_rounds() -> None:
    """A line asks for a round."""
    given = json.loads(sys.argv[1])
    with _warm(given.pop("settings")) as llm:
        for _ in sys.stdin:
            print(json.dumps(time_load(llm, **given)), flush=True)


def _warm(settings: dict[str, Any]) -> Coordinator:
    llm = Coordinator(**settings)
    llm.generate(_prompt(llm, 256), Sampling(max_tokens=_NEW_TOKENS, ignore_eos=True))
    return llm


def _time_short(llm: Coordinator, max_tokens: int) -> float:
    """To its first token."""
    began_s = time.perf_counter()
    done = llm.generate(_prompt(llm, _SHORT), Sampling(max_tokens=max_tokens, ignore_eos=True))
    return time.perf_counter() - began_s - done.decode_s


def _prompt(llm: Coordinator, length: int) -> list[int]:
    """A new one, so that the prefix cache has none of it."""
    return random.choices(range(llm.vocab_size), k=length)


if __name__ == "__main__":
    typer.run(main)
