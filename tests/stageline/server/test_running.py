"""Running a server: the key, the queue, clients that leave, signals, metrics and the trace."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stageline import Coordinator, StepRecord
from stageline.server.body import parse_body
from stageline.server.listening import bind
from stageline.server.telemetry.timeline import Timeline
from stageline.server.telemetry.trace import open_trace
from tests.support.checks import STAGELINE, cli, greedy, wait_until
from tests.support.serving import HELLO, KEY, Client, serving
from tests.support.stand_ins import failing_on, slow, start_with

TEXT = "/v1/completions"
LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(model):
    """One reply runs and two may wait. The last stage is slow, and none moves while `go` is off."""
    go = threading.Event()
    go.set()
    stage = slow(lambda index, step: 0.005 * index)
    settings = {"stages": 2, "runtime": "inline", "max_running": 1, "chunk": 2}
    with start_with(stage, model, **settings) as llm, serving(llm, max_queue=2) as server:
        pipeline = llm._runner.deployment.pipeline
        receive, server.go = pipeline.receive, go
        pipeline.receive = lambda timeout_s: receive(timeout_s) if go.wait(0.01) else None
        yield server


def load(llm):
    status = llm.status()
    return status.running, status.waiting, status.kv_tokens - status.free_kv_tokens


def test_everything_but_health_and_the_page_needs_the_key(server):
    gets = ["/v1/models", "/metrics", "/status", "/nowhere", "/health/", "/docs"]
    posts = [TEXT, "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"]
    for path in gets + posts:
        for key in (None, "", KEY + "x", "é"):
            response = server.call(path, {} if path in posts else None, key)
            assert (response.status, json.loads(response.text)["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
    page, health = (server.call(path, key=None) for path in ("/", "/health"))
    assert (page.status, health.status) == (200, 200) and "tiny" not in page.text + health.text
    assert (server.call("/nowhere").status, server.call(TEXT).status) == (404, 405)


def test_a_huge_or_compressed_body_is_refused_before_it_is_read(server):
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n".encode()
    assert server.raw(head + b"Content-Length: 99999999999\r\n\r\n").startswith("HTTP/1.1 413")
    packed = server.raw(head + b"Content-Encoding: gzip\r\nContent-Length: 0\r\n\r\n")
    assert packed.startswith("HTTP/1.1 415")
    chunk = b"100000\r\n" + b" " * (1 << 20) + b"\r\n"
    assert server.raw(head + b"Transfer-Encoding: chunked\r\n\r\n" + chunk * 17).startswith(
        "HTTP/1.1 413"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_kv(server, phase, stream):
    """The stages stand still after four Steps, so only its leaving can end the request."""
    llm, numbers = server.llm, itertools.count(1)
    llm.watch_steps(lambda record: next(numbers) == 4 and server.go.clear())
    ahead = llm.submit([6], greedy(1000)) if phase == "queued" else None
    prompt = [7 + stream] * 900 if phase == "prefill" else [5]
    try:
        connection = server.send(TEXT, LONG | {"prompt": prompt, "stream": stream})
        wait_until(lambda: not server.go.is_set() and load(llm)[:2] == (1, bool(ahead)))
        before = llm.status()
        connection.close()
        if ahead:
            wait_until(lambda: not llm.status().waiting)
            assert ahead.cancel()
        wait_until(lambda: load(llm) == (0, 0, 0))
    finally:
        server.go.set()
    llm.generate([5], greedy(1))
    assert llm.status().steps - before.steps < 6  # only those in flight came after


def test_parsing_a_body_lets_other_threads_run():
    """They can take their turn at each call of Python code."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append((event, frame.f_back)))
    try:
        parse_body(json.dumps({"prompt": [5, 0.5, {}] * 100}).encode())
    finally:
        sys.setprofile(None)
    callers = [caller.f_code.co_name for event, caller in events if event == "call"]
    assert callers.count("raw_decode") >= 300


