"""Several Ray stages of one thread against one stage of one thread."""

from functools import partial

import typer

from benchmarks.rounds import Figures, compare
from stageline import Coordinator
from stageline.cli.bench import time_one_stream, time_streams

NEW_TOKENS = 32


def main(
    model: str, stages: int = 2, prompt: int = 1024, streams: int = 32, rounds: int = 5
) -> None:
    def measure(llm: Coordinator) -> Figures:
        return {
            f"prefill of {prompt:,} tokens": time_one_stream(llm, prompt, 1)[0],
            f"decode of {streams} streams": time_streams(llm, streams, NEW_TOKENS),
            "decode of one stream": time_one_stream(llm, 16, 2 * NEW_TOKENS)[1],
        }

    start = partial(Coordinator, model, device="cpu", threads=1, prefix_cache=False)
    with start(stages=1) as one, start(stages=stages, runtime="ray") as split:
        names = (f"{stages} stages", "1 stage")
        compare(names, partial(measure, split), partial(measure, one), rounds)


if __name__ == "__main__":
    typer.run(main)
