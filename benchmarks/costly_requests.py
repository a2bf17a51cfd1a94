"""What the costliest requests do to a running stream and to the server's memory. Linux only.

The server is a process of its own, and its stages are Ray actors, so no weights are counted. Its
memory is its peak resident size plus the peak of its grammars' processes. A stream's gaps while a
request is prepared are those before that request's response begins. Later gaps include the Steps
that the two share, and have no target.
"""

import contextlib
import http.client
import itertools
import json
import random
import re
import string
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import psutil
import typer

from benchmarks.servers import run_server
from benchmarks.tables import print_row
from coordinator.frontend.request_cost import MAX_COST
from coordinator.text.constraints import worker
from coordinator.text.size import MAX_TEXT_BYTES
from stageline.server.body import MAX_ITEMS

MOST_GAP_S, MOST_REFUSAL_S, MOST_BYTES = 1, 2, 10**9
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
Json = dict[str, Any]


class Case(NamedTuple):
    name: str
    path: str
    body: Json
    is_past_limit: bool = False


class Server(NamedTuple):
    port: int
    process: psutil.Process

    @contextlib.contextmanager
    def ask(self, path: str, data: bytes, timeout_s: float) -> Iterator[http.client.HTTPResponse]:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout_s)
        with contextlib.closing(connection):
            connection.request("POST" if data else "GET", path, data)
            yield connection.getresponse()

    def json(self, path: str, body: Json | None = None) -> Json:
        with self.ask(path, json.dumps(body).encode() if body else b"", 600) as response:
            return json.load(response)

    def take_peak_bytes(self) -> int:
        """Since the last call."""
        folder = Path(f"/proc/{self.process.pid}")
        peak_kib = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0])
        (folder / "clear_refs").write_text("5")
        return 1024 * peak_kib

    def grammars_bytes(self) -> int:
        total = 0
        for child in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if worker.__file__ in child.cmdline():
                    total += child.memory_full_info().pss
        return total


def with_schema(schema: Json) -> Json:
    reply_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"messages": HELLO, "max_tokens": 8, "response_format": reply_format}


