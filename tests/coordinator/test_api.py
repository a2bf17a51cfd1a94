"""The Python API, on the inline runtime."""

import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stageline import Coordinator, Sampling
from stages.kernels import choice
from stages.kernels.cpu.library import LibraryMissingError
from tests.support import tiny
from tests.support.checks import assert_idle, bits, close_to, greedy, refused, seeded, wait_until
from tests.support.stand_ins import failing_on, slow, start_with
from tests.support.tiny import Oracle, token_ids

pytestmark = pytest.mark.quick

PROMPT = token_ids(20)
CHAT = [{"role": "user", "content": "ok"}]


@pytest.fixture(scope="module")
def llm(model):
    with Coordinator(model, stages=3, runtime="inline", chunk=8, context=256) as llm:
        yield llm


@pytest.fixture
def slow_llm(model):
    with start_with(slow(lambda index, step: 0.02), model) as llm:
        yield llm


def test_a_stream_adds_up_to_the_completion(llm):
    sampling = seeded(40, 3, top_logprobs=2)
    stream = llm.stream("ok the", sampling)
    deltas, done = list(stream), llm.generate("ok the", sampling)
    assert "".join(d.text for d in deltas) == done.text == llm.tokenizer.decode(done.token_ids)
    assert (
        [i for d in deltas for i in d.token_ids],
        [p for d in deltas for p in d.logprobs],
    ) == bits(done)
    assert [d.finish_reason for d in deltas] == [None] * 39 + ["length"]
    assert bits(stream.completion) == bits(done)
    assert list(stream) == []
    assert done.prompt_tokens == 3 and done.prefill_s > 0 and done.decode_s > 0


def test_log_probabilities_are_the_models_own_before_temperature(llm, model):
    done = llm.generate(PROMPT, greedy(6, temperature=3, seed=1, top_logprobs=4, echo=True))
    rows = Oracle(model).logprobs(PROMPT + done.token_ids)[:-1]
    targets = PROMPT[1:] + done.token_ids
    assert done.prompt_logprobs + done.logprobs == close_to(rows[range(25), targets].tolist())
    for top, row in zip(done.prompt_top_logprobs + done.top_logprobs, rows, strict=True):
        assert list(top) == row.topk(4).indices.tolist()
        assert list(top.values()) == close_to(row.topk(4).values.tolist())


def test_sampled_tokens_follow_the_models_distribution(llm, model):
    done = llm.generate_batch([[9]] * 2000, [seeded(1, seed) for seed in range(2000)])
    counts = np.bincount([d.token_ids[0] for d in done], minlength=tiny.VOCAB)
    expected = 2000 * Oracle(model).logprobs([9])[0].exp().numpy()
    assert ((counts - expected) ** 2 / expected).sum() < 420  # chi-squared, 319 degrees, p = 1e-4


def test_settings_that_switch_sampling_off(llm):
    def tokens(**options):
        return llm.generate(PROMPT, seeded(20, 5).replace(**options)).token_ids

    assert tokens(top_p=0) == tokens(top_p=1) != tokens(temperature=0)
    for options in ({"temperature": 1e-45}, {"top_k": 1}, {"top_p": 1e-9}, {"min_p": 1}):
        assert tokens(**options) == tokens(temperature=0)


def test_max_tokens_is_clamped_to_the_context(llm):
    for max_tokens in (None, 10**30):
        done = llm.generate(token_ids(250), greedy(max_tokens))
        assert (len(done.token_ids), done.finish_reason) == (6, "length")
    assert len(llm.generate(token_ids(255), greedy(9)).token_ids) == 1
    assert llm.generate(PROMPT, greedy(0)).token_ids == []
    assert (len(llm.score(token_ids(256))), llm.score([5])) == (255, [])


def test_batches_keep_their_order_and_take_arrays(llm):
    prompts = [PROMPT, np.array(PROMPT[:3]), torch.tensor(PROMPT[:9]), "ok"]
    samplings = [greedy(count) for count in (9, 1, 5, 3)]
    alone = [bits(llm.generate(*request)) for request in zip(prompts, samplings)]
    assert [*map(bits, llm.generate_batch(iter(prompts), samplings))] == alone
    assert llm.score_batch(prompts) == [*map(llm.score, prompts)]
    assert llm.generate_batch([]) == []


def test_threads_can_share_a_coordinator(llm):
    def work(seed):
        return bits(llm.generate(token_ids(1 + seed, seed), seeded(15, seed)))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(24))) == [*map(work, range(24))]


