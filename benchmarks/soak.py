"""Steady load with a fault at intervals. It exits 1 if a request fails or an output differs."""

import contextlib
import itertools
import logging
import random
import signal
import threading
import time
from collections import Counter

import psutil
import typer

from benchmarks.tables import print_row
from stageline import Coordinator, Sampling, StagelineError
from stageline.cli.workload import random_prompts

FAULTS = ((signal.SIGKILL, 1), (signal.SIGKILL, 1), (signal.SIGSTOP, 1), (signal.SIGKILL, 2))


def main(
    model: str, stages: int = 3, streams: int = 8, minutes: float = 10, every_s: float = 20
) -> None:
    logging.getLogger("stageline").setLevel(logging.ERROR)
    samplings = [Sampling(max_tokens=32, seed=i, logprobs=True, ignore_eos=True) for i in range(32)]
    outcomes: Counter[str] = Counter()
    is_over = threading.Event()
    with Coordinator(model, stages=stages, device="cpu", kv_tokens=1024) as llm:
        requests = list(zip(random_prompts(llm, [*range(8, 40)], seed=0), samplings))
        expected = [(c.token_ids, c.logprobs) for c in llm.generate_batch(*zip(*requests))]

        def client(rng: random.Random) -> None:
            while not is_over.is_set():
                index = rng.randrange(len(requests))
                try:
                    deltas = list(llm.stream(*requests[index]))
                except StagelineError as error:
                    outcomes[str(error)] += 1
                    return
                logprobs = [value for delta in deltas for value in delta.logprobs or []]
                got = [token_id for delta in deltas for token_id in delta.token_ids], logprobs
                outcomes["same" if got == expected[index] else "different"] += 1

        clients = [threading.Thread(target=client, args=[random.Random(i)]) for i in range(streams)]
        for thread in clients:
            thread.start()
        try:
            _cause_faults(llm, round(minutes * 60 / every_s), every_s)
        finally:
            is_over.set()
            for thread in clients:
                thread.join()
        print(f"{llm.status().recoveries} recoveries; requests: {dict(outcomes)}")
    raise typer.Exit(set(outcomes) != {"same"})


def _cause_faults(llm: Coordinator, count: int, every_s: float) -> None:
    rng = random.Random(0)
    sizes = ("coordinator MiB", "open files", "threads", "stages MiB", "open files", "all MiB")
    print_row("fault", *sizes, is_heading=True)
    for index, (number, num_victims) in zip(range(count), itertools.cycle(FAULTS)):
        time.sleep(every_s)
        own, stages = psutil.Process(), []
        with contextlib.suppress(psutil.NoSuchProcess):  # still in the last recovery
            stages = [psutil.Process(stage.pid) for stage in llm.status().stages]
            everyone = _usage([own, *own.children(recursive=True)])[0]
            figures = (index, *_usage([own]), own.num_threads(), *_usage(stages), everyone)
            print_row(*map(str, figures))
            for victim in rng.sample(stages, num_victims):
                victim.send_signal(number)


def _usage(processes: list[psutil.Process]) -> tuple[int, int]:
    memory = sum(process.memory_info().rss for process in processes)
    return memory >> 20, sum(process.num_fds() for process in processes)


if __name__ == "__main__":
    typer.run(main)
