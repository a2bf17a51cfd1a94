"""What the KV store's disk tier gives and costs."""

import itertools
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import typer

from benchmarks.rounds import Figures, compare
from benchmarks.streams import LONG, random_prompt, time_first_token
from stageline import Coordinator, Sampling

app = typer.Typer(help=__doc__)
_start = partial(Coordinator, device="cpu", speculate="off")


@app.command()
def restart(model: str, restarts: int = 3) -> None:
    """From `submit` to the first token of a long prompt: cold, and then under another split."""
    prompt, warm_s = random_prompt(LONG), []
    with tempfile.TemporaryDirectory() as folder:
        with _start(model, kv_store=folder) as llm:
            cold_s = time_first_token(llm, prompt)
        for _ in range(restarts):
            _drop_from_page_cache(folder)
            with _start(model, kv_store=folder, stages=2) as llm:
                warm_s.append(time_first_token(llm, prompt))
    median_s = statistics.median(warm_s)
    print(f"cold {cold_s:.1f} s, after a restart {median_s:.2f} s: {cold_s / median_s:.0f}x")


@app.command()
def conversations(model: str, count: int = 20, turns: int = 4, turn_tokens: int = 256) -> None:
    """Conversations that go on side by side, and whose KV ends at four times the pool."""
    sampling = Sampling(max_tokens=24, seed=1, ignore_eos=True)
    seeds, pool = itertools.count(), count * turns * turn_tokens // 4
    with tempfile.TemporaryDirectory() as folder:
        for store in (folder, None):
            texts: list[list[int]] = [[] for _ in range(count)]
            num_earlier = num_hits = 0
            with _start(model, kv_store=store, kv_tokens=pool, context=turns * turn_tokens) as llm:
                began_s = time.perf_counter()
                for _ in range(turns):
                    num_earlier += sum(map(len, texts))
                    for text in texts:
                        text += random_prompt(turn_tokens - 24, next(seeds))
                    for text, done in zip(texts, llm.generate_batch(texts, sampling)):
                        text += done.token_ids
                        num_hits += done.cached_tokens
                took_s = time.perf_counter() - began_s
            share = f"{num_hits / num_earlier:.1%} of earlier tokens are hits"
            print(f"{'with' if store else 'without'} kv_store: {share}, in {took_s:.0f} s")


@app.command()
def cost(model: str, stages: int = 1, rounds: int = 8) -> None:
    """With a disk tier, against no store and no prefix cache. Nothing is ever a hit."""
    seeds = itertools.count()

    def run(llm: Coordinator) -> Figures:
        prefill_s = time_first_token(llm, random_prompt(1024, next(seeds)))
        done = llm.generate(random_prompt(8, next(seeds)), Sampling(max_tokens=97, ignore_eos=True))
        return {"prefill of 1,024": 1024 / prefill_s, "decode": 96 / done.decode_s}

    with (
        tempfile.TemporaryDirectory() as folder,
        _start(model, stages=stages, kv_store=folder) as storing,
        _start(model, stages=stages, prefix_cache=False) as plain,
    ):
        compare(("kv_store", "none"), partial(run, storing), partial(run, plain), rounds)


@app.command()
def shared(
    model: str, context: int = 4096, random_weights: str | None = None, rounds: int = 12
) -> None:
    """A Ray stage, whose memory is shared, against an inline one, by the stage's own clock."""
    prompt, sampling = random_prompt(context), Sampling(max_tokens=33, ignore_eos=True)

    def run(llm: Coordinator) -> Figures:
        with llm.stream(prompt, sampling) as stream:
            next(stream)
            before = llm.status()
            for _ in stream:
                pass
        after = llm.status()
        busy_s = after.stages[0].busy_s - before.stages[0].busy_s
        return {
            f"decode at {context:,}": (after.generated_tokens - before.generated_tokens) / busy_s
        }

    start = partial(_start, model, stages=1, random_weights=random_weights, kv_tokens=2 * context)
    with start(runtime="ray") as on_ray, start(runtime="inline") as inline:
        compare(("shared", "private"), partial(run, on_ray), partial(run, inline), rounds)


def _drop_from_page_cache(folder: str) -> None:
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    app()