def test_the_asyncio_twins_give_the_same_results(llm):
    async def main():
        whole, (batched,), chatted, score, scores = await asyncio.gather(
            llm.agenerate(PROMPT, greedy(9)),
            llm.agenerate_batch([PROMPT], greedy(9)),
            llm.achat(CHAT, greedy(9)),
            llm.ascore(PROMPT),
            llm.ascore_batch([PROMPT]),
        )
        streamed = "".join([delta.text async for delta in llm.astream(PROMPT, greedy(9))])
        return whole.text, batched.text, streamed, chatted.text, score, *scores

    text, score = llm.generate(PROMPT, greedy(9)).text, llm.score(PROMPT)
    assert asyncio.run(main()) == (text, text, text, llm.chat(CHAT, greedy(9)).text, score, score)


def test_cancelling_a_task_frees_its_request(slow_llm):
    async def consume():
        async for _ in slow_llm.astream(PROMPT, greedy(None)):
            pass

    async def main():
        for work in (slow_llm.agenerate_batch([PROMPT] * 3, greedy(None)), consume()):
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(work, 0.1)
            assert_idle(slow_llm)

    asyncio.run(main())


def test_closing_or_dropping_a_stream_cancels_it(slow_llm):
    stream = slow_llm.stream(PROMPT, greedy(None))
    next(stream)
    assert slow_llm.status().free_kv_tokens < slow_llm.status().kv_tokens
    stream.close()
    assert (list(stream), stream.completion) == ([], None)
    assert_idle(slow_llm)
    for _ in slow_llm.stream(PROMPT, greedy(None)):
        break
    assert_idle(slow_llm)


def test_an_interrupt_during_generate_leaves_the_coordinator_usable(slow_llm, llm):
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        slow_llm.generate_batch([PROMPT] * 3, greedy(None))
    assert_idle(slow_llm)
    assert bits(slow_llm.generate(PROMPT, greedy(3))) == bits(llm.generate(PROMPT, greedy(3)))


def test_closing_fails_waiting_callers_and_later_ones(slow_llm):
    stream = slow_llm.stream(PROMPT, greedy(None))
    slow_llm.close()
    slow_llm.close()
    with refused("closed"):
        list(stream)
    with refused("closed"):
        slow_llm.generate(PROMPT)


def test_a_callback_may_close_its_coordinator(slow_llm):
    slow_llm.submit(PROMPT, greedy(10)).add_done_callback(lambda _: slow_llm.close())
    wait_until(lambda: not slow_llm._runner.thread.is_alive())
    assert "closed" in slow_llm.status().error


def test_sampling_fields_are_not_mistaken_for_template_variables(llm):
    with refused("Sampling(max_tokens=3)"):
        llm.chat(CHAT, max_tokens=3)


def test_a_coordinator_that_is_dropped_stops_but_not_under_its_stream(model):
    before = set(threading.enumerate())
    assert len(list(Coordinator(model).stream(PROMPT, greedy(30)))) == 30
    assert len(Coordinator(model).submit(PROMPT, greedy(30)).result().token_ids) == 30
    gc.collect()
    wait_until(lambda: set(threading.enumerate()) <= before)


def test_the_prefix_cache_reports_its_hits_and_changes_no_output(model):
    shared = token_ids(200)
    changed = [*shared[:100], 3, *shared[101:]]
    prompts = [shared + [7] * 9, shared + [8] * 9, shared + [8] * 9, changed, shared[:192]]
    prompts += [token_ids(500, 1), shared + [7] * 9]  # the first of these evicts everything
    with Coordinator(model, prefix_cache=False) as llm:
        cold = [llm.generate(prompt, greedy(12)) for prompt in prompts]
    with Coordinator(model, stages=3, runtime="inline", kv_tokens=512) as llm:
        warm = [llm.generate(prompt, greedy(12)) for prompt in prompts]
        assert llm.generate(shared, greedy(1, echo=True)).cached_tokens == 0
    assert [*map(bits, warm)] == [*map(bits, cold)]
    assert [done.cached_tokens for done in warm] == [0, 192, 208, 96, 176, 0, 0]
    assert not any(done.cached_tokens for done in cold)


def test_the_next_turn_continues_on_the_last_replys_kv(llm):
    first = llm.generate(token_ids(30, 77), greedy(40))
    assert llm.generate(token_ids(30, 77) + first.token_ids + [5], greedy(1)).cached_tokens == 64


def test_one_slot_and_small_chunks_complete_and_a_prompt_beyond_the_pool_is_refused(model, llm):
    with Coordinator(
        model, stages=3, runtime="inline", max_running=1, chunk=4, kv_tokens=64
    ) as small:
        done = small.generate_batch([token_ids(50)] * 2, greedy(99))
        assert [*map(bits, done)] == [bits(llm.generate(token_ids(50), greedy(14)))] * 2
        with refused("100 tokens", "kv_tokens=64"):
            small.generate(token_ids(100))


