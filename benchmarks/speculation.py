"""One stream with drafts against the same stream without. The tokens must be the same."""

import contextlib
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import typer

from benchmarks.ik_peer import IkPeer
from benchmarks.prompts import COPYING, PROMPTS
from benchmarks.rounds import Figures, compare, rotate
from benchmarks.tables import print_row
from stageline import Coordinator, Sampling

app = typer.Typer()


def _reply(llm: Coordinator, prompt: str, sampling: Sampling) -> tuple[list[int], float]:
    done = llm.chat([{"role": "user", "content": prompt}], sampling)
    return done.token_ids, done.decode_s


def _accepted(llm: Coordinator) -> str:
    status = llm.status()
    return f"{status.accepted_tokens:,} of {status.drafted_tokens:,} drafts were right."


@app.command()
def new_text(
    model: str,
    drafts: str,
    temperature: float = 0,
    tokens: int = 64,
    every: int = 1,
    whole: bool = True,
    ik: Path | None = None,
) -> None:
    """The fixed prompts on 2 Ray stages of 1 thread, and with --whole on one stage of 2 threads."""
    ways: dict[str, dict[str, Any]] = {
        "2 stages, none": {"stages": 2, "threads": 1, "speculate": "off"},
        "2 stages, drafts": {"stages": 2, "threads": 1, "speculate": drafts},
    }
    if whole:
        ways["1 stage, none"] = {"stages": 1, "threads": 2, "speculate": "off"}
        ways["1 stage, drafts"] = {"stages": 1, "threads": 2, "speculate": drafts}
    sums: dict[str, list[float]] = {}  # the tokens, and then each way's seconds
    peer_rates = []
    with contextlib.ExitStack() as cleanup:
        llms = [cleanup.enter_context(Coordinator(model, device="cpu", **w)) for w in ways.values()]
        prompts = [(kind, prompt) for kind, own in PROMPTS.items() for prompt in own]
        for seed, (kind, prompt) in [*enumerate(prompts)][::every]:
            sampling = Sampling(max_tokens=tokens, temperature=temperature, seed=seed)
            order = [(seed + i) % len(llms) for i in range(len(llms))]
            replies = dict(sorted((i, _reply(llms[i], prompt, sampling)) for i in order))
            (token_ids,) = {tuple(own) for own, _ in replies.values()}
            figures = [len(token_ids) - 1, *(seconds for _, seconds in replies.values())]
            for name in (kind, "all"):
                sums[name] = [a + b for a, b in zip(sums.get(name, [0] * len(figures)), figures)]
            if ik and seed % 6 == 0:
                peer_rates.append(IkPeer(ik, model, 1).time_over_rpc(2, 48, tokens // 2))
        print_row("tokens/s", *ways, is_heading=True)
        for name, (count, *times_s) in sorted(sums.items(), key=lambda row: row[0] == "all"):
            cells = (f"{count / own_s:.1f} ({times_s[0] / own_s:.2f}x)" for own_s in times_s)
            print_row(name, *cells)
        print(f"\nOn 2 stages, {_accepted(llms[1])}")
    if peer_rates:
        theirs, ours = statistics.median(peer_rates), sums["all"][0] / sums["all"][2]
        print(f"ik_llama.cpp on 2 RPC workers: {theirs:.1f} tokens/s, so {ours / theirs:.2f}x.")


@app.command()
def workloads(
    model: str,
    stages: int = 2,
    threads: int = 1,
    drafts: str = "ngram",
    rounds: int = 5,
    only: str = "",
) -> None:
    """Work that drafts help most, and work that they cannot help. Times include the prompts."""
    story, texts = PROMPTS["chat"][1], [prompt for own in PROMPTS.values() for prompt in own]
    tasks = {
        "an edit that mostly copies": ([COPYING], Sampling(max_tokens=100, temperature=0)),
        "a story, at temperature 0.8": ([story], Sampling(max_tokens=64, temperature=0.8)),
        "noise, at temperature 5": ([story], Sampling(max_tokens=64, temperature=5)),
        "a short reply to a long prompt": ([" ".join(texts[:16])], Sampling(max_tokens=6)),
        "2 streams": (texts[6:8], Sampling(max_tokens=48, temperature=0.8)),
        "16 streams": (texts[:16], Sampling(max_tokens=12, temperature=0.8)),
    }
    replies: dict[str, list[list[int]]] = {}

    def measure(llm: Coordinator, what: str) -> Figures:
        prompts, sampling = tasks[what]
        ids = [llm.chat_prompt([{"role": "user", "content": prompt}]) for prompt in prompts]
        began_s = time.perf_counter()
        done = llm.generate_batch(ids, sampling.replace(seed=1, cache_salt=str(began_s)))
        seconds, own = time.perf_counter() - began_s, [each.token_ids for each in done]
        assert replies.setdefault(what, own) == own
        return {what: sum(map(len, own)) / seconds}

    start = partial(Coordinator, model, stages=stages, threads=threads, device="cpu")
    with start(speculate=drafts) as ours, start(speculate="off") as plain:
        # Each by itself, so that a pair lies close together in time.
        for what in (name for name in tasks if only in name):
            drafted, undrafted = (partial(measure, llm, what) for llm in (ours, plain))
            compare(("drafts", "none"), drafted, undrafted, rounds)
        print(f"\n{_accepted(ours)}")


@app.command()
def rows(model: str, threads: int = 2, context: int = 128, rounds: int = 21) -> None:
    """A Step that checks several tokens, against one that decodes one."""
    from stages.stage import Stage
    from stages.step import Pick, Span, Step, blocks_for

    stages: list[Stage] = []

    def keep(*args: Any) -> Stage:
        stages.append(Stage(*args))
        return stages[0]

    def time_s(count: int, start: int = context) -> float:
        span = Span(range(100, 100 + count), start, range(blocks_for(start + count)))
        began_s = time.perf_counter()
        stages[0].compute(Step(0, 0, [span], [*map(Pick, range(count))]))
        return time.perf_counter() - began_s

    kept = type("Kept", (Coordinator,), {"_make_stage": keep})
    with kept(model, stages=1, threads=threads, device="cpu", speculate="off"):
        for start in range(0, context, 16):
            time_s(16, start)
        counts = range(1, 9)
        one, *others = rotate([partial(time_s, count) for count in counts], rounds)
    print(f"1 token: {1000 * statistics.median(one):.1f} ms")
    for count, own in zip(counts[1:], others):
        print(f"{count} tokens: {statistics.median(a / b for a, b in zip(own, one)):.2f}x")


if __name__ == "__main__":
    app()
