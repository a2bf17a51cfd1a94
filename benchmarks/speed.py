"""One stage against llama.cpp, on the same file and cores."""

import typer

from benchmarks.peer import Peer
from benchmarks.rounds import Figures, compare
from stageline import Coordinator
from stageline.cli.bench import time_one_stream, time_streams

NEW_TOKENS = 32


def main(
    gguf: str, threads: int = 2, prompt: int = 256, streams: int = 16, rounds: int = 5
) -> None:
    names = (f"prefill of {prompt} tokens", "decode", f"decode of {streams} streams")
    alone = Peer(gguf, threads, context=prompt + 2 * NEW_TOKENS)
    together = Peer(gguf, threads, streams, context=256)

    def peer() -> Figures:
        many = together.time_streams(streams, 16, NEW_TOKENS)[1]
        return dict(zip(names, (*alone.time_streams(1, prompt, NEW_TOKENS), many)))

    with Coordinator(gguf, device="cpu", threads=threads, prefix_cache=False) as llm:

        def ours() -> Figures:
            many = time_streams(llm, streams, NEW_TOKENS)
            return dict(zip(names, (*time_one_stream(llm, prompt, NEW_TOKENS), many)))

        compare(("Stageline", "llama.cpp"), ours, peer, rounds)


if __name__ == "__main__":
    typer.run(main)