def test_a_failed_step_fails_its_requests_and_no_others(model, llm):
    with start_with(failing_on(3, 1), model, stages=3, runtime="inline", max_running=1) as faulty:
        bad, good = faulty.stream([3], greedy(5)), faulty.stream(PROMPT, greedy(5))
        with refused("Stage 1", "a poisoned token"):
            list(bad)
        assert [d.token_ids[0] for d in good] == llm.generate(PROMPT, greedy(5)).token_ids
        assert_idle(faulty)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("poison", [float("nan"), 1e30])
def test_logits_that_are_not_finite_fail_that_request_alone(model, tmp_path, kernels, poison):
    folder = tiny.copy_with(model, tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][3] = poison
    save_file(tensors, folder / "model.safetensors")
    with Coordinator(folder, kernels=kernels) as llm:
        good = llm.stream(PROMPT, greedy(5))
        with refused("not finite"):
            llm.generate([*PROMPT, 3, 9], greedy(5))
        assert [d.token_ids[0] for d in good] == Oracle(model).greedy(PROMPT, 5)[0]


def test_a_model_with_no_tokenizer_runs_on_ids(variant_folder):
    with Coordinator(variant_folder("llama")) as llm:
        done = llm.generate(PROMPT, greedy(3))
        assert (len(done.token_ids), done.text) == (3, "")
        with refused("tokenizer"):
            llm.generate("text")


@pytest.mark.parametrize(
    ("prompt", "fragments"),
    [
        ([], ["no tokens"]),
        ([5, 320], ["320", "0 to 319"]),
        ([-1], ["-1"]),
        ([1.5], ["1.5"]),
        (["a", "b"], ["'a'"]),
        (None, ["None"]),
        (b"ok", ["b'ok'"]),
        ("\ud800", ["Unicode"]),
        ([5] * 256, ["256 tokens", "context=256"]),
        ("many words " * 3_000_000, ["33,000,000 characters"]),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_prompt_is_refused_and_other_requests_go_on(llm, prompt, fragments):
    good = llm.stream(PROMPT, greedy(20))
    with refused(*fragments):
        llm.generate(prompt)
    with refused("Prompt 1", *fragments):
        llm.generate_batch([PROMPT, prompt])
    assert len(list(good)) == 20
    assert_idle(llm)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 1.5),
        ("top_k", -2),
        ("min_p", 2),
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("stop", [""]),
        ("seed", "x"),
        ("top_logprobs", 101),
    ],
)
def test_an_invalid_sampling_value_is_named(name, value):
    with refused(f"{name}={value!r}", "should"):
        Sampling(**{name: value})


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"stages": 8}, ["7 layers over 8 stages"]),
        ({"stages": 0}, ["stages=0"]),
        ({"layers": [3, 3]}, ["layers=3,3", "7"]),
        ({"layers": [7, 0]}, ["layers=7,0"]),
        ({"layers": [3, 4], "stages": 3}, ["stages=3"]),
        ({"stagse": 2}, ["'stagse'", "'stages'"]),
        ({"context": 5000}, ["context=5000", "1024"]),
        ({"kv_tokens": 10**15}, ["kv_tokens=", "or less"]),
        ({"kv_tokens": 10**400}, ["kv_tokens="]),
        ({"chat_template": "~nobody-here/t"}, ["~nobody-here/t"]),
        ({"chat_template": "User: {prompt} " * 400}, ["User: {prompt}", "no Jinja"]),
        ({"device": "tpu"}, ["device='tpu'"]),
        ({"device": "cuda:99"}, ["cuda:99", "device='cpu'"]),
        ({"quantize": "q3"}, ["'q3'", "q8_0"]),
        ({"rope_theta": 5e5}, ["rope_theta", "llama2.c"]),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(model, monkeypatch, settings, fragments):
    monkeypatch.setattr("cluster.ray_runtime.site.RaySite", None)
    with refused(*fragments):
        Coordinator(model, **settings)


def test_without_the_c_library_start_up_says_so_in_one_line(model, monkeypatch, caplog):
    def missing():
        raise LibraryMissingError("were not built")

    monkeypatch.setattr(choice, "load_library", missing)
    with Coordinator(model, device="cpu") as llm:
        assert llm.status().stages[0].kernels == "reference"
    assert len(caplog.messages) == 1 and "slow path" in caplog.text
    with refused("were not built", "C compiler"):
        Coordinator(model, exact=True)


def test_status_describes_the_split(llm):
    stages = [replace(stage, busy_s=0, hop_s=0) for stage in llm.status().stages]
    assert [stage.layers for stage in stages] == [range(2), range(2, 5), range(5, 7)]
    assert {stage.pid for stage in stages} == {os.getpid()}