def test_past_the_queue_requests_get_a_429_and_every_one_is_answered(server):
    body = {"prompt": [5], "max_tokens": 2}
    server.go.clear()
    try:
        held = [server.send(TEXT, body) for _ in range(3)]
        wait_until(lambda: sum(load(server.llm)[:2]) == 3)
        with ThreadPoolExecutor(50) as pool:
            turned_away = list(pool.map(lambda _: server.call(TEXT, body), range(100)))
        assert server.call("/health").status == 200
    finally:
        server.go.set()
    assert {(r.status, r.getheader("Retry-After")) for r in turned_away} == {(429, "1")}
    assert [connection.getresponse().status for connection in held] == [200] * 3
    wait_until(lambda: server.call(TEXT, body | {"n": 4}).status == 200)


def test_metrics_and_the_status_command_show_the_same(server):
    for _ in range(2):
        server.json(
            "/v1/chat/completions", {"messages": HELLO, "max_tokens": 3, "ignore_eos": True}
        )
    server.call("/a-secret")
    text = server.call("/metrics").text
    figures = {
        (sample.name.removeprefix("stageline_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels.pop("model") == "tiny"
    }
    assert "secret" not in text and figures["requests_total", "/v1/chat/completions", "200"] == 2
    assert figures["time_to_first_token_seconds_count",] >= 2
    assert figures["time_per_token_seconds_sum",] >= 2 * 0.005
    assert figures["cached_tokens_total",] >= 16 and figures["ready",] == 1
    assert figures["waiting",] == figures["used_kv_tokens",] == figures["recoveries_total",] == 0
    busy = [value for key, value in figures.items() if key[0] == "stage_busy_share"]
    assert len(busy) == 2 and all(0 < share <= 1 for share in busy)

    printed = cli("status", f"{server.url}/v1", env=os.environ | {"STAGELINE_API_KEY": KEY}).stdout
    assert f"({figures['cached_tokens_total',]:,.0f} of " in printed and "tiny: ready" in printed
    assert re.search(r"stage 1: layers \d-6 .* busy", printed) and printed.count("(slowest)") == 1
    assert f"of {figures['drafted_tokens_total',]:,.0f} tokens)\n  hand-offs" in printed
    assert figures["accepted_tokens_total",] == server.llm.status().accepted_tokens
    assert figures["hit_tokens_total", "pool"] >= 16 and figures["stored_bytes", "disk"] == 0
    assert f"pool {figures['hit_tokens_total', 'pool']:,.0f}, memory 0, disk 0, network" in printed
    assert re.search(r"KV stored +memory 0 B, disk 0 B", printed)
    assert "--api-key" in cli("status", server.url).stderr


def test_both_pipelines_are_shown_also_after_a_change_of_stages(server):
    status, timeline = server.llm.status(), Timeline()
    for name, timings in (
        ("main", [(0, 1)] * 3),
        ("main", [(0, 1), (1, 3)]),
        ("prefill", [(0, 5)]),
    ):
        timeline.add(StepRecord(name, 0, 0, 1, 0, 0, tuple(timings)))
    prefill, main = timeline.describe(replace(status, prefill_stages=status.stages[:1]), 9)
    assert [(s["step_s"], s["is_slowest"]) for s in main["stages"]] == [(1, False), (2, True)]
    assert (prefill["name"], prefill["stages"][0]["step_s"], len(main["steps"])) == (
        "prefill",
        5,
        1,
    )


def test_it_is_ready_only_once_a_prompt_has_crossed_the_prefill_side_too(model):
    with Coordinator(model, runtime="inline", prefill_stages=1) as llm, serving(llm) as server:
        assert 'stageline_handoffs_total{model="tiny"} 1.0' in server.call("/metrics").text
        stages = [s for p in server.json("/status")["pipelines"] for s in p["stages"]]
        assert len(stages) == 2 and all(stage["step_s"] for stage in stages)


def test_the_slices_of_a_track_never_overlap_in_the_trace(tmp_path):
    with open_trace(str(tmp_path / "t.json")) as watch:
        at_s = time.monotonic() + 100
        for start_s in (at_s, at_s + 0.9):
            watch(StepRecord("main", 0, 0, 1, 0, 0, ((start_s, start_s + 1),)))
    first, second = (e for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "X")
    assert first["ts"] + first["dur"] == second["ts"] and abs(second["dur"] - 900_000) <= 1


def test_a_billing_label_is_no_part_of_the_prompt(server):
    label, rule = ({"text": t} for t in ("x-anthropic-billing-header: cch=1a2b3;", "Be brief."))
    counts = [
        server.json("/v1/messages/count_tokens", {"messages": HELLO, "system": system})
        for system in ([label, rule], "Be brief.", [label], None)
    ]
    assert counts[0] == counts[1] != counts[2] == counts[3]


def test_a_failure_ends_each_kind_of_stream_with_an_error(model):
    with start_with(failing_on(2, 0), model) as llm, serving(llm) as server:  # 2 is <|im_start|>
        bodies = {"chat/completions": "messages", "messages": "messages", "responses": "input"}
        for path, key in bodies.items():
            assert server.call(f"/v1/{path}", {key: HELLO}).status == 500
            assert "poisoned" in server.call(f"/v1/{path}", {key: HELLO, "stream": True}).text
        wait_until(lambda: server.call("/health").status == 200)  # the error comes first
        llm.close()
        assert server.call("/health").status == server.call(TEXT, {"prompt": "ok"}).status == 503


def test_sigterm_finishes_running_requests_and_the_trace(model, tmp_path):
    flags = ["--port", "0", "--stages", "2", "--runtime", "inline", "--trace", tmp_path / "t.json"]
    command, lines = [*STAGELINE, "serve", model, *flags], []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            while "ready" not in (line := process.stderr.readline()):
                assert line, lines
                lines.append(line)
            client = Client(re.search(r"http://127\.0\.0\.1:\d+", line)[0])
            assert client.json("/status")["generated_tokens"] == 1
            assert client.call(TEXT, {"prompt": "a secret", "n": 0}).status == 400
            body = LONG | {"prompt": "a secret", "n": 8, "stream": True}
            response = client.send(TEXT, body).getresponse()
            process.send_signal(signal.SIGTERM)
            assert response.read().count(b'"finish_reason":"length"') == 8
            assert process.wait(60) == 0
            refusal, reply = process.stderr.read().splitlines()
            assert re.match(r"\d{4}-\S+Z INFO request_id=\w+ .* status=400 ", refusal)
            assert "generated_tokens=8000 finish_reason=length " in reply
            assert "secret" not in refusal + reply
        finally:
            process.kill()
    events = [e for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "X"]
    first, second = events[::2], events[1::2]
    assert [e["args"] for e in first] == [e["args"] for e in second]
    assert sum(e["args"]["decode_tokens"] for e in first) >= 8 * 999
    assert all(
        a["ts"] + a["dur"] <= b["ts"] + 1 and a["tid"] != b["tid"] for a, b in zip(first, second)
    )


def test_a_request_that_outlasts_the_drain_gets_a_503_and_no_traceback_is_logged(model, caplog):
    with start_with(slow(lambda index, step: 0.02), model, speculate="off") as llm:
        with serving(llm) as server:
            connection = server.send(TEXT, LONG)
            wait_until(lambda: llm.status().running)
        assert connection.getresponse().status == 503
        wait_until(lambda: load(llm) == (0, 0, 0))
    assert not any(record.exc_info for record in caplog.records)


def test_a_taken_port_an_empty_key_and_an_absent_server_are_one_clear_line(server):
    with bind("127.0.0.1", 0) as silent:
        absent = cli("status", f"127.0.0.1:{silent.getsockname()[1]}")
    taken = cli("serve", "./nowhere", "--port", server.port)
    keyless = cli("serve", "./nowhere", env=os.environ | {"STAGELINE_API_KEY": ""})
    for result, fragment in ((absent, "Cannot reach"), (taken, "in use"), (keyless, "is empty")):
        assert result.returncode == 1 and re.fullmatch(f"error: .*{fragment}.*\n", result.stderr)
