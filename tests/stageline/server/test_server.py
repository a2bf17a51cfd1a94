"""The official clients against a server on two Ray stages."""

import contextlib
import itertools
import json
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pydantic
import pytest
import transformers

from stageline import Coordinator, Sampling
from tests.support import tiny
from tests.support.checks import assert_idle, close_to, greedy, wait_until
from tests.support.serving import HELLO, serving

GREEDY = {"model": "any", "temperature": 0, "extra_body": {"ignore_eos": True}}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


class Flag(pydantic.BaseModel, extra="forbid"):
    on: bool


@pytest.fixture(scope="module")
def server(shared_ray, model):
    settings = {"stages": 2, "runtime": "ray", "chunk": 8}
    with Coordinator(model, **settings) as llm, serving(llm) as server:
        yield server


def test_a_chat_equals_the_python_api_whole_and_streamed(server, model):
    done = server.llm.chat(HELLO, greedy(12, top_logprobs=2))
    request = GREEDY | {"messages": HELLO, "max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = server.strict.chat.completions.create(**request)
    (choice,), usage = whole.choices, whole.usage
    assert (choice.message.content, choice.finish_reason) == (done.text, "length")
    assert [entry.logprob for entry in choice.logprobs.content] == done.logprobs
    assert [top.logprob for top in choice.logprobs.content[3].top_logprobs] == [
        *done.top_logprobs[3].values()
    ]
    reference = transformers.AutoTokenizer.from_pretrained(model)
    expected = reference.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert server.json("/tokenize", {"messages": HELLO})["tokens"] == expected
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(expected), 12)
    assert usage.prompt_tokens_details.cached_tokens == 0  # a key has a cache of its own
    usage = server.strict.chat.completions.create(**request).usage
    assert usage.prompt_tokens_details.cached_tokens == 16

    for has_usage in (True, False):
        options = {"stream": True, "stream_options": {"include_usage": has_usage}}
        chunks = list(server.strict.chat.completions.create(**request, **options))
        last = chunks.pop() if has_usage else None
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == done.text
        assert chunks[-1].choices[0].finish_reason == "length"
        assert not any(chunk.usage for chunk in chunks) and len({c.id for c in chunks}) == 1
        assert last is None or (last.choices, last.usage) == ([], usage)


def test_streams_are_framed_as_events_and_the_model_is_listed(server):
    response = server.call(TEXT, {"prompt": "ok", "stream": True})
    assert response.getheader("content-type").startswith("text/event-stream")
    *events, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert {json.loads(e.removeprefix("data: "))["object"] for e in events} == {"text_completion"}
    assert [m.id for m in server.strict.models.list()] == ["tiny"]
    assert server.strict.models.retrieve("tiny").owned_by == "stageline"
    with pytest.raises(openai.NotFoundError):
        server.openai.models.retrieve("other")


