"""A reply goes on from another replica, and its client gets what one server would have sent."""

import json

import pytest

from stageline import Coordinator, Settings
from tests.support import tiny
from tests.support.checks import assert_idle, wait_until
from tests.support.fleets import CUT, outcome
from tests.support.serving import HELLO, serving

pytestmark = pytest.mark.quick

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
PLAIN = {"prompt": tiny.token_ids(40), "max_tokens": 14, "seed": 7, "logprobs": 2, "stream": True}
PLAIN |= {"ignore_eos": True, "stream_options": {"include_usage": True}}
TALK = {"messages": HELLO, "max_tokens": 60, "seed": 3, "stream": True}
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Rome", "Oslo"]}}}
SCHEMA |= {"required": ["city"], "additionalProperties": False}


def cut(body, count):
    return body | {"priority": CUT + count}


def interrupted(stable, llms, requests, end):
    """Each request's outcome, when all are cut off on one replica, and `end` is called on that."""
    first, front = stable.add(llms[0], is_gated=True), stable.front()
    calls = [stable.callers.submit(outcome, front, *request) for request in requests]
    first.wait_for(sum(body.get("n", 1) for _, body in requests))
    num_cut = len({entry[:2] for entry in first.held})
    second = stable.add(llms[1])
    end(first)
    outcomes = [call.result() for call in calls]
    assert len(second.requests) == num_cut > 0
    return outcomes


def stop_string_case(single):
    """A stop string over several tokens of the reply, so that some cuts fall inside it."""
    body = PLAIN | {"logit_bias": {str(i): 100 for i in single.llm.tokenizer.encode("a-b+c=d")}}
    text = single.json(TEXT, body | {"stream": False, "stream_options": None})["choices"][0]["text"]
    assert text.index(text[4:10]) == 4
    return TEXT, body | {"stop": [text[4:10]]}


def test_every_kind_of_reply_survives_a_death_at_any_token(stable, llms, single):
    penalties = {"presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.7}
    eager = {"ignore_eos": False, "logit_bias": {"1": 100}, "min_tokens": 6}
    few = {"logit_bias": {str(i): 100 for i in single.llm.tokenizer.encode("ab")}}
    function = {"name": "visit", "parameters": SCHEMA}
    cases = [
        (TEXT, PLAIN | {"n": 2, "seed": 10**30, "top_k": 10**30}),
        (TEXT, PLAIN | few | penalties),
        (TEXT, PLAIN | few | {"bad_words": ["aab"]}),
        (TEXT, PLAIN | eager),
        (CHAT, TALK | {"json_schema": SCHEMA, "logprobs": True}),
        (CHAT, TALK | {"structured_outputs": {"regex": "[éü]{5}"}}),
    ]
    tool = (CHAT, TALK | {"tools": [{"type": "function", "function": function}]})
    tool[1].update(tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    cuts = [range(0, 12, 2)] * len(cases) + [range(4, 10), range(3, 70, 11)]
    cases += [stop_string_case(single), tool]
    expected = [outcome(single, *case) for case in cases]
    assert "visit" in json.dumps(expected[-1]) and "tool_calls" in json.dumps(expected[-1][-1])

    requests = [(path, cut(body, k)) for (path, body), own in zip(cases, cuts) for k in own]
    outcomes = interrupted(stable, llms, requests, lambda replica: replica.kill())
    assert outcomes == [whole for whole, own in zip(expected, cuts) for _ in own]
    wait_until(lambda: not llms[1].status().running)
    assert_idle(llms[1])


def test_a_prompts_scores_and_the_other_apis_move_too(stable, llms, single):
    scored = PLAIN | {"echo": True, "prompt": tiny.token_ids(70), "stream": False}
    scored["stream_options"] = None
    responses = {"input": "Hi", "max_output_tokens": 16, "seed": 1, "stream": True}
    requests = [(TEXT, cut(scored, k)) for k in (0, 1, 72)]
    requests += [(TEXT, cut(scored | {"max_tokens": 0}, 1)), ("/v1/responses", cut(responses, 5))]
    requests += [("/v1/messages", cut(TALK | {"max_tokens": 12, "ignore_eos": True}, 5))]
    outcomes = interrupted(stable, llms[::-1], requests, lambda replica: replica.kill())
    assert outcomes == [outcome(single, *request) for request in requests]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("phi3-longrope", {}),
        ("qwen3-next", {}),
        ("mistral-window", {"prefill_stages": 1, "handoff_tokens": 8}),
    ],
)
def test_a_reply_moves_whatever_its_layers_remember(stable, variant_folder, name, settings):
    body = PLAIN | {"prompt": tiny.token_ids(24), "max_tokens": 30, "return_token_ids": True}
    requests = [(TEXT, cut(body, k)) for k in (3, 8, 9, 20)]
    options = {"device": "cpu", "runtime": "inline", "threads": 1, "kv_tokens": 1024}
    with (
        Coordinator(variant_folder(name), speculate="off", **options) as first,
        Coordinator(variant_folder(name), **options, **settings) as second,
        serving(first) as single,
    ):
        outcomes = interrupted(stable, (first, second), requests, lambda replica: replica.kill())
        assert outcomes == [outcome(single, TEXT, body)] * 4


