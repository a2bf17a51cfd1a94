"""What one request may cost, and clients that take more than their share."""

import contextlib
import json
import socket
import threading
import tracemalloc

import pytest

from coordinator.frontend import request_cost
from coordinator.text import size
from stageline import Coordinator, Sampling, StagelineError
from stageline.server import listening
from tests.support import tiny
from tests.support.checks import assert_idle, greedy, refused, wait_until
from tests.support.serving import HELLO, KEY, serving

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
MANY = 100_000


@pytest.fixture(scope="module")
def server(model):
    with Coordinator(model, max_running=32) as llm, serving(llm, max_queue=8) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (TEXT, {"prompt": "ok", "stop": [1] * MANY}, "256"),
        (TEXT, {"prompt": "ok", "stop_token_ids": ["a"] * MANY}, "65,536"),
        (TEXT, {"prompt": "ok", "logit_bias": {f"a{i}": "b" for i in range(MANY)}}, "65,536"),
        (TEXT, {"prompt": [None] * MANY}, "context=1024"),
        (TEXT, {"prompt": [[]] * MANY}, "1,024"),
        (CHAT, {"messages": [1] * MANY}, "65,536"),
        (CHAT, {"messages": HELLO, "tools": [1] * MANY}, "1,024"),
        ("/v1/messages", {"messages": HELLO, "stop_sequences": [1] * MANY}, "256"),
        ("/v1/messages", {"messages": HELLO, "tools": [1] * MANY}, "1,024"),
        ("/v1/responses", {"input": [{}] * MANY}, "65,536"),
        ("/v1/responses", {"input": "Hi", "tools": [1] * MANY}, "1,024"),
        ("/detokenize", {"tokens": [None] * ((1 << 20) + 1)}, "1,048,576"),
        (TEXT, {"prompt": [5] * (3 << 20)}, "2,097,152 commas"),
        (TEXT, {"prompt": [""] * (1 << 20)}, "524,288 strings"),
        (TEXT, {"prompt": [0.5] * (2 * MANY)}, "131,072 numbers"),
        (TEXT, {"prompt": [10**500]}, "400 digits"),
    ],
    ids=lambda value: value if isinstance(value, str) else [*value][-1],
)
def test_a_long_list_of_bad_items_is_refused_for_its_length(server, path, body, limit):
    response = server.call(path, body)
    assert response.status == 400 and limit in response.text and len(response.text) < 500


def test_no_item_of_a_list_past_its_limit_is_looked_at():
    class Unread(list):
        def __iter__(self):
            raise AssertionError("its items were read")

    with refused("stop=", "300", "256"):
        Sampling(stop=Unread([1] * 300))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": ["ok"] * 8, "n": 128, "logit_bias": dict.fromkeys(range(49_000), 1)}),
        (TEXT, {"prompt": [5] * 256, "n": 128, "echo": True, "logprobs": 100}),
        (CHAT, {"messages": HELLO, "n": 128, "max_tokens": 256, "top_logprobs": 100}),
    ],
    ids=["bias", "echo", "chat"],
)
def test_limits_do_not_multiply(server, path, body):
    response = server.call(path, body | {"stream": True})
    assert response.status == 400 and "the limit is 8,388,608" in response.text
    assert_idle(server.llm)


def test_the_cost_is_as_stated_and_replies_with_no_limit_share_it(server, monkeypatch):
    monkeypatch.setattr(request_cost, "MAX_COST", 2 * (10 + 4 * 7))
    body = {"prompt": [5] * 10, "n": 2, "ignore_eos": True}
    for max_tokens in (7, -1):
        assert server.json(TEXT, body | {"max_tokens": max_tokens})["usage"]["total_tokens"] == 24
    assert "costs 84 or more" in server.call(TEXT, body | {"max_tokens": 8}).text


