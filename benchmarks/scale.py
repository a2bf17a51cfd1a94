"""Deep pipelines of modelled stages. All figures are simulated, but for the coordinator's time."""

import gc
import random
import statistics
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import typer

from benchmarks import charts
from benchmarks.modelled import LINK_S, MAX_CHUNK, modelled, seconds
from coordinator.coordinator import parts_of
from coordinator.scheduler.step_size import StepSize
from stageline import Coordinator, Sampling, StepRecord
from stages.step import Span

LONG_PROMPT = 128_000
NUM_CLIENTS = 128
NUM_STREAMS = 64


def main(
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: str = "long,decode,mixed,coordinator",
    charts_in: Path | None = None,
    asynchronous: bool = False,
) -> None:
    """With --asynchronous, the stages queue their work as they do on GPUs."""
    for stages in (2, 8, 32):
        if "coordinator" not in rows and (stages == 2 or (stages == 32 and "mixed" not in rows)):
            continue
        with modelled(stages, asynchronous, tokenizer=tokenizer, prefix_cache=False) as llm:
            steps: list[StepRecord] = []
            if "long" in rows and stages == 8:
                llm.watch_steps(steps.append)
                print(f"8 stages, a long prompt: {_long_prompt(llm):.1%} efficiency", flush=True)
                _draw_chunks(steps, charts_in)
                parts_of(llm).runner.watchers.clear()  # as at the other depths
            if "decode" in rows and stages == 8:
                print(f"8 stages, {NUM_STREAMS} streams: {_decode(llm):.1%} efficiency", flush=True)
            if "mixed" in rows and stages > 2:
                print(f"{stages} stages, mixed requests: {_mixed(llm):.1%} busy", flush=True)
            if "coordinator" in rows:
                few, many = _coordinator_ms(llm)
                print(
                    f"{stages} stages, 256 running: {few:.2f} ms a Step; 10,000 waiting: {many:.2f}"
                )


def _sampling(count: int | None) -> Sampling:
    return Sampling(max_tokens=count, ignore_eos=True)


def _long_prompt(llm: Coordinator) -> float:
    """Against a stage that never waits, and reads the longest chunks."""
    chunks = [Span([0] * MAX_CHUNK, start, ()) for start in range(0, LONG_PROMPT, MAX_CHUNK)]
    ideal_s = sum(seconds(StepSize.of([span], 0)) for span in chunks)
    return ideal_s / llm.generate([5] * LONG_PROMPT, _sampling(1)).prefill_s


def _decode(llm: Coordinator) -> float:
    """Against one group for each stage, and a trip round the ring that never waits."""
    stages = len(llm.status().stages)
    group = [Span([0], 64, ())] * (NUM_STREAMS // stages)
    trip_s = stages * seconds(StepSize.of(group, len(group))) + (stages + 1) * LINK_S
    done = llm.generate_batch([[5] * 16] * NUM_STREAMS, _sampling(101))
    return 100 * trip_s / statistics.mean(completion.decode_s for completion in done)


def _draw_chunks(steps: list[StepRecord], folder: Path | None) -> None:
    sizes = [step.prompt_tokens for step in steps for _ in range(step.prompt_tokens)]
    positions = range(8000, LONG_PROMPT, 16_000)
    if folder is not None:
        title, units = "Chunks shrink along a prompt (simulated, 8 stages)", ("position", "tokens")
        series = {"chunk": [sizes[position] for position in positions]}
        charts.lines(folder / "chunks.svg", title, units, positions, series)


def _mixed(llm: Coordinator) -> float:
    """Each client sends its next request at once. Returns the least busy stage's share."""
    rng, room, is_over = random.Random(0), threading.Semaphore(NUM_CLIENTS), threading.Event()
    futures: list[Future] = []

    def keep_sending() -> None:
        while room.acquire() and not is_over.is_set():
            futures.append(llm.submit([5] * rng.randint(16, 1024), _sampling(rng.randint(4, 64))))
            futures[-1].add_done_callback(lambda _: room.release())

    (sender := threading.Thread(target=keep_sending)).start()
    window_s = 12 + len(llm.status().stages)
    time.sleep(window_s * 0.75)
    before, began_s = llm.status().stages, time.monotonic()
    time.sleep(window_s)
    after, elapsed_s = llm.status().stages, time.monotonic() - began_s
    is_over.set()
    room.release()
    sender.join()
    for future in futures:
        future.cancel()
    return min(now.busy_s - then.busy_s for now, then in zip(after, before)) / elapsed_s


def _coordinator_ms(llm: Coordinator) -> tuple[float, float]:
    """The engine thread's processor time, which includes the links and turning tokens into text."""
    clock = time.pthread_getcpuclockid(parts_of(llm).runner.thread.ident or 0)

    def per_step_ms() -> float:
        before, began_s = llm.status().steps, time.clock_gettime(clock)
        time.sleep(2)
        return 1e3 * (time.clock_gettime(clock) - began_s) / (llm.status().steps - before)

    def wait_until_none_waits() -> None:
        while llm.status().waiting:
            time.sleep(0.1)

    futures = [llm.submit([5] * 16, _sampling(1500)) for _ in range(256)]
    wait_until_none_waits()
    time.sleep(3)
    few, many = [], []
    for _ in range(3):
        few.append(per_step_ms())
        waiting = [llm.submit([5] * 16, _sampling(1500)) for _ in range(10_000)]
        gc.collect()  # making so many objects sets off one full collection, on whichever thread
        many.append(per_step_ms())
        for future in waiting:
            future.cancel()
        wait_until_none_waits()
    for future in futures:
        future.cancel()
    return statistics.median(few), statistics.median(many)


if __name__ == "__main__":
    typer.run(main)
