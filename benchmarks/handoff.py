"""A prefill side and a decode side of one core each, and loading a saved prefix."""

import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import typer

from coordinator.coordinator import parts_of
from stageline import Coordinator, Sampling
from stageline.cli.workload import random_prompts

ONE_TOKEN = Sampling(max_tokens=1)


def main(model: str, prompt: int = 1024, rounds: int = 5, rows: str = "sides,prefix") -> None:
    start = partial(Coordinator, model, device="cpu", speculate="off")
    if "sides" in rows:
        with start(prefill_stages=1, threads=1, prefix_cache=False) as llm:
            _sides(llm, prompt, rounds)
        with start(threads=1, prefix_cache=False) as llm:
            _show("With one pipeline, a stream keeps", [_kept_speed(llm, prompt)], "{:.0%}")
    for stages in (1, 2) if "prefix" in rows else ():
        with start(stages=stages) as llm, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "prefix")
            llm.save_prefix(random_prompts(llm, [2000], seed=0)[0], path)
            times = [
                (_time(partial(llm.load_prefix, path)), _time(path.read_bytes))
                for _ in range(rounds)
            ]
            what = f"{llm.status().runtime}: {path.stat().st_size >> 20} MiB"
            _show(f"{what} loads in", [1e3 * load_s for load_s, _ in times], "{:.0f} ms")
            _show("  against reading the file", [a / b for a, b in times], "{:.2f}x")


def _sides(llm: Coordinator, length: int, rounds: int) -> None:
    llm.generate([5] * length, ONE_TOKEN)  # to warm up
    added = []
    for _ in range(rounds):
        total_s = _time(partial(llm.generate, [5] * length, ONE_TOKEN))
        reading_s = _time(partial(_read_only, llm, length))
        added.append(total_s / reading_s - 1)
    _show("The hand-off adds to the time to first token", added, "{:+.1%}")
    _show("A stream keeps", [_kept_speed(llm, length) for _ in range(rounds)], "{:.0%}")


def _read_only(llm: Coordinator, length: int) -> None:
    """The whole request on the prefill side's own stage, with no hand-off."""
    parts = parts_of(llm)
    assert parts.router is not None
    job = parts.inputs.process([5] * length, ONE_TOKEN)
    parts.router.prefill.submit([job])
    job.future.result()


def _kept_speed(llm: Coordinator, length: int) -> float:
    """The same stream, while two prompts are read, against the same tokens alone."""
    sampling = Sampling(temperature=0, ignore_eos=True)
    with llm.stream([7] * 8, sampling) as stream:
        next(stream)
        futures = [llm.submit([5] * length, ONE_TOKEN) for _ in range(3)]
        began_s, count = time.monotonic(), 0
        for count, _ in enumerate(stream, 1):  # noqa: B007
            if futures[1].done():
                break
        disturbed_s = time.monotonic() - began_s
    for future in futures:
        future.cancel()
    time.sleep(2)  # until the last chunk has ended
    return llm.generate([7] * 8, sampling.replace(max_tokens=count + 1)).decode_s / disturbed_s


def _time(action: Callable[[], object]) -> float:
    began_s = time.perf_counter()
    action()
    return time.perf_counter() - began_s


def _show(what: str, values: Sequence[float], form: str) -> None:
    low, middle, high = map(form.format, (min(values), statistics.median(values), max(values)))
    print(f"{what} {middle} ({low} to {high})", flush=True)


if __name__ == "__main__":
    typer.run(main)
