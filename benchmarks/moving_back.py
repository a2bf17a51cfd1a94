"""Layers move back onto one of two nodes, under a long stream. It needs root, for namespaces."""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks.streams import SAMPLING, random_prompt
from stageline import Coordinator

_MARGIN = 10  # tokens before the move begins, and after it is over


def main(model: Path, context: int = 4000, rounds: int = 5, address: str | None = None) -> None:
    """`address` is for its own use, on the first of the nodes."""
    if address:
        return _measure(str(model), context, rounds, address)
    hosts = import_module("tests.support.hosts")  # it has no types
    with tempfile.TemporaryDirectory() as folder, hosts.joined_hosts(Path(folder), 2) as both:
        hosts.start_cluster(both, "--num-cpus 1 --include-dashboard false")
        words = [sys.executable, "-m", __spec__.name, model.absolute(), "--context", context]
        words += ["--rounds", rounds, "--address", f"{both[0].address}:6379"]
        subprocess.run(both[0].command(*words), env=both[0].environment, check=True)


def _measure(model: str, context: int, rounds: int, address: str) -> None:
    logging.getLogger("stageline").setLevel(logging.ERROR)
    prompt, pauses_s, replies = random_prompt(context), [], []
    with Coordinator(model, address=address, stages=2, speculate="off") as llm:
        planned = _split(llm)
        (other,) = {node for node, _ in planned} - {address.partition(":")[0]}
        for _ in range(rounds):
            drain_s, before = _stream_through(partial(llm.drain, other), llm, prompt)
            pause_s, after = _stream_through(partial(llm.restore, other), llm, prompt)
            assert _split(llm) == planned
            print(f"Drain: {drain_s:.2f} s. Return: {pause_s:.2f} s.", flush=True)
            pauses_s.append(pause_s)
            replies += [before, after]
        calm = llm.generate(prompt, SAMPLING.replace(max_tokens=max(map(len, replies)))).logprobs
        assert calm and all(own == calm[: len(own)] for own in replies)
    median_s, most_s = statistics.median(pauses_s), max(pauses_s)
    print(f"After {context:,} tokens, a return pauses {median_s:.2f} s (at most {most_s:.2f}).")


def _stream_through(
    move: Callable[[], None], llm: Coordinator, prompt: list[int]
) -> tuple[float, list[float]]:
    """The longest gap between two tokens, and their log-probabilities."""
    times_s: list[float] = []
    logprobs: list[float] = []
    sampling = SAMPLING.replace(max_tokens=llm.status().context - len(prompt))
    with ThreadPoolExecutor(1) as pool, llm.stream(prompt, sampling) as stream:
        moving, num_left = None, _MARGIN
        for delta in stream:
            times_s.append(time.perf_counter())
            logprobs += delta.logprobs or []
            if len(times_s) == _MARGIN:
                moving = pool.submit(move)
            if moving and moving.done() and not (num_left := num_left - 1):
                moving.result()
                return max(after - before for before, after in pairwise(times_s)), logprobs
    raise RuntimeError("The context was full before the layers had moved. Use a shorter prompt.")


def _split(llm: Coordinator) -> list[tuple[str, range]]:
    return [(stage.node, stage.layers) for stage in llm.status().stages]


if __name__ == "__main__":
    typer.run(main)
