"""Drafts under penalties, bans and grammars change how many Steps a reply takes, and no bit."""

import random
import threading
from concurrent.futures import Future
from itertools import pairwise

import psutil
import pytest

from coordinator.engine.core import EngineCore
from coordinator.frontend import draft_edits
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.speculation.drafters import NgramDrafter
from coordinator.text.constraints.scout import Scout, Way
from stageline import Coordinator, Sampling
from tests.coordinator.frontend.test_logits_processor import Trip
from tests.coordinator.text.test_grammar_processes import letters, signal_each, workers_of
from tests.support import tiny
from tests.support.checks import assert_idle, bits, greedy, seeded, wait_until
from tests.support.stand_ins import NanFilled, slow, start_with

PROMPT = tiny.token_ids(12)
KEYS = ["first_long_key", "second_long_key", "third_long_key"]
FLAGS = {"properties": {key: {"type": "boolean"} for key in KEYS}, "required": KEYS}
FLAGS |= {"type": "object", "additionalProperties": False}
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -0.5}


def fitting(schema, seed=0, **options):
    return seeded(90, seed, ignore_eos=False, json_schema=schema, top_logprobs=2, **options)


@pytest.fixture(scope="module")
def plain(model):
    with Coordinator(model, speculate="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def llm(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Budget, "learn", lambda *_: None)  # or noise decides what is worth sending
        with Coordinator(model, stages=2, runtime="inline", speculate="ngram") as llm:
            yield llm


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A tiny model's Steps are too quick for any mask to be worth the wait."""
    monkeypatch.setattr(EngineCore, "trip_s", lambda *_: 100.0)
    monkeypatch.setattr(draft_edits, "_MOST_PATIENCE_S", 20.0)


@pytest.fixture
def ways(monkeypatch):
    asked, explore = [], LogitsProcessor.explore
    monkeypatch.setattr(
        LogitsProcessor, "explore", lambda *args: asked.append(args[2]) or explore(*args)
    )
    return asked


def knowing(monkeypatch, reply, share_right):
    rng = random.Random(0)

    def guesses(self, request):
        ahead = reply[len(request.token_ids) + len(request.drafts) - request.num_prompt :]
        return [(t if rng.random() < share_right else (t + 1) % 256, 3) for t in ahead]

    monkeypatch.setattr(NgramDrafter, "__call__", guesses)


def accepted_in(llm, sampling, expected):
    before = llm.status().accepted_tokens
    done = llm.generate(PROMPT, sampling)
    assert (bits(done), done.top_logprobs) == (bits(expected), expected.top_logprobs)
    assert done.finish_reason == expected.finish_reason
    assert_idle(llm)
    return llm.status().accepted_tokens - before


def scouts_of(llm):
    return [scout for worker in workers_of(llm) for scout in worker.children()]


@pytest.mark.parametrize("share_right", [1, 0.7])
@pytest.mark.parametrize(
    "sampling",
    [
        greedy(60, **PENALTIES),
        seeded(60, 1, logit_bias={5: 3}, **PENALTIES),
        seeded(60, 2, ignore_eos=False, min_tokens=30, stop_token_ids=range(100)),
        seeded(60, 3, bad_words=["ab", "ba", "aaa"], logit_bias=dict.fromkeys(range(64, 72), 9)),
        fitting(Trip),
        fitting(Trip, 1, bad_words=["  "], **PENALTIES),
    ],
    ids=["penalties", "bias", "min_tokens", "bad_words", "schema", "all"],
)
def test_each_draft_is_sampled_after_with_its_own_edit(
    llm, plain, monkeypatch, sampling, share_right
):
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, share_right)
    least = len(expected.token_ids) // 2 if share_right == 1 else 1
    assert accepted_in(llm, sampling, expected) >= least


def test_a_number_ends_inside_a_run_of_drafts(llm, plain, monkeypatch):
    (seven,) = llm.tokenizer.encode("7")
    sampling = fitting({"type": "integer"}, logit_bias={seven: 100})
    knowing(monkeypatch, [seven] * 90, 1)
    assert accepted_in(llm, sampling, plain.generate(PROMPT, sampling)) > 12


def test_forced_tokens_are_drafts_where_the_drafter_has_none_or_is_wrong(llm, plain, monkeypatch):
    expected = plain.generate(PROMPT, fitting(FLAGS))
    num_forced = sum(len(llm.tokenizer.encode(key)) - 2 for key in KEYS)
    knowing(monkeypatch, [], 1)
    assert accepted_in(llm, fitting(FLAGS), expected) >= num_forced
    knowing(monkeypatch, llm.tokenizer.encode("~") * 90, 1)
    assert accepted_in(llm, fitting(FLAGS), expected) >= num_forced
    assert plain.status().drafted_tokens == 0 and not scouts_of(plain)


