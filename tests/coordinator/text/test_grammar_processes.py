"""A grammar that crashes, stalls or swells ends one request at most."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coordinator.text.constraints import process
from stageline import Coordinator, Sampling, StagelineError
from tests.support import costly, tiny
from tests.support.checks import assert_idle, bits, greedy, refused, seeded, wait_until
from tests.support.serving import HELLO, serving
from tests.support.stand_ins import slow, start_with

CHAT, PROMPT = "/v1/chat/completions", tiny.token_ids(12)


def letters(count):
    return {"type": "string", "pattern": f"^[a-z]{{{count}}}$"}


def asking_for(schema):
    reply_format = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    return {"messages": HELLO, "max_tokens": 20, "response_format": reply_format}


def launchers_of(llm):
    running = (launcher._running for launcher in llm._inputs._grammars._launchers)
    return [psutil.Process(own[0].pid) for own in running if own]


def workers_of(llm):
    return {child for launcher in launchers_of(llm) for child in launcher.children()}


def signal_each(processes, action):
    for own in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(own)


@pytest.fixture(scope="module")
def server(model):
    """No Step moves while `go` is off."""
    go = threading.Event()
    go.set()
    with start_with(slow(lambda *_: go.wait() * 0), model) as llm, serving(llm) as server:
        server.go = go
        yield server


@contextlib.contextmanager
def stream_held_midway(server, sampling):
    """Its grammar's process is in use, and the reply goes on when the block is left."""
    llm, halts = server.llm, [server.go.clear]
    llm.watch_steps(lambda record: record.decode_tokens and halts and halts.pop()())
    try:
        future = llm.submit(PROMPT, sampling)
        wait_until(lambda: not server.go.is_set())
        yield future
    finally:
        server.go.set()


@pytest.mark.parametrize(
    "make",
    [
        lambda: costly.chain_of_references(3000),
        costly.long_pattern,
        lambda: costly.long_pattern("^", "$"),
    ],
    ids=["references", "pattern", "anchored pattern"],
)
def test_a_schema_that_is_too_much_gets_a_400_and_the_next_is_served(server, make):
    response = server.call(CHAT, asking_for(make()))
    assert response.status == 400 and "Simplify" in response.text
    whole = server.json(CHAT, asking_for(costly.chain_of_references(20)))
    assert json.loads(whole["choices"][0]["message"]["content"]) in (True, False)


def test_an_enum_that_is_too_long_for_a_real_vocabulary_gets_a_400(real_model):
    with Coordinator(real_model, context=256) as llm, serving(llm) as server:
        response = server.call(CHAT, asking_for(costly.long_enum()) | {"temperature": 0})
    assert response.status == 400 and "Simplify" in response.text


def test_a_stream_whose_grammar_breaks_down_is_told_that_its_request_is_at_fault(server):
    response = server.call(CHAT, asking_for(costly.long_pattern()) | {"stream": True})
    assert "invalid_request_error" in response.text and "grammar cannot go on" in response.text


def test_a_strict_tool_and_the_python_api_are_guarded_alike(server):
    schema = costly.chain_of_references(3000)
    with refused("cannot be enforced"):
        server.llm.generate(PROMPT, Sampling(json_schema=schema))
    parameters = {"properties": {"a": {"$ref": schema.pop("$ref")}}} | schema
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}
    prompt = server.llm.chat_prompt(HELLO, tools=[tool])
    del prompt[:-20]  # the tool's description is far longer than the context
    with refused("cannot be enforced"):
        server.llm.generate(prompt)


def test_a_custom_tools_grammar_cannot_end_the_server(model):
    def ask(length):
        form = {"type": "grammar", "syntax": "lark"}
        form["definition"] = costly.chain_of_terminals(length)
        tools = [{"type": "custom", "name": "f", "format": form}]
        body = {"input": "Hi", "tools": tools, "tool_choice": "none", "max_output_tokens": 1}
        return server.call("/v1/responses", body)

    with Coordinator(model) as llm, serving(llm) as server:
        response = ask(20_000)
        assert response.status == 400 and "grammar cannot be enforced" in response.text
        assert ask(20).status == 200


def test_compiling_stops_when_its_clients_leave_and_holds_up_no_other(server, monkeypatch):
    monkeypatch.setattr(process, "SMALL", process.Budget(1000, 1 << 30))
    server.json(CHAT, asking_for({"type": "boolean"}))
    before = workers_of(server.llm)
    bodies = (asking_for(costly.many_choices() | {"title": str(i)}) for i in range(6))
    connections = [server.send(CHAT, body) for body in bodies]
    wait_until(lambda: len(workers_of(server.llm) - before) == 6)
    compiling = workers_of(server.llm) - before
    launchers = server.llm._inputs._grammars._launchers
    wait_until(lambda: not any(own._lock.locked() for own in launchers))  # the last has forked
    signal_each(compiling, psutil.Process.suspend)
    try:
        assert server.call(CHAT, {"messages": HELLO, "max_tokens": 1}).status == 200
        assert server.call(CHAT, asking_for({"type": "null"})).status == 200
        for connection in connections:
            connection.close()
        wait_until(lambda: not server.llm._inputs._grammars._num_users)
    finally:
        signal_each(compiling, psutil.Process.resume)
    wait_until(lambda: not compiling & workers_of(server.llm))
    assert_idle(server.llm)


def test_a_stalled_grammar_holds_up_only_its_own_reply(server):
    llm, sampling = server.llm, seeded(60, 1, ignore_eos=False, json_schema=letters(40))
    expected, plain = llm.generate(PROMPT, sampling), llm.generate(PROMPT, greedy(30))
    try:
        with stream_held_midway(server, sampling) as stalled:
            signal_each(workers_of(llm), psutil.Process.suspend)
        assert bits(llm.generate(PROMPT, greedy(30))) == bits(plain) and not stalled.done()
    finally:
        signal_each(workers_of(llm), psutil.Process.resume)
    assert bits(stalled.result()) == bits(expected)


def test_a_reply_is_the_same_after_its_grammars_processes_are_killed(server):
    llm, sampling = server.llm, seeded(60, 2, ignore_eos=False, json_schema=letters(41))
    expected = llm.generate(PROMPT, sampling)
    with stream_held_midway(server, sampling) as future:
        launchers = launchers_of(llm)
        signal_each([*workers_of(llm), *launchers], psutil.Process.kill)
    assert bits(future.result()) == bits(expected)


def test_many_schemas_at_once_each_hold_and_leave_few_processes(server):
    def ask(count):
        return server.llm.generate(PROMPT, Sampling(max_tokens=99, json_schema=letters(count)))

    with ThreadPoolExecutor(24) as pool:
        assert [len(json.loads(done.text)) for done in pool.map(ask, range(24))] == [*range(24)]
    wait_until(lambda: len(workers_of(server.llm)) <= 8)


def test_closing_ends_every_process(model):
    with Coordinator(model) as llm:
        llm.generate(PROMPT, greedy(1))
        assert not launchers_of(llm)
        llm.generate(PROMPT, Sampling(max_tokens=3, json_object=True))
        processes = [*launchers_of(llm), *workers_of(llm)]

    def is_gone(own):
        with contextlib.suppress(psutil.NoSuchProcess):
            return own.status() == psutil.STATUS_ZOMBIE
        return True

    assert len(processes) == 2
    wait_until(lambda: all(map(is_gone, processes)))
    with pytest.raises(StagelineError, match="closed"):
        llm.generate(PROMPT, Sampling(json_schema=letters(3)))
    assert not launchers_of(llm)
