"""Drafts change how many Steps a reply takes, and nothing else."""

import random
from collections import deque
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace

import pytest

from cluster.transport.inbox import Inbox
from coordinator.planning.needs import expert_share, guess_rates
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.request import Guesses, Order, Request
from coordinator.scheduler.speculation.drafters import Guesser, NgramDrafter
from coordinator.scheduler.speculation.policy import Speculation
from coordinator.scheduler.speculation.timing import DraftSpeed
from coordinator.scheduler.speculation.track_record import TrackRecords
from coordinator.scheduler.step_size import StepSize
from stageline import Coordinator
from stages.checkpoints.formats import open_model
from stages.step import Pick, Span, Step
from tests.support.checks import assert_idle, bits, greedy, seeded
from tests.support.stand_ins import NanFilled, draft_from, slow, start_with
from tests.support.tiny import token_ids

PROMPT = token_ids(30)
INLINE = {"stages": 3, "runtime": "inline", "speculate": "ngram"}


@pytest.fixture(scope="module")
def plain(model):
    with Coordinator(model, speculate="off") as llm:
        yield llm


def knowing(monkeypatch, replies, share_right):
    """Stand in for the n-gram drafter with one that knows what is coming, or some of it."""
    rng = random.Random(0)

    def guesses(self, request):
        reply = replies.get(tuple(request.token_ids[: request.num_prompt]), [])
        ahead = reply[len(request.token_ids) + len(request.drafts) - request.num_prompt :]
        return [(t if rng.random() < share_right else (t + 1) % 256, 3) for t in ahead]

    monkeypatch.setattr(NgramDrafter, "__call__", guesses)


def test_the_longest_and_latest_match_is_continued():
    def drafted(*token_ids):
        return list(islice(NgramDrafter()(Request([*token_ids], 99)), 4))

    assert drafted(1, 2, 3, 4) == drafted(7) == []
    assert drafted(5, 1, 2, 7, 8, 6, 1, 2, 9, 5, 1, 2) == [(7, 1), (8, 2), (6, 2), (1, 2)]
    assert drafted(0xD800, 200_000, 0xD800, 200_000) == [
        (0xD800, 0),
        (200_000, 1),
        (0xD800, 2),
        (200_000, 2),
    ]


@pytest.mark.parametrize("share_right", [1, 0.7, 0])
@pytest.mark.parametrize("sampling", [greedy(60), seeded(60, 3, top_logprobs=2)])
def test_all_some_or_no_drafts_are_accepted(model, plain, monkeypatch, share_right, sampling):
    expected = plain.generate(PROMPT, sampling)
    knowing(monkeypatch, {tuple(PROMPT): expected.token_ids}, share_right)
    monkeypatch.setattr(Budget, "learn", lambda *_: None)  # or noise may make drafts look free
    with Coordinator(model, **INLINE) as llm:
        done, status = llm.generate(PROMPT, sampling), llm.status()
        assert (bits(done), done.top_logprobs) == (bits(expected), expected.top_logprobs)
        assert status.steps == 60 - status.accepted_tokens
        assert status.accepted_tokens in {1: range(30, 60), 0.7: range(1, 55), 0: [0]}[share_right]
        assert 0 < status.drafted_tokens < (60 if share_right == 0 else 1000)  # it gives up
        again = llm.generate(PROMPT + expected.token_ids, greedy(3))  # no wrong draft was cached
        assert again.cached_tokens == 80
        assert bits(again) == bits(plain.generate(PROMPT + expected.token_ids, greedy(3)))
        assert_idle(llm)


def test_a_stop_token_or_string_inside_the_drafts_ends_the_reply_there(model, plain, monkeypatch):
    whole = plain.generate(PROMPT, greedy(40))
    knowing(monkeypatch, {tuple(PROMPT): whole.token_ids}, 1)
    words = [plain.tokenizer.decode([token_id]) for token_id in whole.token_ids]
    stops = [{"stop": word} for word in words[3:] if word.isascii() and word][:4]
    stops += [{"stop_token_ids": [token_id]} for token_id in whole.token_ids[3:7]]
    with Coordinator(model, **INLINE) as llm:
        for stop in stops:
            done, expected = (one.generate(PROMPT, greedy(40, **stop)) for one in (llm, plain))
            assert (bits(done), done.text, done.finish_reason) == (
                bits(expected),
                expected.text,
                "stop",
            )
        assert llm.status().accepted_tokens
        assert_idle(llm)


