"""Several fronts before the same replicas, with nothing kept between requests."""

import json

import pytest

from stageline import Coordinator
from tests.support import tiny
from tests.support.browser import Page, chromium
from tests.support.checks import assert_idle, cli, wait_until
from tests.support.fleets import CUT
from tests.support.serving import KEY
from tests.support.stand_ins import slow, start_with

pytestmark = pytest.mark.quick
TEXT = "/v1/completions"


def complete(front, prompt, key=KEY, **more):
    """The prompt with its reply, and its cached tokens."""
    body = {"prompt": prompt, "max_tokens": 20, "ignore_eos": True, "return_token_ids": True}
    done = front.json(TEXT, body | more, key)
    cached = done["usage"]["prompt_tokens_details"]["cached_tokens"]
    return prompt + done["choices"][0]["token_ids"], cached


def test_conversations_return_to_their_replicas_through_any_front(stable, llms):
    replicas, fronts = [*map(stable.add, llms)], [stable.front(), stable.front()]
    talks = [tiny.token_ids(48, seed=100) for _ in range(8)]  # a system prompt
    for turn in range(3):
        for index, talk in enumerate(talks):
            question = tiny.token_ids(30, seed=10 * index + turn)
            talks[index], cached = complete(fronts[(index + turn) % 2], talk + question)
            assert turn == 0 or cached == (len(talk) - 1) // 16 * 16
    assert min(len(own.requests) for own in replicas) >= 9


def test_a_much_busier_replica_is_passed_over_and_the_queue_is_the_whole_fleets(stable, model):
    options = {"device": "cpu", "threads": 1, "max_running": 8}
    with Coordinator(model, **options) as first, Coordinator(model, **options) as second:
        busy = stable.add(first, is_gated=True)
        front, other = stable.front(max_queue=4), stable.front(max_queue=0)
        talk, _ = complete(front, tiny.token_ids(200))
        stable.callers.submit(front.call, TEXT, {"prompt": [5], "n": 10, "priority": CUT})
        busy.wait_for(11)
        wait_until(lambda: other.fleet.num_elsewhere == 10)
        assert other.call(TEXT, {"prompt": [5]}).status == 429
        idle = stable.add(second)
        assert other.json("/status")["capacity"] == 16
        assert complete(other, talk)[1] == 0 and len(idle.requests) == 1
        busy.open_gate()


def test_a_burst_of_one_prompt_is_spread(stable, llms):
    replicas, front = [stable.add(llm, is_gated=True) for llm in llms], stable.front()
    body = {"prompt": tiny.token_ids(20), "priority": CUT, "max_tokens": 1}
    calls = [stable.callers.submit(front.json, TEXT, body) for _ in range(16)]
    wait_until(lambda: sum(len(own.settled) for own in replicas) == 16)
    assert min(len(own.requests) for own in replicas) >= 7
    wait_until(lambda: stable.load == 16)
    for replica in replicas:
        replica.open_gate()
    assert all(call.result()["choices"] for call in calls)


def test_keys_and_salts_keep_kv_apart(stable, llms):
    stable.add(llms[0])
    front, prompt = stable.front(api_keys=(KEY, "other")), tiny.token_ids(70, seed=55)
    ways = [{}, {"key": "other"}, {"cache_salt": "x" * 4096}]
    assert [complete(front, prompt, **way)[1] for way in ways * 2] == [0] * 3 + [64] * 3
    seen = front.json("/status?steps", key="other")
    assert seen["prompt_tokens"] == 140 and not (
        seen["hit_tokens"] or seen["pipelines"][0]["steps"]
    )
    assert "tier=" not in front.call("/metrics", key="other").text


@pytest.mark.parametrize("who", ["front", "client"])
def test_whoever_goes_frees_the_kv_and_a_retry_is_a_prefix_hit(stable, model, who):
    stage, options = slow(lambda *_: 0.02), {"device": "cpu", "threads": 1}
    with start_with(stage, model, **options) as a, start_with(stage, model, **options) as b:
        for llm in (a, b):
            stable.add(llm)
        front, other, prompt = stable.front(), stable.front(), tiny.token_ids(100)
        connection = front.send(TEXT, {"prompt": prompt, "max_tokens": 900, "ignore_eos": True})
        wait_until(lambda: a.status().generated_tokens + b.status().generated_tokens > 2)
        if who == "front":  # its links end with no word, as if it were killed
            front.fleet._loop.call(front.fleet._members.close)
        else:
            connection.close()
        wait_until(lambda: not a.status().running + b.status().running)
        assert a.status().generated_tokens + b.status().generated_tokens < 900
        assert_idle(a), assert_idle(b)
        assert complete(other, prompt, max_tokens=1)[1] == 96
        connection.close()