@pytest.mark.parametrize("length", [16, 320])
def test_with_a_shared_store_a_moved_reply_reads_little_again(stable, model, tmp_path, length):
    options = {"device": "cpu", "threads": 1, "kv_store": tmp_path, "speculate": "off"}
    body = cut(PLAIN | {"prompt": tiny.token_ids(length)}, 5)
    with Coordinator(model, **options) as first, Coordinator(model, **options) as second:
        interrupted(stable, (first, second), [(TEXT, body)], lambda r: (first.close(), r.kill()))
        assert second.status().hit_tokens["disk"] == length


def test_a_stopped_pipeline_is_unhealthy_and_its_replies_move(stable, model, llms, single):
    def stop(replica):
        replica.check_health()
        doomed._runner.stop("Out of luck.")
        with pytest.raises(Exception, match=r"has stopped\. Out of luck"):
            replica.check_health()

    with Coordinator(model, device="cpu", threads=1, speculate="off") as doomed:
        outcomes = interrupted(stable, (doomed, llms[1]), [(TEXT, cut(PLAIN, 4))], stop)
    assert outcomes == [outcome(single, TEXT, PLAIN)]


def test_a_request_that_was_on_two_replicas_as_they_died_is_failed(stable, llms, single):
    first, front = stable.add(llms[0], is_gated=True), stable.front()
    whole = PLAIN | {"stream": False, "stream_options": None}
    guilty = stable.callers.submit(front.call, TEXT, cut(whole, 2))
    first.wait_for(1)
    first.kill()
    second = stable.add(llms[1], is_gated=True)  # until then the reply has waited
    innocent = stable.callers.submit(outcome, front, TEXT, cut(PLAIN, 2))
    second.wait_for(2)
    third = stable.add(llms[0])
    second.kill()
    assert guilty.result().status == 500 and "2 replicas died" in guilty.result().text
    assert innocent.result() == outcome(single, TEXT, PLAIN) and len(third.requests) == 1
    events = [event["message"] for event in front.json("/status")["events"]]
    assert [message.split()[1] for message in events] == ["r0", "r1"]


def test_replicas_that_leave_count_against_no_request(stable, llms, single):
    old, front = stable.add(llms[0], is_gated=True), stable.front()
    call = stable.callers.submit(outcome, front, TEXT, cut(PLAIN, 2))
    old.wait_for(1)
    left = old.leave()
    wait_until(lambda: not front.fleet.num_replicas)
    assert not left.done()  # it is the only one that can end the reply
    old.kill()  # as Serve does when the time is up
    old = stable.add(llms[0], is_gated=True)
    for end in ("leave", "leave", "kill"):
        old.wait_for(1)
        new = stable.add(llms[0], is_gated=end != "kill")
        old.leave().result(20) if end == "leave" else old.kill()
        old = new
    assert call.result() == outcome(single, TEXT, PLAIN)