def test_choices_seeds_and_penalties_reach_every_prompt(server):
    options = {"seed": 7, "max_tokens": 9, "presence_penalty": 1, "frequency_penalty": -1}
    options |= {"logit_bias": {"77": 4}, "top_p": 0.9}
    samplings = Sampling(**options).choices(3)
    prompts = [[5, 6], [7]]
    expected = [server.llm.generate(prompt, s).text for prompt in prompts for s in samplings]
    assert len(set(expected)) == 6
    request = {"model": "any", "prompt": prompts, "n": 3} | options
    whole = server.strict.completions.create(**request)
    assert [choice.text for choice in whole.choices] == expected
    assert whole.usage.prompt_tokens == 3
    streamed = [""] * 6
    for chunk in server.openai.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_across_chunks(server, model, max_tokens):
    prompt, oracle = tiny.token_ids(20), tiny.Oracle(model)
    request = GREEDY | {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    table = server.openai.completions.create(**request).choices[0].logprobs
    assert len(table.tokens) == len(table.text_offset) == len(table.top_logprobs) == 20 + max_tokens
    assert table.token_logprobs[0] is None and table.top_logprobs[0] is None
    assert table.token_logprobs[1:20] == close_to(oracle.score(prompt))
    for top, best in zip(table.top_logprobs[1:], oracle.logprobs(prompt).topk(2).values.tolist()):
        assert [*top.values()][:2] == close_to(best)
    (chunk,) = server.openai.completions.create(**request, stream=True)
    assert chunk.choices[0].logprobs == table


def test_offsets_point_into_the_echoed_text(server):
    request = GREEDY | {"prompt": "ok é the", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = server.openai.completions.create(**request).choices
    assert choice.text == "ok é the"
    assert choice.logprobs.tokens == ["<s>", "ok", " ", "bytes:\\xc3", "bytes:\\xa9", " the"]
    assert choice.logprobs.text_offset == [0, 0, 2, 3, 3, 4]
    token_ids = server.json("/tokenize", {"prompt": "ok é the"})["tokens"]
    assert server.json("/detokenize", {"tokens": token_ids}) == {"prompt": "<s>ok é the"}


def test_newer_shapes_of_requests_are_understood(server):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    messages = [{"role": "developer", "content": "Be ok."}, {"role": "user", "content": parts}]
    nulls = dict.fromkeys(("stop", "n", "seed", "tools", "max_tokens", "top_p", "audio", "stream"))
    body = {"messages": messages, "max_completion_tokens": 3, "temperature": 1e-300, "user": "u"}
    whole = server.json(CHAT, body | nulls | {"ignore_eos": True, "top_k": -1})
    plain = [{"role": "system", "content": "Be ok."}, {"role": "user", "content": "one\ntwo"}]
    assert whole["choices"][0]["message"]["content"] == server.llm.chat(plain, greedy(3)).text
    assert (whole["usage"]["completion_tokens"], whole["choices"][0]["finish_reason"]) == (
        3,
        "length",
    )


def test_each_api_holds_replies_to_schemas_and_tools(server):
    ask = {"model": "any", "messages": HELLO}
    parsed = server.strict.chat.completions.parse(**ask, response_format=Flag)
    assert isinstance(parsed.choices[0].message.parsed, Flag)
    assert server.strict.responses.parse(model="any", input="Hi", text_format=Flag).output_parsed
    ask["max_tokens"] = 200
    assert server.anthropic.messages.parse(**ask, output_format=Flag).parsed_output

    choice = {"type": "function", "function": {"name": "Flag"}}
    tools = [openai.pydantic_function_tool(Flag)]
    with server.strict.chat.completions.stream(**ask, tools=tools, tool_choice=choice) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Flag)
    tools, choice = [{"name": "set", "input_schema": FLAG}], {"type": "tool", "name": "set"}
    message = server.anthropic.messages.create(**ask, tools=tools, tool_choice=choice)
    assert message.stop_reason == "tool_use" and Flag(**message.content[0].input)


def test_the_agents_apis_give_the_same_text_as_chat(server):
    system = [{"role": "system", "content": "Be ok."}]
    done = server.llm.chat(system + HELLO, greedy(12))
    request = GREEDY | {"instructions": "Be ok.", "input": "Hello", "max_output_tokens": 12}
    response = server.strict.responses.create(**request)
    assert (response.output_text, response.status) == (done.text, "incomplete")
    *events, last = server.strict.responses.create(**request, stream=True)
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == done.text
    assert last.response.usage.input_tokens == done.prompt_tokens

    ask = {"model": "any", "system": "Be ok.", "messages": HELLO}
    assert server.anthropic.messages.count_tokens(**ask).input_tokens == done.prompt_tokens
    ask |= {"max_tokens": 12, "extra_body": {"ignore_eos": True, "temperature": 0}}
    with server.anthropic.messages.stream(**ask) as stream:
        for message in (server.anthropic.messages.create(**ask), stream.get_final_message()):
            assert (message.content[0].text, message.stop_reason) == (done.text, "max_tokens")
            usage = message.usage
            assert usage.input_tokens + usage.cache_read_input_tokens == done.prompt_tokens
    with pytest.raises(anthropic.BadRequestError, match="max_tokens=-1"):
        server.anthropic.messages.create(**ask | {"max_tokens": -1})


def user(part):
    return [{"role": "user", "content": [part]}]


_BROKEN_TOOL = {
    "type": "custom",
    "name": "f",
    "format": {"type": "grammar", "syntax": "regex", "definition": "("},
}
BAD = [
    (TEXT, b"{", "not valid JSON"),
    (TEXT, b"\xff\xfe\xfd", "not valid JSON"),
    (TEXT, b"[]", "JSON object"),
    (TEXT, b'{"prompt": "ok", "temperature": NaN}', "NaN"),
    (TEXT, b'{"prompt": "\\ud800"}', "Unicode"),
    (CHAT, {"messages": user({"text": "a" * 200 + "cut \ud83d"})}, "cut \\ud83d'"),
    (TEXT, {"prompt": [tiny.VOCAB] * 100_000}, "100000 tokens"),
    (TEXT, b'{"metadata": ' + b"[" * 200 + b"]" * 200 + b"}", "128 deep"),
    (TEXT, b"[" * 100_000, "128 deep"),
    (TEXT, {}, "prompt is missing"),
    (TEXT, {"prompt": []}, "no tokens"),
    (TEXT, {"prompt": [[5], [tiny.VOCAB]]}, "vocabulary"),
    (TEXT, {"prompt": [5] * 1024}, "1024 tokens, and context=1024 has room for 1023"),
    (TEXT, {"prompt": "x" * 10_000_000}, "10,000,000 characters"),
    (TEXT, {"prompt": "ok", "n": 129}, "128"),
    (TEXT, {"prompt": ["ok"] * 9, "n": 128}, "1,024"),
    (TEXT, {"prompt": "ok", "stop": ["a"] * 257}, "256"),
    (TEXT, {"prompt": "ok", "temperature": -1}, "temperature=-1"),
    (TEXT, {"prompt": "ok", "best_of": 2}, "best_of=2 is not supported"),
    (TEXT, {"prompt": "ok", "suffix": "end"}, "suffix='end' is not supported"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": ""}]}, "wizard"),
    (CHAT, {"messages": user({"type": "image_url", "image_url": {}})}, "image input"),
    (CHAT, {"messages": user({"type": "input_audio"})}, "audio input"),
    (CHAT, {"messages": HELLO, "modalities": ["audio"]}, "modalities"),
    (CHAT, {"messages": HELLO, "tool_choice": "required"}, "Give tools"),
    (CHAT, {"messages": HELLO, "tools": [{"type": "custom"}]}, "not supported"),
    (CHAT, {"messages": HELLO, "response_format": {"type": "json_schema"}}, "no 'schema'"),
    (CHAT, {"messages": HELLO, "chat_template_kwargs": {"messages": 1}}, "chat_template_kwargs"),
    ("/v1/responses", {"input": user({"type": "input_image"})}, "image input"),
    ("/v1/responses", {"input": [{"type": "input_audio"}]}, "audio input"),
    ("/v1/responses", {"input": "Hi", "previous_response_id": "r"}, "previous_response_id"),
    ("/v1/responses", {"input": "Hi", "tools": [_BROKEN_TOOL]}, "grammar cannot be enforced"),
    ("/v1/messages", {"messages": user({"type": "image", "source": {}})}, "image input"),
]


def test_bad_requests_get_a_400_before_any_stream_and_disturb_no_other(server):
    request = GREEDY | {"prompt": "ok", "max_tokens": 300}
    stream = server.openai.completions.create(**request, stream=True)
    for path, body, fragment in BAD:
        response = server.call(path, body if isinstance(body, bytes) else body | {"stream": True})
        error = json.loads(response.text)["error"]
        assert (response.status, error["type"]) == (400, "invalid_request_error"), fragment
        assert fragment in error["message"] and {"param", "code"} <= error.keys()
    assert "".join(c.choices[0].text for c in stream) == server.llm.generate("ok", greedy(300)).text
    assert server.json(TEXT, {"prompt": [5] * 1023})["usage"]["total_tokens"] == 1024
    assert_idle(server.llm)


def test_an_empty_stop_and_a_result_of_null_mean_nothing(server):
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}}]}

    def count(stop, content):
        messages = [*HELLO, call, {"role": "tool", "tool_call_id": "1", "content": content}]
        whole = server.json(CHAT, {"messages": messages, "max_tokens": 1, "stop": stop})
        return whole["usage"]["prompt_tokens"]

    assert count("", None) == count([""], "")


