"""What an operator sees: ids, a line for each request, the metrics and the dashboard."""

import json
import logging
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from prometheus_client.parser import text_string_to_metric_families

from stageline.cli.commands.status import status as show_status
from tests.support.checks import CHECKOUT, greedy, wait_until
from tests.support.serving import HELLO, KEY, serving
from tests.support.stand_ins import failing_on, slow, start_with

TEXT = "/v1/completions"
LONG = {"prompt": [5], "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(model):
    stage = slow(lambda index, step: 0.005)
    with start_with(stage, model, runtime="inline", max_running=1) as llm, serving(llm) as server:
        yield server


@pytest.fixture
def line_of(caplog):
    """Waits for the one record of a request, which is written after its response."""
    caplog.set_level(logging.DEBUG, "stageline.requests")

    def find(own_id):
        def found():
            return [r for r in caplog.records if getattr(r, "request_id", None) == own_id]

        wait_until(found)
        (record,) = found()
        return record

    return find


def named(own_id):
    return {"headers": {"X-Request-Id": own_id}}


def samples(server):
    families = text_string_to_metric_families(server.call("/metrics").text)
    return [sample for family in families for sample in family.samples]


def figure(server, name, **labels):
    wanted = (f"stageline_{name}", labels | {"model": "tiny"})
    return next(s.value for s in samples(server) if (s.name, s.labels) == wanted)


def test_a_request_has_one_line_with_its_figures_and_no_text(server, line_of, caplog):
    body = {"prompt": "a secret " * 9, "max_tokens": 3, "n": 2, "ignore_eos": True}
    server.json(TEXT, body)
    response = server.call(f"{TEXT}?secret", body, **named("job-7"))
    usage, line = json.loads(response.text)["usage"], line_of("job-7")
    assert response.getheader("X-Request-Id") == "job-7"
    assert (line.levelname, line.method, line.route, line.status) == ("INFO", "POST", TEXT, 200)
    assert (line.prompt_tokens, line.generated_tokens) == (usage["prompt_tokens"], 6)
    assert line.cached_tokens == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert line.finish_reason == "length" and 0 < line.first_token_s < line.duration_s
    server.call("/secret", method="SECRET", **named("lost"))
    assert server.call(TEXT, body, "secret", **named("refused")).getheader("X-Request-Id")
    assert (line_of("lost").status, line_of("refused").status) == (404, 401)
    assert "secret" not in caplog.text.lower() and KEY not in caplog.text
    server.call("/health", **named("poll"))
    assert line_of("poll").levelname == "DEBUG"


@pytest.mark.parametrize("offered", ["", "a status=500", "x" * 129, "é", "%s", 'a"', "a\tb"])
def test_an_id_that_is_not_one_short_word_is_replaced(server, line_of, offered):
    own_id = server.call("/v1/models", **named(offered)).getheader("X-Request-Id")
    assert re.fullmatch("req_[0-9a-f]{24}", own_id) and line_of(own_id).status == 200


def test_the_official_clients_find_the_id(server):
    ask = {"model": "any", "max_tokens": 1, "messages": HELLO}
    ask["extra_headers"] = {"X-Request-Id": "mine"}
    assert server.openai.chat.completions.create(**ask)._request_id == "mine"
    assert server.anthropic.messages.create(**ask)._request_id == "mine"


@pytest.mark.parametrize(("stream", "status"), [(False, 499), (True, 200)])
def test_a_client_that_leaves_is_logged_and_counted(server, line_of, stream, status):
    before = figure(server, "finished_replies_total", reason="cancelled")
    connection = server.send(TEXT, LONG | {"stream": stream}, **named("gone"))
    generated = server.llm.status().generated_tokens
    wait_until(lambda: server.llm.status().generated_tokens > generated + 5)
    connection.close()
    line = line_of("gone")
    assert (line.status, line.finish_reason, line.prompt_tokens) == (status, "cancelled", 1)
    assert 0 < line.generated_tokens < 1000
    assert figure(server, "finished_replies_total", reason="cancelled") == before + 1


def test_the_wait_behind_another_reply_is_queue_time(server, line_of):
    names = ("queue_time_seconds_sum", "request_duration_seconds_sum")
    before = [figure(server, name) for name in names]
    ahead = server.llm.submit([6], greedy(1000))
    connection = server.send(TEXT, {"prompt": [5], "max_tokens": 2}, **named("second"))
    wait_until(lambda: (status := server.llm.status()).running and status.waiting)
    steps = server.llm.status().steps
    wait_until(lambda: server.llm.status().steps > steps + 21)
    ahead.cancel()
    assert connection.getresponse().status == 200
    line = line_of("second")
    assert 0.1 <= line.queue_s < line.first_token_s
    added = [figure(server, name) - old for name, old in zip(names, before)]
    assert added == pytest.approx([line.queue_s, line.duration_s], abs=0.1)
    assert 0.1 <= added[0] < added[1]


def test_a_stream_that_fails_after_its_200_is_a_warning(model, line_of):
    with start_with(failing_on(9, 0), model, runtime="inline") as llm, serving(llm) as server:
        server.call(TEXT, {"prompt": [9], "stream": True}, **named("bad"))
        line = line_of("bad")
        assert (line.levelname, line.status, line.finish_reason) == ("WARNING", 200, "error")
        assert figure(server, "finished_replies_total", reason="error") == 1


def test_spares_and_being_below_plan_show_in_the_metrics_and_the_command(
    server, monkeypatch, capsys
):
    def shown():
        show_status(server.url, KEY)
        names = ("below_plan", "spare_nodes", "drained_nodes")
        return [figure(server, name) for name in names], capsys.readouterr().out

    figures, text = shown()
    assert figures == [0, 0, 0] and "below" not in text and re.search("spare nodes +none", text)
    nodes = {"spares": ("10.0.0.3", "10.0.0.4"), "drained": ("10.0.0.2",)}
    status = replace(server.llm.status(), is_below_plan=True, **nodes)
    monkeypatch.setattr(server.llm, "status", lambda: status)
    figures, text = shown()
    assert figures == [1, 2, 1] and "ready, below its plan" in text
    assert re.search(r"spare nodes +10.0.0.3, 10.0.0.4\n +drained nodes +10.0.0.2\n", text)


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(server):
    server.json(TEXT, {"prompt": [5], "max_tokens": 2})
    labels_of = {sample.name: {*sample.labels, "instance"} for sample in samples(server)}
    assert all("model" in labels for labels in labels_of.values())
    dashboard = json.loads((CHECKOUT / "configs" / "grafana" / "dashboard.json").read_text())
    queries = [(t["expr"], t["legendFormat"]) for p in dashboard["panels"] for t in p["targets"]]
    queries += [(v["query"], "") for v in dashboard["templating"]["list"] if v["type"] == "query"]
    assert len(queries) > 20
    for query, legend in queries:
        names = re.findall(r"stageline_\w+", query)
        assert names and {*names} <= labels_of.keys(), query
        used = re.findall(r"(\w+)[=!]~", query) + re.findall(r"(?:by \(|, )(\w+)\)", query)
        used += re.findall(r"{{(\w+)}}", legend)
        assert all({*used} <= labels_of[name] for name in names), query


def test_a_log_that_nobody_reads_holds_nothing_up():
    script = "from stageline.server.telemetry.log import *; start_log('info', False)\n"
    script += "for _ in range(5000): start_logger.info('x' * 100)"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()
        assert process.stderr.readline().endswith(b"x" * 100 + b"\n")