def test_in_an_update_a_reply_ends_on_the_weights_that_it_began_with(
    stable, llms, single, other_model
):
    body = TALK | {"max_tokens": 12, "ignore_eos": True, "logprobs": True}
    first, front = stable.add(llms[0], is_gated=True), stable.front()
    call = stable.callers.submit(outcome, front, CHAT, cut(body, 3))
    first.wait_for(1)
    second = stable.add(llms[1], is_gated=True)
    with Coordinator(other_model, device="cpu", threads=1) as llm, serving(llm) as updated:
        new = stable.add(llm)
        first.leave().result(20)
        second.wait_for(1)
        left = second.leave()
        wait_until(lambda: front.fleet.num_replicas == 1)
        assert outcome(front, CHAT, body) == outcome(updated, CHAT, body)
        assert not left.done() and len(new.requests) == 1
        second.open_gate()
        assert call.result() == outcome(single, CHAT, body) != outcome(updated, CHAT, body)
        left.result(20)
        wait_until(lambda: len(front.fleet._members.editions) == 1)


def test_a_reply_whose_weights_have_gone_fails_rather_than_mix(stable, llms, other_model):
    first, front = stable.add(llms[0], is_gated=True), stable.front()
    call = stable.callers.submit(front.call, TEXT, cut(PLAIN, 3))
    first.wait_for(1)
    with Coordinator(other_model, device="cpu", threads=1) as llm:
        new = stable.add(llm)
        first.kill()
        assert "weights that this reply began with" in call.result().text and not new.requests


def test_an_update_to_a_smaller_context_cuts_no_reply_short(stable, model, llms, single):
    first, front = stable.add(llms[0], is_gated=True), stable.front()
    call = stable.callers.submit(outcome, front, TEXT, cut(PLAIN, 3))
    first.wait_for(1)
    with Coordinator(model, device="cpu", threads=1, context=48) as llm:
        small, second = stable.add(llm), stable.add(llms[1], is_gated=True)
        first.kill()
        wait_until(lambda: small.requests or second.held)
        left = second.leave()
        wait_until(lambda: front.fleet.num_replicas == 1)
        second.open_gate()
        assert call.result() == outcome(single, TEXT, PLAIN) and not small.requests
        left.result(20)


def test_a_reply_that_no_replica_has_room_for_says_so(stable, model, llms):
    first, front = stable.add(llms[0], is_gated=True), stable.front(Settings(recovery_wait_s=5))
    call = stable.callers.submit(front.call, TEXT, cut(PLAIN, 3))
    first.wait_for(1)
    with Coordinator(model, device="cpu", threads=1, context=42) as llm:
        stable.add(llm)
        first.kill()
        assert "with room for this reply" in call.result().text


def test_an_update_that_is_taken_back_leaves_nothing_of_its_model(stable, llms, other_model):
    stable.add(llms[0])
    front = stable.front()
    with Coordinator(other_model, device="cpu", threads=1, context=64) as llm:
        stable.add(llm).leave().result(20)
    stable.add(llms[1])
    assert front.json("/v1/models/tiny")["max_model_len"] == llms[0].context
    wait_until(lambda: len(front.fleet._members.editions) == 1)


def test_with_no_replica_nothing_waits_for_ever(stable, llms):
    only = stable.add(llms[0], is_gated=True)
    front = stable.front(Settings(recovery_wait_s=0.2))
    call = stable.callers.submit(front.call, TEXT, cut(PLAIN, 3))
    only.wait_for(1)
    only.kill()
    assert "No replica has been ready for 0.2 s" in call.result().text
    for path in (TEXT, "/tokenize"):
        assert front.call(path, {"prompt": "ok"}).status == 503
    assert front.call("/health").status == 503 and not front.json("/status")["ready"]
    assert 'stageline_replicas{model="tiny"} 0' in front.call("/metrics").text
    wait_until(lambda: not front.service._admitted)
