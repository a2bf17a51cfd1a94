"""Who may use a server, and what one client can learn of another."""

import contextlib
import json
import os
import re
import subprocess

import pytest

from stageline import Coordinator
from stageline.cli.commands.serve import _given_keys
from stageline.server.access import read_host, read_origin
from tests.support import tiny
from tests.support.checks import STAGELINE, cli, refused
from tests.support.serving import HELLO, KEY, Client, serving

TEXT, ASK = "/v1/completions", {"prompt": "ok", "max_tokens": 1}
OURS, THEIRS = "https://app.example", "https://other.example"


@pytest.fixture(scope="module")
def llm(model):
    with Coordinator(model) as llm:
        yield llm


@pytest.fixture(scope="module")
def keyless(llm):
    with serving(llm, api_keys=(), cors_origins=(OURS,), hosts=("*.lab.example",)) as server:
        yield server


@pytest.fixture(scope="module")
def shared(llm):
    with serving(llm, api_keys=(KEY, "second", "third")) as server:
        yield server


@pytest.mark.parametrize("origin", [THEIRS, "null", "http://127.0.0.1:1", f"{OURS}.other.example"])
def test_another_sites_page_is_refused_and_nothing_is_generated(keyless, origin):
    before = keyless.llm.status().generated_tokens
    headers = {"Origin": origin, "Content-Type": "text/plain"}
    for path, body in ((TEXT, ASK), ("/status", None)):
        response = keyless.call(path, body, headers=headers)
        assert response.status == 403 and "--cors-origin" in response.text
        assert response.getheader("Access-Control-Allow-Origin") is None
    assert keyless.llm.status().generated_tokens == before


def test_a_browser_is_told_which_sites_may_call(keyless):
    def ask_first(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization, x-stageline-page"
        response = keyless.call(TEXT, key=None, headers=headers, method="OPTIONS")
        return response.status, response.getheader("Access-Control-Allow-Origin")

    assert (ask_first(OURS), ask_first(THEIRS)) == ((200, OURS), (400, None))
    response = keyless.call(TEXT, ASK, headers={"Origin": OURS})
    assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (200, OURS)
    assert keyless.call(TEXT, ASK, headers={"Origin": keyless.url}).status == 200


@pytest.mark.parametrize(
    "host", ["other.example", "localhost.other.example:80", "127.0.0.1.example"]
)
def test_another_sites_name_is_refused(keyless, host):
    """A site that points its name at this machine has the same origin as the server."""
    headers = {"Host": host, "Origin": f"http://{host}", "X-Stageline-Page": "1"}
    for path, body in ((TEXT, ASK), ("/status", None), ("/metrics", None), ("/", None)):
        response = keyless.call(path, body, headers=headers)
        assert response.status == 403 and "--allow-host" in response.text
    assert keyless.call("/health", headers={"Host": host}).status == 200


@pytest.mark.parametrize("host", ["LocalHost:8000", "[::1]:8000", "127.0.0.2", "a.lab.example:443"])
def test_addresses_and_its_own_names_are_taken(keyless, host):
    assert keyless.call(TEXT, ASK, headers={"Host": host}).status == 200


def test_each_key_works_under_any_name(shared):
    for key in (KEY, "second", "third"):
        assert shared.call(TEXT, ASK, key, headers={"Host": "llm.example"}).status == 200
        assert shared.call(TEXT, ASK, None, headers={"x-api-key": key}).status == 200
    assert shared.call(TEXT, ASK, "fourth").status == 401


def test_servers_with_one_key_each_share_no_kv(llm):
    """They may have one KV store."""

    def cached(key):
        with serving(llm, api_keys=(key,)) as server:
            usage = server.json(TEXT, ASK | {"prompt": tiny.token_ids(50, seed=81)}, key)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("first"), cached("second"), cached("first")] == [0, 0, 48]