def test_a_text_of_few_tokens_is_limited_by_its_bytes(server, monkeypatch):
    monkeypatch.setattr(size, "MAX_TEXT_BYTES", 10_000)
    text = "é" * 5001
    for path, body in (
        (TEXT, {"prompt": text}),
        ("/tokenize", {"prompt": text}),
        ("/tokenize", {"messages": [{"role": "user", "content": text}]}),
    ):
        assert "bytes, and the limit is 10,000" in server.call(path, body).text
    assert server.call("/tokenize", {"prompt": text[1:]}).status == 200
    size.check_text_size(text, context=2000)


@pytest.mark.parametrize("path", [TEXT, "/tokenize"])
def test_long_texts_take_turns_and_a_short_one_passes_them(server, monkeypatch, path):
    entered, go = [], threading.Event()

    def slow(text, context):
        if len(text) > 2:
            entered.append(text)
            go.wait(60)

    monkeypatch.setattr("coordinator.text.tokenizer.Tokenizer.is_surely_longer", staticmethod(slow))
    waiting = [server.send(path, {"prompt": "a" * (1 << 20)}) for _ in range(5)]
    try:
        wait_until(lambda: len(entered) >= 2)
        assert server.call(TEXT, {"prompt": "ok", "max_tokens": 1}).status == 200
        assert len(entered) == 2
        for connection in waiting:
            connection.close()
        wait_until(lambda: not server.service._admitted)
    finally:
        go.set()


def test_a_long_schema_holds_no_thread_that_a_long_prompt_needs(server, monkeypatch):
    entered, go = [], threading.Event()

    def slow(*arguments):
        entered.append(arguments)
        go.wait(60)
        raise StagelineError("It is too slow.")

    monkeypatch.setattr("coordinator.text.constraints.pool.Grammars.compile", slow)
    reply_format = {"type": "json_schema", "schema": {"title": "a" * 600_000}}
    body = {"messages": HELLO, "response_format": reply_format}
    waiting = [server.send(CHAT, body) for _ in range(3)]
    try:
        wait_until(lambda: len(entered) == 3)
        assert server.call("/tokenize", {"prompt": "ok", "user": "a" * 600_000}).status == 200
    finally:
        go.set()
    for connection in waiting:
        with contextlib.closing(connection):
            assert connection.getresponse().status == 400


def test_replies_share_their_settings(server):
    def held_by(**options):
        choices = Sampling(max_tokens=1, seed=1, **options).choices(128)
        tracemalloc.start()
        try:
            jobs = server.llm._inputs.choices([[5], [6]], choices, threading.Event())
            assert len(jobs) == 256
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    listed = {"logit_bias": dict.fromkeys(range(300), 1), "stop_token_ids": range(300)}
    least_copy = 4 * 300
    assert held_by(**listed, presence_penalty=1) - held_by(presence_penalty=1) < 256 * least_copy


def test_a_prompt_is_scored_once_and_every_choice_gets_its_rows(server):
    prompts, options = [tiny.token_ids(40, seed) for seed in (1, 2)], {"seed": 5, "max_tokens": 3}
    body = {"prompt": prompts, "n": 3, "echo": True, "logprobs": 2, "ignore_eos": True} | options
    choices = Sampling(echo=True, top_logprobs=2, ignore_eos=True, **options).choices(3)
    expected = [server.llm.generate(prompt, own) for prompt in prompts for own in choices]
    whole = server.json(TEXT, body)["choices"]
    assert [choice["text"] for choice in whole] == [done.text for done in expected]
    assert [choice["logprobs"]["token_logprobs"] for choice in whole] == [
        [None, *done.prompt_logprobs, *done.logprobs] for done in expected
    ]
    rows = [[] for _ in expected]
    for chunk in server.openai.completions.create(
        model="any", stream=True, prompt="", extra_body=body
    ):
        rows[chunk.choices[0].index] += chunk.choices[0].logprobs.top_logprobs
    assert rows == [choice["logprobs"]["top_logprobs"] for choice in whole]
    jobs = server.llm._inputs.choices(prompts, choices, threading.Event())
    assert [job.request.scores_prompt for job in jobs] == [True, False, False] * 2


