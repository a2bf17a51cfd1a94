"""The server against the Python API on one pipeline, and then under a flood of clients.

The clients run in a process of their own, as they would in use, though on the same cores.
"""

import asyncio
import json
import multiprocessing
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import aiohttp
import typer

from benchmarks.rounds import Figures, compare
from stageline import Coordinator, Sampling
from stageline.cli.workload import random_prompts
from stageline.server.backend import LocalBackend
from stageline.server.listening import Server, bind
from stageline.server.service import Options

PROMPT_TOKENS = 32


def send_all(url: str, bodies: list[dict[str, Any]]) -> tuple[float, int, Counter[str]]:
    """One client for each body, all at once. Returns the time, the tokens and the outcomes."""

    async def ask(session: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[str, int]:
        try:
            async with session.post(f"{url}/v1/completions", json=body) as response:
                if response.status != 200:
                    return str(response.status), 0
                lines = [line async for line in response.content if line.startswith(b"data: {")]
        except aiohttp.ClientError as error:
            return type(error).__name__, 0
        usage = json.loads(lines[-1].removeprefix(b"data: ")).get("usage")
        return ("answered", usage["completion_tokens"]) if usage else ("broken off", 0)

    async def ask_all() -> list[tuple[str, int]]:
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=None)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            return await asyncio.gather(*(ask(session, body) for body in bodies))

    began_s = time.perf_counter()
    outcomes, counts = zip(*asyncio.run(ask_all()))
    return time.perf_counter() - began_s, sum(counts), Counter(outcomes)


def main(
    model: str,
    stages: int = 2,
    clients: int = 32,
    tokens: int = 64,
    flood: int = 500,
    max_queue: int = 64,
    rounds: int = 5,
) -> None:
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as elsewhere,
        Coordinator(model, stages=stages, prefix_cache=False, speculate="off") as llm,
        bind("127.0.0.1", 0) as bound,
    ):
        server = Server(LocalBackend(llm), Options(model, max_queue=max_queue), bound)
        ready = threading.Event()
        thread = threading.Thread(target=server.serve_until_stopped, args=(ready.set,))
        thread.start()
        while not ready.wait(1):
            assert thread.is_alive(), "the server did not start"
        prompts = random_prompts(llm, [PROMPT_TOKENS] * clients, seed=0)
        options: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        streamed = options | {"stream": True, "stream_options": {"include_usage": True}}
        what = f"{clients} streams of {tokens} tokens"

        def over_http() -> Figures:
            bodies = [streamed | {"prompt": prompt} for prompt in prompts]
            seconds, count, outcomes = elsewhere.submit(send_all, server.url, bodies).result()
            assert outcomes == {"answered": clients}, outcomes
            return {what: count / seconds}

        def in_python() -> Figures:
            began_s = time.perf_counter()
            replies = llm.generate_batch(prompts, Sampling(**options))
            count = sum(len(done.token_ids) for done in replies)
            return {what: count / (time.perf_counter() - began_s)}

        try:
            compare(("HTTP", "Python API"), over_http, in_python, rounds)
            bodies = [streamed | {"prompt": prompts[0][:4], "max_tokens": 8}] * flood
            seconds, _, outcomes = elsewhere.submit(send_all, server.url, bodies).result()
        finally:
            server.should_exit = True
            thread.join()
    room = llm.settings.max_running + max_queue
    print(f"\n{flood} clients at once, with room for {room}: {dict(outcomes)} in {seconds:.1f} s")
    if outcomes.keys() - {"answered", "429"}:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
