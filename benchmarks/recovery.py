"""How soon a killed stage is noticed, and how long a short stream pauses."""

import logging
import os
import signal
import statistics
import time
from itertools import pairwise

import typer

from stageline import Coordinator, Sampling

SAMPLING = Sampling(max_tokens=40, seed=1, ignore_eos=True)
PROMPT = "The three longest rivers in the world are"


def main(model: str, stages: int = 2, kills: int = 6) -> None:
    logging.getLogger("stageline").setLevel(logging.ERROR)
    noticed_s, paused_s = [], []
    with Coordinator(model, stages=stages, device="cpu", speculate="off") as llm:
        expected = llm.generate(PROMPT, SAMPLING).token_ids
        for kill in range(kills):
            token_ids, times = [], []
            for delta in llm.stream(PROMPT, SAMPLING):
                token_ids += delta.token_ids
                times.append(time.time())
                if len(times) == 10:
                    os.kill(llm.status().stages[kill % stages].pid, signal.SIGKILL)
            assert token_ids == expected
            failure = [event for event in llm.status().events if event.kind == "failure"][-1]
            noticed_s.append(failure.time - times[9])
            paused_s.append(max(later - earlier for earlier, later in pairwise(times)))
    for what, values in (("noticed after", noticed_s), ("the stream paused for", paused_s)):
        print(f"{what} {statistics.median(values):.2f} s (median), {max(values):.2f} s (worst)")


if __name__ == "__main__":
    typer.run(main)