def test_a_stored_response_is_found_from_any_front_and_outlives_its_replicas(stable, llms):
    first, second = map(stable.add, llms)
    front, other = (stable.front(api_keys=(KEY, "other")) for _ in range(2))
    body = {"input": "Hello", "max_output_tokens": 4, "temperature": 0}
    opening = front.json("/v1/responses", body)
    body["previous_response_id"] = opening["id"]
    length = other.json("/v1/responses", body)["usage"]["input_tokens"]
    assert length > opening["usage"]["total_tokens"]
    assert other.call("/v1/responses", body, "other").status == 400
    first.kill()
    stable.add(llms[0])
    second.leave().result(20)
    assert other.json("/v1/responses", body)["usage"]["input_tokens"] == length


def test_a_stored_response_is_found_on_a_replica_that_has_gone_quiet(stable, llms, monkeypatch):
    stable.add(llms[0])
    front, body = stable.front(), {"input": "Hello", "max_output_tokens": 1}
    body["previous_response_id"] = front.json("/v1/responses", body)["id"]
    monkeypatch.setattr("stageline.fleet.peer._SILENT_AFTER_S", 0)
    assert front.call("/v1/responses", body).status == 200


def test_a_front_goes_on_looking_for_replicas_after_a_fault_in_ray(stable, llms, monkeypatch):
    front, find, faults = stable.front(), stable.find, [RuntimeError("No controller.")]

    async def fail_once():
        if faults:
            raise faults.pop()
        return await find()

    monkeypatch.setattr(stable, "find", fail_once)
    wait_until(lambda: not faults)
    stable.add(llms[0])
    assert front.call("/health").status == 200


def test_bad_requests_get_the_answers_of_one_server(stable, llms, single):
    stable.add(llms[0])
    front = stable.front()
    hopeless = {"prompt": "ok", "structured_outputs": {"regex": "ab"}, "bad_words": ["b"]}
    for body in ({"prompt": [5] * 2000}, {"prompt": "ok", "json_schema": {"not": {}}}, hopeless):
        ours, theirs = front.call(TEXT, body), single.call(TEXT, body)
        assert (ours.status, ours.text) == (400, theirs.text)
    assert front.json("/tokenize", {"prompt": "ok é"}) == single.json(
        "/tokenize", {"prompt": "ok é"}
    )
    refusal = front.call("/drain", {"node": "10.0.0.7"})
    assert refusal.status == 400 and "Stop Ray on that node" in refusal.text


@pytest.mark.slow
def test_the_status_the_metrics_and_the_page_show_each_replica(stable, llms, single, tmp_path):
    for llm in llms:
        stable.add(llm)
    front = stable.front(api_keys=())
    complete(front, [5], n=4)

    def names(server):
        return {
            line.split()[2] for line in server.call("/metrics").text.split("\n") if "# T" in line
        }

    complete(single, [5])
    assert names(front) == names(single) | {"stageline_replicas"}
    metrics = front.call("/metrics").text
    assert metrics.count("# TYPE stageline_running ") == 1
    assert all(f'stageline_running{{model="tiny",replica="r{i}"}}' in metrics for i in (0, 1))
    status = json.loads(front.call("/status").text)
    assert status.keys() == single.json("/status").keys() | {"replicas"}
    assert status["kv_tokens"] == 2 << 15
    assert "main pipeline of replica r1:" in cli("status", front.url).stdout
    with chromium(tmp_path) as browser:
        (page := Page(browser)).open(front.url)
        assert page.texts("#pipelines h3") == ["replica r0", "replica r1"]
        assert len(page.texts(".stage")) == 3 and "2 replicas" in page.texts("#summary")[0]