def test_500_clients_at_once_are_all_answered(server):
    def ask(index):
        return server.json(TEXT, {"prompt": [5 + index % 5], "max_tokens": 2, "temperature": 0})

    with ThreadPoolExecutor(500) as pool:
        texts = [whole["choices"][0]["text"] for whole in pool.map(ask, range(500))]
    assert texts == texts[:5] * 100


def test_a_stage_killed_in_mid_stream_leaves_the_stream_whole(server):
    request = {"messages": HELLO, "max_tokens": 600, "seed": 3, "logprobs": True}
    request |= GREEDY | {"temperature": 1, "frequency_penalty": 0.5}
    (expected,) = server.openai.chat.completions.create(**request).choices
    before, victims = server.llm.status(), [server.llm.status().stages[1].pid]

    def strike(record):
        if victims and record.decode_tokens and next(decodes) == 10:
            os.kill(victims.pop(), signal.SIGKILL)

    decodes = itertools.count()
    server.llm.watch_steps(strike)
    chunks = [c.choices[0] for c in server.openai.chat.completions.create(**request, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == expected.message.content
    entries = [entry for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert (entries, chunks[-1].finish_reason) == (expected.logprobs.content, "length")
    counted = f'stageline_recoveries_total{{model="tiny"}} {before.recoveries + 1}.0'
    assert counted in server.call("/metrics").text


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_health_is_503_while_an_idle_stage_is_dead_or_frozen(server, number):
    victim, was_seen = server.llm.status().stages[0].pid, threading.Event()

    def hold_recovery(record):  # or it might be over between two looks
        return "Recovering" not in record.getMessage() or was_seen.wait(60)

    logging.getLogger("stageline").addFilter(hold_recovery)
    os.kill(victim, number)
    try:
        wait_until(lambda: server.call("/health").status == 503, timeout_s=60)
        wait_until(lambda: f"(pid {victim})" in str(server.json("/status")["events"]))
        was_seen.set()
        whole = server.json(TEXT, {"prompt": "ok", "max_tokens": 1})
        assert whole["usage"]["completion_tokens"] == 1
        assert server.json("/health") == {"status": "ok"}
    finally:
        was_seen.set()
        logging.getLogger("stageline").removeFilter(hold_recovery)
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim, signal.SIGCONT)