@pytest.mark.parametrize("name", ["gemma3", "phi3-longrope", "qwen3.5"])
def test_drafts_respect_windows_slots_and_the_rope_switch(variant_folder, monkeypatch, name):
    prompt = token_ids(20)
    with Coordinator(variant_folder(name), speculate="off") as llm:
        expected = llm.generate(prompt, seeded(80, 1))
    knowing(monkeypatch, {tuple(prompt): expected.token_ids}, 0.85)
    with start_with(NanFilled, variant_folder(name), kv_tokens=128, chunk=8, **INLINE) as llm:
        assert bits(llm.generate(prompt, seeded(80, 1))) == bits(expected)
        assert llm.status().accepted_tokens


def test_with_slots_a_draft_must_also_pay_for_its_snapshot_and_for_going_back():
    def count(sureness, has_slots, **rates):
        budget = Budget(StepSize(1, 0.15, 0, 0, 0)._replace(**rates), 1)
        speculation = Speculation(lambda _: [(1, sureness)] * 24, budget, has_slots)
        return len(speculation(Request([1, 2], 99, num_sent=1), 1))

    assert count(0, False) > 0 == count(0, True)
    assert count(1, True) > 0 == count(1, True, copies=0.5)
    assert count(3, True, copies=0.5) > 2


def test_there_are_no_drafts_under_load(model, plain, monkeypatch):
    prompts = [token_ids(9, i) for i in range(4)]
    expected = plain.generate_batch(prompts, greedy(20))
    knowing(monkeypatch, {tuple(p): e.token_ids for p, e in zip(prompts, expected)}, 1)
    with Coordinator(model, chunk=64, **INLINE) as llm:
        assert [*map(bits, llm.generate_batch(prompts, greedy(20)))] == [*map(bits, expected)]
        assert llm.status().drafted_tokens == 0


def test_drafts_fill_the_idle_stages_of_a_ring(model, plain, monkeypatch, shared_ray):
    expected = plain.generate(PROMPT, seeded(100, 2))
    knowing(monkeypatch, {tuple(PROMPT): expected.token_ids}, 0.9)
    with start_with(slow(lambda index, step: 0.01), model, stages=3, speculate="ngram") as llm:
        steps = []
        llm.watch_steps(steps.append)
        assert bits(llm.generate(PROMPT, seeded(100, 2))) == bits(expected)
        assert any(
            c.decode_tokens and c.sent_s < a.timings[-1][1] for a, c in zip(steps, steps[2:])
        )
        assert_idle(llm)


def test_a_real_model_copies_its_prompt_in_few_steps_by_default(real_model):
    text = (
        "The river runs past the old mill, under the stone bridge, and down to the grey sea. " * 2
    )
    with Coordinator(real_model, quantize="q8_0") as llm:
        done = llm.generate(text + "The river", greedy(30))
        assert llm.status().accepted_tokens > 15
        assert (
            llm.score(llm.tokenizer.encode(text + "The river") + done.token_ids)[-30:]
            == done.logprobs
        )


def test_a_stage_skips_a_step_that_is_recalled_and_passes_the_recall_on():
    arrived, passed = deque(), []
    links = SimpleNamespace(
        receive=arrived.popleft, has_arrived=arrived.__len__, send=passed.append
    )
    inbox, recall = Inbox(links, is_last=False), Step(0, -1, recalls=(1, 2))
    arrived += [Step(0, 0), Step(0, 1), Step(0, 2), recall, Step(0, 3)]
    seen = [(step.sequence, inbox.is_recalled(step)) for step in (inbox.take() for _ in range(4))]
    assert (seen, passed) == ([(0, False), (1, True), (2, True), (3, False)], [recall])


def test_the_cpu_kernels_break_off_a_recalled_step_and_go_on_with_the_same_bits(model):
    with Coordinator(model, speculate="off") as llm:
        stage = llm._runner.deployment.pipeline._stages[0]
        step = Step(0, 0, [Span(token_ids(256), 0, range(16))], [Pick(255, logprobs=True)])
        expected, looks = stage.compute(step).samples, []
        stage.is_recalled = lambda step: looks.append(step) or len(looks) == 2
        guessed = replace(step, is_guessed=True)
        for samples in ((), expected):
            stage.begin_epoch(0)
            done = stage.process(guessed)
            assert (done.samples, done.spans, done.fault) == (samples, (), None)
        assert len(looks) > 3  # the second one paused too


