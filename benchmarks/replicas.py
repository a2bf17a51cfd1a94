"""A fleet's four targets: scaling, a killed coordinator, prefix hits, and updates under load.

Each replica has one thread. The clients run in this process, on the same cores.
"""

import asyncio
import contextlib
import json
import os
import random
import signal
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Annotated, Any

import aiohttp
import typer

from benchmarks.servers import ServeCluster, run_server, serve_cluster
from benchmarks.tables import print_row

PROMPT_TOKENS, KV_TOKENS = 16, 5120  # one replica holds all streams, but not all conversations
NUM_TALKS, NUM_TURNS, NUM_TALKING = 20, 5, 5
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 32, 60, 4
UPDATE_CLIENTS, UPDATE_TOKENS = 8, 48


@dataclass
class Reply:
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times_s: list[float] = field(default_factory=list, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    error: str | None = "it broke off"


def words(length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(10, 250), k=length)


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self.num_chunks = session, 0

    async def stream(self, prompt: list[int], tokens: int, **more: Any) -> Reply:
        body = {"prompt": prompt, "max_tokens": tokens, "seed": 1, "temperature": 1} | more
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        reply = Reply()
        try:
            async with self._session.post("/v1/completions", json=body) as response:
                if response.status != 200:
                    return Reply(error=f"{response.status} {await response.text()}")
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        self._read(json.loads(line[6:]), reply)
        except aiohttp.ClientError as error:
            reply.error = repr(error)
        return reply

    async def streams(self, number: int, tokens: int, seed: object, **more: Any) -> list[Reply]:
        prompts = (words(PROMPT_TOKENS, (seed, index)) for index in range(number))
        return await asyncio.gather(*(self.stream(own, tokens, **more) for own in prompts))

    async def status(self) -> Any:
        async with self._session.get("/status") as response:
            return await response.json()

    def _read(self, event: dict[str, Any], reply: Reply) -> None:
        if "error" in event:
            reply.error = event["error"]["message"]
        elif usage := event.get("usage"):
            reply.error, reply.cached_tokens = None, usage["prompt_tokens_details"]["cached_tokens"]
        for choice in event.get("choices", ()):
            self.num_chunks += 1
            reply.times_s.append(time.perf_counter())
            reply.token_ids += choice.get("token_ids") or ()
            reply.logprobs += (choice.get("logprobs") or {}).get("token_logprobs", ())


@contextlib.asynccontextmanager
async def client_of(port: int) -> AsyncIterator[Client]:
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=600)
    url = f"http://127.0.0.1:{port}"
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as session:
        yield Client(session)


BITS: dict[str, Any] = {"logprobs": 0, "return_token_ids": True}


async def throughput(client: Client, streams: int, tokens: int) -> float:
    await client.streams(streams, 4, "warm")
    began_s = time.perf_counter()
    replies = await client.streams(streams, tokens, "timed")
    assert not any(reply.error for reply in replies), replies
    return streams * tokens / (time.perf_counter() - began_s)


async def prefix_hits(client: Client) -> int:
    """Each turn of all conversations comes in a new order, a few at a time."""
    talks, gate = [words(SYSTEM_TOKENS, "system")] * NUM_TALKS, asyncio.Semaphore(NUM_TALKING)

    async def speak(index: int, turn: int) -> int:
        prompt = talks[index] + words(QUESTION_TOKENS, ("talk", index, turn))
        async with gate:
            reply = await client.stream(prompt, ANSWER_TOKENS, **BITS)
        assert reply.error is None, reply.error
        talks[index] = prompt + reply.token_ids
        return reply.cached_tokens

    total = 0
    for turn in range(NUM_TURNS):
        order = random.Random(turn).sample(range(NUM_TALKS), NUM_TALKS)
        total += sum(await asyncio.gather(*(speak(index, turn) for index in order)))
    return total


async def kill_one(client: Client, streams: int, tokens: int, how: str = "") -> None:
    """A quarter of the way through. The undisturbed run has another salt, so it leaves no hits."""
    expected = await client.streams(streams, tokens, "kill", cache_salt="undisturbed", **BITS)
    pid = (await client.status())["pipelines"][0]["stages"][0]["pid"]
    client.num_chunks = 0
    running = asyncio.ensure_future(client.streams(streams, tokens, "kill", **BITS))
    while client.num_chunks < streams * tokens // 4 and not running.done():
        await asyncio.sleep(0.01)
    os.kill(pid, signal.SIGKILL)
    replies = await running
    pause_s = max(b - a for reply in replies for a, b in pairwise(reply.times_s))
    num_failed = sum(reply.error is not None for reply in replies)
    num_same = sum(own == other and bool(own.logprobs) for own, other in zip(replies, expected))
    report(
        f"{streams} streams on 2 replicas, one coordinator killed{how}",
        f"{num_failed} failed, {num_same} with the same bits, longest pause {pause_s:.2f} s",
        "none, all, under 3 s",
        not num_failed and num_same == streams and pause_s < 3,
    )