def test_a_way_is_cut_where_it_is_forbidden_and_leaves_the_reply_as_it_was(llm):
    def edit_after(text):
        new = llm._inputs.process(PROMPT, sampling).logits_processor
        new.read(PROMPT + encode(text))
        edit = new.edit()
        new.close()
        return edit

    sampling, encode = Sampling(json_object=True, **PENALTIES), llm.tokenizer.encode
    used = llm._inputs.process(PROMPT, sampling).logits_processor
    known, way = PROMPT + encode("{"), Way(encode('"'), encode('x":[}1'), 24, 100)
    moves = used.explore(known, way).result()
    assert [move.token_id for move in moves] == encode('x":[')
    texts = ['{"x', '{"x"', '{"x":', '{"x":[']
    assert used.edits_along(len(known), way.lead, moves) == [*map(edit_after, texts)]
    assert len(used.explore(known, way._replace(limit_s=0)).result()) == 1
    used.read(known + encode('"y'))
    assert used.edit() == edit_after('{"y')
    assert used.edits_along(len(known), way.lead, moves) == []
    used.close()


def test_poor_guesses_soon_get_no_edits(llm, plain, monkeypatch, ways):
    sampling = seeded(200, 1, **PENALTIES)
    expected, before = plain.generate(PROMPT, sampling), llm.status().drafted_tokens
    knowing(monkeypatch, expected.token_ids, 0)
    assert accepted_in(llm, sampling, expected) == 0
    assert 0 < sum(len(way.guesses) for way in ways) == llm.status().drafted_tokens - before < 100


def test_a_stream_whose_edits_cost_more_than_they_save_rests(llm, plain, monkeypatch, ways):
    sampling = greedy(150, **PENALTIES)
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, 0)
    monkeypatch.setattr(llm._runner._core.scheduler, "_drafting", lambda *_: [1])
    monkeypatch.setattr(EngineCore, "trip_s", lambda *_: 1e-7)
    accepted_in(llm, sampling, expected)
    assert 1 <= len(ways) <= 5


def test_nothing_is_explored_under_load(llm, monkeypatch):
    loads, running, explore = [], llm._runner._core.scheduler.running, Scout.explore
    monkeypatch.setattr(Scout, "explore", lambda *a: loads.append(len(running)) or explore(*a))
    knowing(monkeypatch, llm.tokenizer.encode("a") * 90, 1)
    samplings = [seeded(n, n, ignore_eos=False, json_schema=letters(70)) for n in (20, 20, 40)]
    llm.generate_batch([PROMPT] * 3, samplings)
    assert {*loads} == {1}


@pytest.mark.parametrize("harm", [psutil.Process.suspend, psutil.Process.kill])
def test_a_scout_that_stalls_or_dies_costs_only_drafts(llm, plain, monkeypatch, harm):
    sampling = fitting(letters(40))
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, 1)
    assert accepted_in(llm, sampling, expected)
    scouts, workers = scouts_of(llm), workers_of(llm)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(draft_edits, "_MOST_PATIENCE_S", 0.01)
            signal_each(scouts, harm)
            accepted_in(llm, sampling, expected)
    finally:
        signal_each(scouts, psutil.Process.resume)
    wait_until(lambda: accepted_in(llm, sampling, expected))
    assert scouts and workers_of(llm) == workers


def test_a_fault_in_a_drafts_edit_does_not_end_the_request(llm, plain, monkeypatch):
    expected = plain.generate(PROMPT, fitting(FLAGS))
    monkeypatch.setattr(LogitsProcessor, "edits_along", lambda *_: [][0])
    assert accepted_in(llm, fitting(FLAGS), expected) == 0


def test_masks_that_come_after_the_token_serve_the_next_step(llm, plain, monkeypatch):
    def late(self, *arguments):
        held.append((future := Future(), explore(self, *arguments).result()))
        return future

    def record(self, step):
        for future, moves in held:
            future.set_result(moves)
        held.clear()
        take(self, step)

    held, explore, take = [], Scout.explore, EngineCore.record
    sampling = fitting(letters(50), **PENALTIES)
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, 0.9)
    monkeypatch.setattr(Scout, "explore", late)
    monkeypatch.setattr(EngineCore, "record", record)
    monkeypatch.setattr(LogitsProcessor, "explore_s", 21)
    assert accepted_in(llm, sampling, expected)


def test_slots_go_back_under_a_grammar_and_closing_ends_the_scout(
    model, variant_folder, monkeypatch
):
    folder, sampling = variant_folder("qwen3.5"), fitting(letters(70), **PENALTIES)
    with Coordinator(folder, tokenizer=model, speculate="off") as llm:
        expected = llm.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, 0.85)
    threads = set(threading.enumerate())
    with start_with(NanFilled, folder, tokenizer=model, chunk=8, speculate="ngram") as llm:
        assert 0 < accepted_in(llm, sampling, expected) < llm.status().drafted_tokens
        (scout,) = scouts_of(llm)
        (thread,) = (t for t in {*threading.enumerate()} - threads if t.name == "stageline-scout")
    wait_until(lambda: not thread.is_alive() and _is_gone(scout))


def test_steps_of_drafts_follow_one_another_round_a_ring(model, plain, monkeypatch, shared_ray):
    sampling = fitting(letters(85), **PENALTIES)
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, expected.token_ids, 0.95)
    with start_with(slow(lambda index, step: 0.02), model, stages=3, speculate="ngram") as llm:
        steps = []
        llm.watch_steps(steps.append)
        assert accepted_in(llm, sampling, expected)
        pairs = pairwise(steps[1:])
        assert any(a.decode_tokens and b.sent_s < a.timings[-1][1] for a, b in pairs)


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