def test_cached_kv_is_shared_only_with_the_same_key_and_salt(shared):
    def cached(key, **more):
        body = ASK | {"prompt": tiny.token_ids(50, seed=82)} | more
        return shared.json(TEXT, body, key)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(KEY), cached("second"), cached("third")] == [0, 0, 0]
    assert [cached(KEY), cached("second")] == [48, 48]
    salted = [cached(key, cache_salt="a") for key in (KEY, "second", KEY)]
    assert [*salted, cached(KEY, cache_salt="b")] == [0, 0, 48, 0]


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
    ],
)
def test_every_api_keeps_keys_and_salts_apart(shared, path, field):
    limit = "max_output_tokens" if field == "input" else "max_tokens"

    def cached(key, salt):
        usage = shared.json(path, {field: HELLO, limit: 1, "cache_salt": salt}, key)["usage"]
        return int(re.search(r'"(cached|cache_read_input)_tokens": (\d+)', json.dumps(usage))[2])

    asked = [(KEY, path), ("second", path), (KEY, path * 2), (KEY, path)]
    assert [cached(*own) for own in asked] == [0, 0, 0, 16]


def test_only_the_first_key_sees_the_figures_of_other_clients_prompts(shared):
    def seen(key):
        overview = shared.json("/status?steps", key=key)
        return overview["prompt_tokens"], bool(overview["pipelines"][0]["steps"])

    (first, _), (second, _), (third, _) = map(seen, (KEY, "second", "third"))
    shared.json(TEXT, ASK | {"prompt": [5] * 7}, "second")
    assert [seen(KEY), seen("second")] == [(first + 7, True), (second + 7, False)]
    assert seen("third") == (third, False)
    tiers = [shared.call("/metrics", key=key).text.count("tier=") for key in (KEY, "third")]
    assert tiers == [6, 0]
    assert (
        f'prompt_tokens_total{{model="tiny"}} {third}.0'
        in shared.call("/metrics", key="third").text
    )


def test_only_the_first_key_can_go_ahead_of_other_clients(shared, monkeypatch, caplog):
    given, start = [], shared.llm.astream_choices
    monkeypatch.setattr(shared.llm, "astream_choices", lambda *a: given.extend(a[1]) or start(*a))
    for key, priority in ((KEY, -5), ("second", -5), ("second", 5)):
        shared.json(TEXT, ASK | {"priority": priority, "n": 2}, key)
    assert [sampling.priority for sampling in given] == [-5, -5, 0, 0, 5, 5]
    assert "Ignoring a priority below 0" in caplog.text


def test_flags_are_read_as_browsers_write_them_or_are_refused(monkeypatch):
    assert read_origin("HTTPS://App.example:443/") == OURS and read_origin("*") == "*"
    assert read_host("LLM.example:8000") == "llm.example"
    for read, given in (
        (read_origin, "app.example"),
        (read_origin, f"{OURS}/a"),
        (read_host, OURS),
    ):
        with refused(given):
            read(given)
    monkeypatch.setenv("STAGELINE_API_KEY", "outer")
    assert _given_keys(["a", "b", "a"], False) == ("a", "b")
    assert (_given_keys([], False), _given_keys([], True)) == (("outer",), ())
    with refused("--no-api-key"):
        _given_keys(["a"], True)


@contextlib.contextmanager
def launched_with(model, *flags):
    """A client on loopback, and what the command printed."""
    command, printed = [*STAGELINE, "serve", model, "--port", "0", *flags], ""
    outer = {name: value for name, value in os.environ.items() if name != "STAGELINE_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=outer) as process:
        try:
            while not (ready := re.search(r"ready at http://\S+:(\d+)", printed)):
                printed += (line := process.stderr.readline())
                assert line, printed
            yield Client(f"http://127.0.0.1:{ready[1]}"), printed
        finally:
            process.kill()


def test_beyond_loopback_a_key_is_made_and_printed(model):
    with launched_with(model, "--host", "0.0.0.0") as (client, printed):
        key = re.search(r"^STAGELINE_API_KEY=(\w{32,})$", printed, re.MULTILINE)[1]
        assert [client.call(TEXT, ASK, own).status for own in (None, key)] == [401, 200]
        assert client.call("/", key=None).status == 200
        assert client.json("/status?steps", key=key)["pipelines"][0]["steps"]
        assert ": ready" in cli("status", client.url, "--api-key", key).stdout


def test_the_flags_open_the_server_as_far_as_they_say(model):
    flags = ["--host", "0.0.0.0", "--no-api-key", "--cors-origin", OURS, "--allow-host", "llm"]
    with launched_with(model, *flags) as (client, printed):
        assert "KEY" not in printed
        tried = [{"Host": "llm", "Origin": OURS}, {"Host": "other"}, {"Origin": THEIRS}]
        assert [client.call(TEXT, ASK, None, headers=h).status for h in tried] == [200, 403, 403]
