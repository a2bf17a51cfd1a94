"""`stageline drain` and `stageline restore`, and who may call them."""

import threading
from dataclasses import replace

import pytest
from starlette.datastructures import Headers

from stageline import Coordinator
from stageline.cli.commands.drain import drain, restore
from stageline.server.access import Access, Client
from tests.support.checks import refused
from tests.support.serving import KEY, serving

LOCAL = {"node": "local"}


@pytest.fixture(scope="module")
def server(model):
    access = {"api_keys": (KEY, "second"), "cors_origins": ("*",)}
    with Coordinator(model, runtime="inline") as llm, serving(llm, **access) as server:
        yield server


def test_the_commands_print_the_split_or_the_reason(server, capsys, monkeypatch):
    restore("local", server.url, KEY)
    printed = capsys.readouterr().out
    assert printed == "local is restored. No layers moved.\n  stage 0: layers 0-6 on local\n"
    with refused("no node 'elsewhere'", "name one of local"):
        drain("elsewhere", server.url, KEY)
    with refused("Without local"):
        drain("local", server.url, KEY)
    with refused("--api-key"):
        drain("local", server.url, "wrong")
    with refused("first API key"):
        drain("local", server.url, "second")
    assert server.call("/v1/completions", {"prompt": [5], "max_tokens": 1}).status == 200

    status = server.llm.status()
    moved = replace(status, stages=(replace(status.stages[0], node="spare"),))
    move = lambda node: monkeypatch.setattr(server.llm, "status", lambda: moved)  # noqa: E731
    monkeypatch.setattr(server.llm, "drain", move)
    drain("local", server.url, KEY)
    assert capsys.readouterr().out == "local is drained.\n  stage 0: layers 0-6 on spare\n"


@pytest.mark.parametrize("body", [{}, {"node": 7}, {"node": ["local"]}, LOCAL | {"force": True}])
def test_a_body_names_one_node_and_nothing_else(server, body):
    response = server.call("/restore", body)
    assert response.status == 400 and "ADDRESS" in response.text


def test_requests_go_on_during_a_move_and_a_second_move_is_refused(server, monkeypatch):
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(server.llm, "drain", lambda node: (has_begun.set(), may_end.wait(60)))
    first = server.send("/drain", LOCAL)
    try:
        assert has_begun.wait(60) and server.call("/restore", LOCAL).status == 409
        assert server.call("/v1/completions", {"prompt": [5], "max_tokens": 1}).status == 200
    finally:
        may_end.set()
    assert first.getresponse().status == server.call("/restore", LOCAL).status == 200


@pytest.mark.parametrize("path", ["/drain", "/restore"])
def test_no_page_or_proxy_or_stranger_may_move_layers(server, path):
    page = {"Origin": "http://page.example", "X-Stageline-Page": "1"}
    assert server.call(path, LOCAL, None).status == 401
    assert server.call(path, LOCAL, headers=page).status == 403
    with serving(server.llm, api_keys=(), cors_origins=("*",)) as keyless:
        for headers in (page, {"Origin": "null"}, {"X-Forwarded-For": "127.0.0.1"}):
            assert keyless.call(path, LOCAL, None, headers=headers).status == 403
        assert keyless.call(path, key=None).status == 405
        assert keyless.call("/restore", LOCAL, None).status == 200


def test_another_machine_needs_a_key():
    for peer in ("127.0.0.1", "::1", "::ffff:127.0.0.1"):
        Access().check_operator(Client(), Headers(), peer)
    for peer in ("10.0.0.7", "::ffff:10.0.0.7", ""):
        Access((KEY,)).check_operator(Client(), Headers(), peer)
        with refused(f"from {peer}", "--api-key"):
            Access().check_operator(Client(), Headers(), peer)