def within_limits(server: Server, context: int, num_ids: int) -> Iterator[Case]:
    def prompts(count: int, length: int) -> list[list[int]]:
        return [random.choices(range(num_ids), k=length) for _ in range(count)]

    brief = {"max_tokens": 1, "stream": True}
    yield Case("the first JSON reply", CHAT, with_schema({"type": "object"}) | brief)
    enum = {"enum": [f"v{i}" for i in range(80_000)]}
    yield Case("an enum of 80,000", CHAT, with_schema(enum) | brief)
    filler = [{str(i): [i]} for i in range(500_000)]
    yield Case("the most objects", TEXT, brief | {"prompt": "ok", "metadata": filler})
    yield Case("the most tokens to decode", "/detokenize", {"tokens": prompts(1, 1 << 20)[0]})
    counts = {c: server.json("/tokenize", {"prompt": c * (1 << 16)})["count"] for c in " -*#"}
    char = min(counts, key=counts.__getitem__)
    length = min(MAX_TEXT_BYTES, max(2 * context, 130_000) // counts[char] << 16)
    yield Case("the longest text to encode", "/tokenize", {"prompt": char * length})
    replies = brief | {"prompt": prompts(8, 4), "n": 128, "seed": 1}
    stop = [f"{i:03}" * 341 for i in range(256)]
    listed = {"stop": stop, "stop_token_ids": [*range(num_ids)]}
    yield Case("1,024 replies with the most stops", TEXT, replies | listed)
    bias = dict.fromkeys(range(min(num_ids, MAX_COST // 4096 - 8)), 1)
    edited = {"logit_bias": bias, "repetition_penalty": 1.1}
    yield Case("1,024 replies with the most bias", TEXT, replies | edited)
    length = min(context, MAX_COST // 1024) - 4
    yield Case(
        "1,024 replies to the longest prompts", TEXT, replies | {"prompt": prompts(8, length)}
    )
    num_rows = MAX_COST // (4 * 102)
    scored = {"echo": True, "logprobs": 100, "max_tokens": 0}
    body = scored | {"prompt": prompts(1, num_rows // 128), "n": 128}
    yield Case("the most scores, of one prompt, streamed", TEXT, body | {"stream": True})
    yield Case(
        "the most scores, of 128 prompts", TEXT, scored | {"prompt": prompts(128, num_rows // 128)}
    )
    endless = {"messages": HELLO, "n": 128, "ignore_eos": True}
    yield Case("the most log-probabilities", CHAT, endless | {"top_logprobs": 100})
    yield Case("the most tokens to generate", CHAT, endless)


def past_limits(num_ids: int) -> Iterator[Case]:
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(3000)}
    words = ["".join(random.choices(string.ascii_letters, k=8)) for _ in range(80_000)]
    schemas: dict[str, Json] = {
        "a chain of 3,000 references": {"$ref": "#/$defs/d0", "$defs": links | {"d3000": {}}},
        "a pattern of 32,000 options": {"type": "string", "pattern": f"^{'a?' * 32_000}$"},
        "a oneOf of 40,000": {"oneOf": [{"const": f"v{i}"} for i in range(40_000)]},
        "an enum of 80,000 unlike words": {"enum": words},
    }
    for name, schema in schemas.items():
        yield Case(name, CHAT, with_schema(schema), True)
    tools = [{"name": f"f{i}", "description": "<|im_end|> " * 1400} for i in range(1024)]
    bias = dict.fromkeys(range(num_ids), 1)
    for name, path, body in (
        ("a million numbers in stop", TEXT, {"prompt": "ok", "stop": [1] * 10**6}),
        ("65,536 bad stop tokens", TEXT, {"prompt": "ok", "stop_token_ids": ["a"] * (1 << 16)}),
        ("a prompt of 2 million tokens", TEXT, {"prompt": [5] * 2_000_000}),
        ("a prompt of 16 million blanks", TEXT, {"prompt": " " * 16_000_000}),
        ("65,536 messages", CHAT, {"messages": HELLO * MAX_ITEMS}),
        ("1,024 tools full of markers", CHAT, {"messages": HELLO, "tools": tools}),
        (
            "1,024 replies with a long bias",
            TEXT,
            {"prompt": ["ok"] * 8, "n": 128, "logit_bias": bias},
        ),
        ("too many scores", TEXT, {"prompt": [5] * 256, "n": 128, "echo": True, "logprobs": 100}),
    ):
        yield Case(name, path, body, True)


def measure(server: Server, case: Case, context: int, patience_s: float) -> bool:
    """Prints its row, and returns whether the targets are met."""
    data = json.dumps(case.body, separators=(",", ":")).encode()
    times_s: list[float] = []
    is_over, is_streaming, grammars = threading.Event(), threading.Event(), [0]

    def follow_stream() -> None:
        body = {"prompt": "Once", "max_tokens": context, "ignore_eos": True, "logprobs": 0}
        with server.ask(TEXT, json.dumps(body | {"stream": True}).encode(), 600) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    times_s.append(time.monotonic())
                    is_streaming.set()
                    if is_over.is_set():
                        return

    def watch_grammars() -> None:
        while not is_over.wait(0.1):
            grammars.append(server.grammars_bytes())

    threads = [threading.Thread(target=own, daemon=True) for own in (follow_stream, watch_grammars)]
    for thread in threads:
        thread.start()
    assert is_streaming.wait(600), "the stream did not begin"
    time.sleep(1)  # for the server to let go of the request before
    server.take_peak_bytes()
    sent_s, begun_s, outcome = time.monotonic(), None, "left early"
    with contextlib.suppress(TimeoutError), server.ask(case.path, data, patience_s) as response:
        if case.body.get("stream") or response.status != 200 or "/v1/" not in case.path:
            begun_s = time.monotonic()
        while response.read1(1 << 20) and time.monotonic() < sent_s + patience_s:
            pass
        outcome = str(response.status) if time.monotonic() < sent_s + patience_s else outcome
    seconds = time.monotonic() - sent_s
    is_over.set()
    for thread in threads:
        thread.join()
    num_bytes = server.take_peak_bytes() + max(grammars)
    gaps = [(start, stop - start) for start, stop in itertools.pairwise(times_s) if stop > sent_s]
    early_s = max((gap for start, gap in gaps if begun_s and start < begun_s), default=0)
    is_met = num_bytes < MOST_BYTES and early_s <= MOST_GAP_S
    if case.is_past_limit:
        is_met &= outcome == "400" and seconds <= MOST_REFUSAL_S
    else:
        is_met &= outcome in ("200", "left early")
    print_row(
        *(case.name, outcome, f"{seconds:.2f} s", f"{early_s:.2f} s" if begun_s else ""),
        *(f"{max(gap for _, gap in gaps):.2f} s", f"{num_bytes / 1e6:.0f} MB"),
        "met" if is_met else "MISSED",
    )
    return is_met


@contextlib.contextmanager
def launched(model: str, stages: int) -> Iterator[Server]:
    flags = ["--port=0", f"--stages={stages}", "--runtime=ray", "--max-queue=1024", "--no-api-key"]
    with run_server(model, *flags) as (port, pid):
        yield Server(port, psutil.Process(pid))


def main(
    model: str,
    stages: int = 2,
    patience_s: Annotated[float, typer.Option(help="A request's client then leaves.")] = 120,
    only: Annotated[str, typer.Option(help="A pattern that a request's name must match.")] = "",
    num_ids: Annotated[int, typer.Option(help="At most the vocabulary's size.")] = 49_000,
) -> None:
    random.seed(0)
    with launched(model, stages) as server:
        context = server.json("/status")["context"]
        print(f"The idle server takes {server.process.memory_info().rss / 1e6:.0f} MB.\n")
        gaps = ("gap while preparing", "any gap")
        print_row("request", "status", "time", *gaps, "memory", "targets", is_heading=True)
        cases = itertools.chain(within_limits(server, context, num_ids), past_limits(num_ids))
        verdicts = [
            measure(server, c, context, patience_s) for c in cases if re.search(only, c.name)
        ]
    if not all(verdicts):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
