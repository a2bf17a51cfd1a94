"""A small model guesses for a large one. Whatever becomes of it, the reply is the same."""

import gc
import os
import random
import threading
import time
import weakref

import pytest

from cluster.ray_runtime.card_holds import RECOUNT_S
from coordinator.deployment import bring_up, drafting
from coordinator.deployment.preview import preview_plans
from coordinator.frontend.draft_model import DraftModel
from coordinator.planning.drafter import DraftPlace
from coordinator.scheduler.budget import Budget
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Request
from coordinator.scheduler.speculation.drafters import NgramDrafter
from coordinator.scheduler.speculation.follower import Follower
from coordinator.scheduler.speculation.timing import DraftSpeed
from stageline import Coordinator, Sampling, Settings
from stages.stage import Stage
from stages.step import Capacity
from tests.support.checks import bits, greedy, refused, seeded, wait_until
from tests.support.pretend import VOCAB, PretendModel, alone, assert_all_free
from tests.support.stand_ins import slow, start_with
from tests.support.tiny import make_model, token_ids

PROMPT = token_ids(30)


@pytest.fixture(scope="module")
def plain(model):
    with Coordinator(model, speculate="off", quantize="q8_0") as llm:
        yield llm


def with_its_twin(model, **settings):
    """The draft model is rounded to 8 bits, so this one is too. Its Steps are the slower."""
    stage_class = slow(lambda index, step: 0.02)
    return start_with(stage_class, model, speculate=model, quantize="q8_0", **settings)


@pytest.fixture
def no_ngrams(monkeypatch):
    monkeypatch.setattr(NgramDrafter, "__call__", lambda self, request: ())


def assert_all_were_right(llm):
    assert llm.status().accepted_tokens == llm.status().drafted_tokens > 0


@pytest.mark.parametrize("window, num_slots", [(None, 0), (20, 0), (None, 30), (20, 30)])
def test_a_follower_guesses_from_the_right_kv_however_its_tail_changes(window, num_slots):
    rng, capacity = random.Random(0), Capacity(40, 40 if window else 0, num_slots)
    kv, model = KVManager(capacity, window, 8, True), PretendModel(capacity, window)
    known = [1, 2, 3]
    for _ in range(20):  # each begins with a part of the one before, and so has hits
        known = known[: rng.randint(1, min(len(known), 60))]
        follower, new_ids = Follower(kv, Request([*known], 999)), []
        for _ in range(25):
            own = follower.own.drafts[len(new_ids) :]
            tail = own[: rng.randint(0, 4)] + [rng.randrange(VOCAB)] * (rng.random() < 0.3)
            follower.follow(new_ids, tail)
            while follower.length < len(known) + len(tail) + 2:
                assert follower.admit()
                span, picks = follower.next_span(0, 8)
                kv.note_sent()
                samples = model.compute([span], picks)
                kv.note_returned()
                follower.publish()
                for sample in samples:
                    follower.add_guess(sample.token_id, 3)
            request = Request([*known], 999, guesses=follower.guesses)
            assert request.given_after(tail)[0][0] == alone(known + tail, len(known + tail) + 1)[-1]
            new_ids = follower.own.drafts[: rng.randint(0, 3)]
            new_ids += [rng.randrange(VOCAB) for _ in range(rng.choice([0, 0, 1, 20]))]
            known = known + new_ids
        follower.release()
    assert_all_free(kv)


@pytest.mark.parametrize("threads", [None, 1])  # on the stage's cores, and on one of its own
def test_a_small_model_drafts_at_any_temperature(model, plain, no_ngrams, threads):
    class Given(Sampling):
        def uniforms(self):
            return [index * 0.37 % 1 for index in range(self.max_tokens)]

    given = Given(**seeded(40, 5).model_dump(exclude_unset=True))
    with with_its_twin(model, threads=threads) as llm:
        for sampling in (greedy(40), seeded(40, 5), given):
            before = llm.status()
            assert bits(llm.generate(PROMPT, sampling)) == bits(plain.generate(PROMPT, sampling))
            assert llm.status().accepted_tokens > before.accepted_tokens
        assert_all_were_right(llm)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "phi3-longrope"])
def test_a_model_with_slots_windows_or_a_rope_switch_drafts(variant_folder, no_ngrams, name):
    model = variant_folder(name)
    with Coordinator(model, speculate="off", quantize="q8_0") as llm:
        expected = llm.generate(PROMPT, seeded(50, 5))
    with with_its_twin(model) as llm:
        assert bits(llm.generate(PROMPT, seeded(50, 5))) == bits(expected)
        assert llm.status().accepted_tokens > 0


def test_a_small_model_drafts_for_a_request_with_penalties(model, plain):
    sampling = seeded(40, 5, presence_penalty=0.1, bad_words=["the"])
    with with_its_twin(model) as llm:
        assert bits(llm.generate(PROMPT, sampling)) == bits(plain.generate(PROMPT, sampling))
        assert llm.status().accepted_tokens > 0