async def compare(model: str, args: dict[str, Any], streams: int, tokens: int, rounds: int) -> None:
    """One replica and two take turns. Each round starts them anew, since an idle Ray costs time."""

    @contextlib.asynccontextmanager
    async def fleet(number: int, *flags: str) -> AsyncIterator[Client]:
        own = args | {"replicas": number, "kv-tokens": 2 * KV_TOKENS // number, "port": 0}
        flags += tuple(f"--{name}={value}" for name, value in own.items())
        with run_server(model, *flags) as (port, _):
            async with client_of(port) as client:
                yield client

    speeds, hits = {1: list[float](), 2: list[float]()}, {}
    for index, number in product(range(rounds), speeds):
        async with fleet(number) as client:
            speeds[number].append(await throughput(client, streams, tokens))
            if index == 0:
                hits[number] = await prefix_hits(client)
            if number == 2:
                await kill_one(client, streams, tokens)
    with tempfile.TemporaryDirectory() as folder:
        async with fleet(2, f"--kv-store={folder}") as client:
            await kill_one(client, streams, tokens, ", with kv_store")
    ratios = [two / one for one, two in zip(*speeds.values())]
    ratio, alone = statistics.median(ratios), statistics.median(speeds[1])
    gain = f"{ratio:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) of {alone:.0f} tokens/s"
    report(f"2 replicas of one core against 1, {streams} streams", gain, "1.7x", ratio >= 1.7)
    what = f"{NUM_TALKS} interleaved conversations over 2 replicas"
    share = f"{hits[2] / hits[1]:.0%} ({hits[2]:,} cached tokens against {hits[1]:,})"
    report(what, share, "90% of one large replica's hits", hits[2] >= 0.9 * hits[1])


async def update(cluster: ServeCluster, args: dict[str, Any], other: dict[str, Any]) -> None:
    """Every reply must be wholly the old weights' or wholly the new ones'."""
    async with client_of(cluster.port) as client:
        replies, is_over = list[tuple[int, Reply]](), False

        async def keep_asking(index: int) -> None:
            while not is_over:
                prompt = words(PROMPT_TOKENS, ("update", index))
                replies.append((index, await client.stream(prompt, UPDATE_TOKENS, **BITS)))

        old = await client.streams(UPDATE_CLIENTS, UPDATE_TOKENS, "update", **BITS)
        load = asyncio.gather(*map(keep_asking, range(UPDATE_CLIENTS)))
        began_s = time.perf_counter()
        await asyncio.to_thread(cluster.deploy, args | other, 2)
        await asyncio.to_thread(cluster.deploy, args | other, 1)
        took_s, is_over = time.perf_counter() - began_s, True
        await load
        new = await client.streams(UPDATE_CLIENTS, UPDATE_TOKENS, "update", **BITS)
    errors = [reply.error for _, reply in replies if reply.error]
    num_old, num_new = (sum(reply == own[i] for i, reply in replies) for own in (old, new))
    report(
        "a rolling update to other weights, then a scale-down, under load",
        f"{len(errors)} of {len(replies)} failed in {took_s:.0f} s; {num_old} had the old "
        f"weights' bits and {num_new} the new ones'{''.join(f'; {e}' for e in errors[:1])}",
        "none",
        not errors and num_old + num_new == len(replies),
    )


def report(what: str, measured: str, target: str, is_met: bool) -> None:
    print_row(what, measured, target, "met" if is_met else "MISSED")


def main(
    model: str,
    streams: int = 32,
    tokens: int = 64,
    rounds: int = 3,
    quantize: Annotated[str, typer.Option(help="Or none. The update goes to q4_0.")] = "q8_0",
    only: Annotated[str, typer.Option(help="serve or update, for one half.")] = "",
) -> None:
    args: dict[str, Any] = {"threads": 1, "device": "cpu", "context": 1024, "speculate": "off"}
    args |= {} if quantize == "none" else {"quantize": quantize}
    print_row("what", "measured", "target", "", is_heading=True)
    if only != "update":
        asyncio.run(compare(model, args, streams, tokens, rounds))
    if only != "serve":
        with serve_cluster() as cluster:
            cluster.deploy(args := args | {"model": model, "log_level": "warning"}, 2)
            asyncio.run(update(cluster, args, {"quantize": "q4_0"}))


if __name__ == "__main__":
    typer.run(main)
