"""Records where a small model guesses a large one's tokens, and replays that on modelled stages."""

import json
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, takewhile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import typer

from benchmarks.modelled import VOCAB_SIZE, model_folder, modelled, token_at
from benchmarks.prompts import PROMPTS
from coordinator.deployment import drafting
from coordinator.deployment.wanted import read_model
from coordinator.planning.drafter import DraftPlace
from stageline import Coordinator, Sampling, Settings
from stages.stage import Stage
from stages.step import Sample, Step

app = typer.Typer()
_PROMPT_TOKENS = 48  # before each reply, in a replay


class Guess(NamedTuple):
    rank: int  # of the large model's token among the small one's first two, or 2
    logprob: float  # of the small one's first


@app.command()
def record(model: str, drafts: str, out: Path, tokens: int = 96, threads: int = 1) -> None:
    """Greedy replies to the fixed prompts, and the small model's speed on so many threads."""
    with Coordinator(model, speculate="off") as llm:
        texts = (prompt for own in PROMPTS.values() for prompt in own)
        prompts = [llm.chat_prompt([{"role": "user", "content": text}]) for text in texts]
        done = llm.generate_batch(prompts, Sampling(max_tokens=tokens, temperature=0))
    with Coordinator(drafts, quantize="q8_0", threads=threads, speculate="off") as small:
        replies = [[*_guesses(small, *pair)] for pair in zip(prompts, (d.token_ids for d in done))]
        timed = [
            small.generate(p, Sampling(max_tokens=32, temperature=0, logprobs=True))
            for p in prompts
        ]
        guess_s = statistics.median(own.decode_s / (len(own.token_ids) - 1) for own in timed)
        began_s = time.perf_counter()
        small.generate([*range(1000, 1256)], Sampling(max_tokens=1))
        token_s = (time.perf_counter() - began_s) / 256
    out.write_text(json.dumps({"guess_s": guess_s, "token_s": token_s, "replies": replies}))
    ranks = [guess.rank for reply in replies for guess in reply]
    first, second = (ranks.count(rank) / len(ranks) for rank in (0, 1))
    print(
        f"Of {len(ranks):,} tokens, {first:.1%} are its first choice, and {second:.1%} its second."
    )
    print(f"A guess takes {1000 * guess_s:.1f} ms, and a known token {1000 * token_s:.2f} ms.")


def _guesses(small: Coordinator, prompt: list[int], reply: list[int]) -> Iterator[Guess]:
    scoring = Sampling(max_tokens=0, prompt_logprobs=2)
    tops = small.generate(prompt + reply, scoring).prompt_top_logprobs or []
    for token_id, top in zip(reply, tops[-len(reply) :]):
        yield Guess([*top, token_id].index(token_id), max(top.values()))


@app.command()
def replay(recording: Path, stages: int = 8, link_ms: float = 2, every: int = 1) -> None:
    """The coordinator, Ray and the links are real. The draft model sleeps for its recorded time."""
    recorded = json.loads(recording.read_text())
    replies = [[Guess(*own) for own in reply] for reply in recorded["replies"][::every]]
    line = [own for reply in replies for own in (*[Guess(2, -9)] * _PROMPT_TOKENS, *reply)]

    class Replaying(Stage):
        def compute(self, step: Step) -> Step:
            rows = [span.start + i for span in step.spans for i in range(len(span.token_ids))]
            time.sleep(max(recorded["guess_s"], len(rows) * recorded["token_s"]))
            places = [rows[pick.row] + 1 for pick in step.picks]
            samples = [
                Sample(VOCAB_SIZE - 1 if line[p].rank else token_at(p), line[p].logprob)
                for p in places
            ]
            return replace(step, spans=(), picks=(), samples=samples)

    place = DraftPlace(None, "cpu", 1, False, 1 << 15)
    with (
        model_folder() as folder,
        mock.patch.object(drafting, "Stage", Replaying),
        mock.patch.object(drafting, "place_drafter", return_value=place),
        mock.patch.object(
            drafting,
            "read_model",
            lambda *_: read_model(folder, Settings(random_weights="float16")),
        ),
    ):
        with modelled(stages, link_s=link_ms / 1000) as llm:
            times_s = [time.perf_counter() for _ in llm.stream([5] * 16, Sampling(max_tokens=41))]
            plain_s = statistics.median(b - a for a, b in pairwise(times_s))
        with modelled(stages, link_s=link_ms / 1000, speculate=folder) as llm:
            start, seconds = 0, 0.0
            for reply in replies:
                start += _PROMPT_TOKENS
                sampling = Sampling(max_tokens=len(reply), temperature=0)
                seconds += llm.generate([*map(token_at, range(start))], sampling).decode_s
                start += len(reply)
    num_tokens = sum(len(reply) - 1 for reply in replies)
    print(f"{stages} stages, {link_ms:g} ms links: {plain_s * num_tokens / seconds:.2f}x")
    print(f"With no drafts, a token takes {1000 * plain_s:.0f} ms.")
    for name, takes_second in (("one chain", False), ("with every second choice too", True)):
        num_trips = sum(_count_trips(reply[1:], takes_second) for reply in replies)
        print(f"The most that {name} allows: {num_tokens / num_trips:.2f}x")


def _count_trips(guesses: list[Guess], takes_second: bool) -> int:
    """If guesses and rows cost nothing. A second choice that is right brings one token more."""
    count = done = 0
    while done < len(guesses):
        done += sum(1 for _ in takewhile(lambda guess: not guess.rank, guesses[done:]))
        done += 1 + (takes_second and done < len(guesses) and guesses[done].rank == 1)
        count += 1
    return count


if __name__ == "__main__":
    app()