@contextlib.contextmanager
def never_reading(server):
    """Its 64 replies are more than the server has room for, and far more than a socket holds."""
    body = {"prompt": [5] * 60, "n": 64, "max_tokens": 2, "echo": True, "logprobs": 100}
    data = json.dumps(body | {"stream": True, "ignore_eos": True})
    head = f"POST {TEXT} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
    before = server.llm.status().generated_tokens
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        wait_until(lambda: server.llm.status().generated_tokens == before + 128)
        yield connection


def test_finished_replies_hold_no_place_and_wait_for_their_reader(server):
    with never_reading(server) as connection:
        assert server.call(TEXT, {"prompt": "ok", "n": 40, "max_tokens": 1}).status == 200
        assert 64 in server.service._admitted.values()
        received = bytearray()
        while not received.endswith(b"\r\n0\r\n\r\n"):
            received += (data := connection.recv(1 << 20))
            assert data
    assert b"data: [DONE]" in received[-100:]


def test_a_client_that_reads_nothing_is_dropped(server, monkeypatch):
    monkeypatch.setattr(listening, "_UNREAD_S", 1)
    with serving(server.llm) as hasty, never_reading(hasty) as connection:
        wait_until(lambda: not hasty.service._admitted)
        with pytest.raises(ConnectionResetError):
            while connection.recv(1 << 20):
                pass


@pytest.mark.parametrize("path", [TEXT, CHAT, "/v1/messages", "/v1/responses"])
def test_other_servers_ways_to_say_none_set_nothing(server, path):
    body = (
        {"input": "Hello", "max_output_tokens": 12} if "responses" in path else {"max_tokens": 12}
    )
    body |= {"prompt": "ok"} if path == TEXT else {} if "input" in body else {"messages": HELLO}

    def text(**more):
        whole = server.json(path, body | {"ignore_eos": True} | more)
        part = whole.get("choices") or whole.get("content") or whole["output"][0]["content"]
        return json.dumps(part)

    assert len({text(seed=-1) for _ in range(4)}) == 4
    nothing = {"top_k": -1, "stop": ["", "never"], "logit_bias": [], "stop_token_ids": []}
    assert text(seed=3, **nothing) == text(seed=3) != text(temperature=0)
    assert text(top_p=0) == text(temperature=0)


def test_logprobs_false_asks_for_none(server):
    body = {"prompt": [5], "max_tokens": 1, "logprobs": False}
    assert server.json(TEXT, body)["choices"][0]["logprobs"] is None


def test_a_limit_of_minus_one_leaves_the_other_limit_in_force(server):
    for limits in ((3, -1), (-1, 3), (5, 3)):
        body = dict(zip(("max_tokens", "max_completion_tokens"), limits))
        usage = server.json(CHAT, body | {"messages": HELLO, "ignore_eos": True})["usage"]
        assert usage["completion_tokens"] == 3


@pytest.mark.parametrize("stop", ["{}", "[]"])
def test_a_stop_string_that_reads_as_empty_json_still_stops(server, stop):
    body = {"prompt": "ok", "max_tokens": 99, "seed": 1}
    body["logit_bias"] = dict.fromkeys(server.llm.tokenizer.encode(stop), 100)
    whole, cut = (server.json(TEXT, body | more)["choices"][0] for more in ({}, {"stop": stop}))
    assert (cut["text"], cut["finish_reason"]) == (whole["text"].partition(stop)[0], "stop")


def test_offsets_count_a_control_token_that_is_shown(model, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    folder = tiny.add_tokenizer(tiny.copy_with(model, tmp_path / "m"), template=template)
    body = {"prompt": "ok", "max_tokens": 2, "logprobs": 0, "logit_bias": {2: 100}}
    with Coordinator(folder) as llm, serving(llm) as server:
        (choice,) = server.json(TEXT, body)["choices"]
        assert choice["text"] == llm.generate("ok", greedy(2, logit_bias={2: 100})).text
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("<|im_start|>" * 2, [0, 12])