@pytest.mark.parametrize("fault", ["once", "always", "hangs"])
def test_replies_go_on_when_the_small_model_fails(model, plain, monkeypatch, no_ngrams, fault):
    counts, released = [], threading.Event()

    class Failing(Stage):
        def compute(self, step):
            counts.extend(span.start for span in step.spans if span.start > 32)
            if counts and fault == "hangs":
                released.wait()
            elif counts and (fault == "always" or len(counts) == 1):
                counts.append(0)
                raise RuntimeError("by design")
            return super().compute(step)

    monkeypatch.setattr(drafting, "Stage", Failing)
    with with_its_twin(model) as llm:
        assert bits(llm.generate(PROMPT, greedy(40))) == bits(plain.generate(PROMPT, greedy(40)))
        released.set()
        status = llm.status()
        assert (status.accepted_tokens > 10) == (fault == "once")
        assert ["by design" in event.message for event in status.events] == [True] * (
            fault == "always"
        )
        wait_until(lambda: bool(llm.status().draft_stages) == (fault != "always"), timeout_s=5)


def test_a_small_model_keeps_no_request_that_has_ended(model):
    with Coordinator(model, speculate=model) as llm:
        output = llm._inputs.process(PROMPT, greedy(20))
        llm._runner.submit([output])
        output.future.result()
        request = weakref.ref(output.request)
        del output
        wait_until(lambda: gc.collect() is not None and request() is None, timeout_s=5)


def test_a_drafter_that_is_mostly_wrong_does_no_harm(model, plain, variant_folder):
    other = {"speculate": variant_folder("qwen3"), "quantize": "q8_0"}
    with start_with(slow(lambda index, step: 0.005), model, **other) as llm:
        assert bits(llm.generate(PROMPT, seeded(60, 5))) == bits(
            plain.generate(PROMPT, seeded(60, 5))
        )


def test_what_cannot_draft_is_refused(model, real_model, tmp_path):
    assert [Settings(speculate=v).speculate for v in (False, "OFF", "NGram")] == [
        "off",
        "off",
        "ngram",
    ]
    with refused("speculate", "ngram", "nowhere"):
        Coordinator(model, speculate=tmp_path / "nowhere")
    with refused("another tokenizer"):
        Coordinator(real_model, speculate=model)
    with refused("another tokenizer"):
        preview_plans(real_model, Settings(speculate=model))


@pytest.mark.quick
def test_a_draft_device_that_is_not_there_is_refused_by_a_plan_too(model):
    own = {"speculate": model, "draft_device": "cuda:99"}
    with refused("draft_device='cuda:99'"):
        Coordinator(model, **own)
    with refused("draft_device='cuda:99'"):
        preview_plans(str(model), Settings(**own))


@pytest.mark.parametrize(
    "sizes", [{"vocab_size": 64}, {"vocab_size": 1024}, {"max_position_embeddings": 40}]
)
def test_a_small_model_may_have_another_vocabulary_size_or_less_context(
    model, plain, tmp_path, sizes
):
    samplings = [greedy(20), seeded(20, 5, top_k=100), seeded(20, 6, presence_penalty=0.1)]
    own = {"speculate": make_model(tmp_path, **sizes), "quantize": "q8_0"}
    with start_with(slow(lambda index, step: 0.01), model, **own) as llm:
        for prompt, sampling in zip((PROMPT, PROMPT, token_ids(50)), samplings):
            assert bits(llm.generate(prompt, sampling)) == bits(plain.generate(prompt, sampling))
        assert not llm.status().events


@pytest.mark.quick
def test_no_step_waits_past_its_time_for_guesses_that_never_come(model, plain, monkeypatch):
    """With edits the policy is asked twice in a turn, which must not put the time off."""
    monkeypatch.setattr(DraftModel, "follow", lambda *_: None)
    monkeypatch.setattr(DraftModel, "speed", lambda _: DraftSpeed(0.001, 0, is_sharing=False))
    monkeypatch.setattr(Budget, "decode_s", lambda *_: 1000)
    sampling = seeded(4, 5, presence_penalty=0.1)
    with Coordinator(model, speculate=model, quantize="q8_0") as llm:
        output = llm._inputs.process(PROMPT, sampling)
        llm._runner.submit([output])
        assert bits(output.future.result(timeout=10)) == bits(plain.generate(PROMPT, sampling))


def test_a_small_model_on_a_stages_node_holds_none_of_its_cores(model, shared_ray, monkeypatch):
    seen, provision = [], bring_up.provision

    def note(site, wanted, role):
        time.sleep(RECOUNT_S)
        seen.append([(node.cores, node.is_busy) for node in site.survey()])
        return provision(site, wanted, role)

    monkeypatch.setattr(bring_up, "provision", note)
    with Coordinator(model, runtime="ray", speculate=model, draft_threads=1) as llm:
        assert llm.status().draft_stages[0].pid != os.getpid()
    for_small, for_main = seen
    assert for_main == for_small


@pytest.mark.quick
def test_a_small_model_whose_kv_does_not_fit_takes_less(model, plain, monkeypatch):
    place = DraftPlace(None, "cpu", 1, False, kv_tokens=1 << 40)
    monkeypatch.setattr(drafting, "place_drafter", lambda *_: place)
    with with_its_twin(model) as llm:
        assert bits(llm.generate(PROMPT, greedy(10))) == bits(plain.generate(PROMPT, greedy(10)))