def test_stale_steps_are_skipped_round_a_ring(model, plain, monkeypatch, shared_ray):
    expected = plain.generate(PROMPT, seeded(40, 2))
    draft_from(monkeypatch, {tuple(PROMPT): expected.token_ids})
    stage_class = slow(lambda index, step: 0.03 * (index == 2))
    with start_with(stage_class, model, stages=3, speculate="ngram") as llm:
        steps = []
        llm.watch_steps(steps.append)
        assert bits(llm.generate(PROMPT, seeded(40, 2))) == bits(expected)
        assert any(s.decode_tokens and s.timings[2][1] - s.timings[2][0] < 0.03 for s in steps)
        assert_idle(llm)


def test_a_step_of_a_moe_model_costs_the_experts_that_it_touches():
    spec = open_model("configs/shapes/deepseek-v3", random_weights="q4_0").checkpoint.spec
    reading = guess_rates(spec, 1)._replace(tokens=0, pairs=0, keys=0, picks=0)
    budget = Budget(reading, 1, expert_share=expert_share(spec))
    assert budget.decode_s(1, 4, 0) / budget.decode_s(1, 1, 0) == pytest.approx(2.6, abs=0.1)

    true = Budget(reading._replace(steps=0.01, experts=0.03), 1, expert_share=1 / 32)
    for rows in [1, 2, 4, 8, 3] * 20:
        size = StepSize.of([Span([0] * rows, 0, ())], rows)
        budget.learn(size, [true.decode_s(1, rows, 0)], 0, 1)
    assert budget.decode_s(1, 16, 0) == pytest.approx(true.decode_s(1, 16, 0), rel=0.02)


class Stream:
    """One stream before Speculation, on a ring whose Steps take 1 s and 0.05 s for each row."""

    def __init__(
        self, speed, num_stages, from_text=lambda request: (), prompt=(1, 2), head_share=None
    ):
        self.now_s, self.num_stages, records = 0, num_stages, TrackRecords()
        self.request = Request([*prompt], 9999, num_sent=len(prompt) - 1)
        parts = (Guesser(from_text, records), Budget(StepSize(1, 0.05, 0, 0, 0), num_stages))
        self._speculation = Speculation(
            *parts, False, records, lambda: speed, lambda: self.now_s, head_share
        )

    def drafts(self, guesses=None, num_out=0):
        if guesses is not None:
            self.request.guesses = Guesses(len(self.request.token_ids), guesses)
        return self._speculation(self.request, self.num_stages, num_out)


def test_a_step_waits_for_quick_guesses_until_one_is_unsure_or_late():
    stream = Stream(DraftSpeed(0.1, 0.01, is_sharing=True), 1)
    assert (stream.drafts(), stream.request.order) == (None, Order(2, [], 1))
    assert (stream.drafts([(7, 3)]), stream.request.order) == (None, Order(2, [7], 1))
    assert stream.drafts([(7, 3), (8, 0), (9, 0)])[:2] == [7, 8]
    assert stream.request.order is None  # the stage needs its cores now
    assert stream.drafts([(7, 3)]) is None
    stream.now_s = stream.request.due_s
    assert stream.drafts() == [7]


def test_a_slow_drafter_is_not_waited_for_but_works_while_a_stage_is_idle():
    alone, beside = (Stream(DraftSpeed(1, 0.01, is_sharing=True), n) for n in (1, 4))
    assert (alone.drafts(), alone.request.order) == ([], None)
    assert (beside.drafts(), beside.request.order) == ([], Order(2, [], 1))
    assert (beside.drafts(num_out=3), beside.request.order) == ([], None)


def test_a_long_prompt_is_read_for_drafts_only_once_the_reply_is_long():
    stream = Stream(DraftSpeed(0.1, 0.01, is_sharing=True), 1, prompt=range(2000))
    assert (stream.drafts(), stream.request.order) == ([], None)
    stream.request.token_ids += range(200)
    stream.request.num_sent += 200
    assert stream.drafts() is None


def test_each_guess_comes_from_the_drafter_that_has_done_better_in_this_request():
    for right, wrong in ((5, 6), (6, 5)):
        stream = Stream(None, 1, from_text=lambda request: [(5, 3)])
        for _ in range(30):
            stream.drafts([(6, 2)])
            stream.request.token_ids.append(right)
            stream.request.num_sent += 1
        assert stream.drafts([(6, 2)]) == [right] != [wrong]


def test_a_head_is_asked_for_more_guesses_the_better_and_cheaper_they_are():
    def depth(share, truth):
        stream = Stream(None, 2, head_share=share)
        for _ in range(6):
            stream.drafts([(6, 2)])
            stream.request.token_ids.append(truth)
            stream.request.num_sent += 1
        return stream.request.num_guesses

    assert depth(0.02, truth=6) > depth(0.4, truth=6) > depth(0.4, truth=5) == 0 == depth(None, 6)
