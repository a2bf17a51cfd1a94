"""Perplexity against llama.cpp, on the prose of Python's own language reference."""

import math
import statistics
from pydoc_data.topics import topics

import typer

from benchmarks.peer import Peer
from stageline import Coordinator, load_tokenizer

WINDOW = 512


def main(gguf: str, windows: int = 8, threads: int = 2) -> None:
    text = "\n".join(topics[name] for name in sorted(topics))
    token_ids = load_tokenizer(gguf).encode(text[: windows * WINDOW * 8])
    pieces = [token_ids[i * WINDOW : (i + 1) * WINDOW] for i in range(windows)]
    with Coordinator(gguf, device="cpu", threads=threads) as llm:
        ours = perplexity(llm.score_batch(pieces))
    theirs = perplexity([*map(Peer(gguf, threads, context=WINDOW).score, pieces)])
    print(
        f"perplexity of {windows * WINDOW:,} tokens: Stageline {ours:.3f}, "
        f"llama.cpp {theirs:.3f}, difference {ours / theirs - 1:+.2%}"
    )


def perplexity(scores: list[list[float]]) -> float:
    return math.exp(-statistics.fmean(score for piece in scores for score in piece))


if __name__ == "__main__":
    typer.run(main)
