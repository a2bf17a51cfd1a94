"""A second pipeline reads the prompts, and hands their KV to the first."""

import json
import os
import signal
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from coordinator.engine.core import State
from coordinator.scheduler.request import Request
from stageline import Coordinator, Settings
from stages.kernels.cpu.pages import CpuPages
from stages.stage import Stage
from stages.state import LayerState, StateSpec
from stages.step import Addressing
from stages.store.holders import as_rows, holder_of
from stages.store.messages import Entries
from stages.store.query import Query
from stages.store.shelf import Column, Layout
from stages.store.staging import Staging
from tests.support.checks import (
    assert_idle,
    bits,
    cli,
    close_to,
    greedy,
    refused,
    seeded,
    wait_until,
)
from tests.support.stand_ins import NanFilled, draft_from, slow, start_with
from tests.support.tiny import token_ids

pytestmark = pytest.mark.quick

N = 20
REQUESTS = [(token_ids(n, n), seeded(12, n)) for n in (1, N - 1, N, N + 1, 3 * N + 1, 33, 17)]
LONG = [(token_ids(150, i), seeded(8, i)) for i in range(4)]
INLINE = {"runtime": "inline", "handoff_tokens": 1}


def alone(model, requests):
    with Coordinator(model) as llm:
        return [*map(bits, llm.generate_batch(*zip(*requests)))]


def assert_nothing_is_held(llm):
    started = llm._started
    wait_until(lambda: started.runner.ask(lambda core: started.router.is_idle).result())
    assert_idle(llm)
    for runner in started.runners:
        kv = runner.ask(lambda core: core.scheduler.kv).result()
        assert all(p.num_free == p.num_blocks for p in (kv.blocks, kv.window_blocks, kv.slots))
    if llm.status().runtime == "inline":
        stages = started.runner.deployment.pipeline._stages
        assert stages and not any(stage.store.staging.shelves for stage in stages)


@pytest.mark.parametrize(
    ("name", "prefill_stages", "stages"),
    [("gemma3", 1, 2), ("gemma4-moe", 2, 3), ("phi3-longrope", 3, 1), ("qwen3.5", 3, 2)],
)
def test_the_output_equals_one_pipelines_to_the_bit(variant_folder, name, prefill_stages, stages):
    model, steps = variant_folder(name), []
    sides = {"prefill_stages": prefill_stages, "stages": stages, "kv_tokens": 512, **INLINE}
    shape = None if stages == 1 else N
    with start_with(NanFilled, model, prefill_shape=shape, **sides) as llm:
        llm.watch_steps(steps.append)
        assert [*map(bits, llm.generate_batch(*zip(*REQUESTS)))] == alone(model, REQUESTS)
        status = llm.status()
        assert (status.handoffs, status.exact, status.epoch) == (len(REQUESTS) - 1, True, 0)
        assert len(status.prefill_stages) == prefill_stages
        if name != "phi3-longrope":  # which reads a sequence again when it crosses its switch
            assert sum(s.prompt_tokens for s in steps if s.pipeline == "main") == len(REQUESTS)
        assert_nothing_is_held(llm)


def test_the_fixtures_layers_differ_in_heads_and_head_size(variant_folder):
    with Coordinator(variant_folder("gemma4-moe")) as llm:
        spec = llm._runner.deployment.checkpoint.spec
    heads, _, sizes = zip(*(state.page_shape for _, state in spec.states))
    assert len(set(heads)) > 1 and len(set(sizes)) > 1


def test_every_padded_step_has_the_shape_and_padding_stays_out_of_the_pool(model):
    seen = []

    class Noting(Stage):
        def compute(self, step):
            if self._config.max_rows == N:
                seen.append(step.spans)
            return super().compute(step)

    with start_with(
        Noting, model, prefill_stages=1, prefill_shape=N, kv_tokens=256, **INLINE
    ) as llm:
        llm.generate_batch(*zip(*REQUESTS))
    assert {sum(len(span.token_ids) for span in spans) for spans in seen} == {N}
    assert {block for spans in seen for span in spans[1:] for block in span.blocks} == {256 // 16}


def test_short_and_cached_prompts_skip_it_and_only_what_is_missing_moves(variant_folder):
    model, prompt = variant_folder("gemma3"), token_ids(200)
    requests = [(prompt[:n], greedy(4)) for n in (20, 100, 100, 110, 200)]
    with Coordinator(model, prefill_stages=2, runtime="inline") as llm:
        results = [(llm.generate(*request), llm.status().handoffs) for request in requests]
        assert [bits(done) for done, _ in results] == alone(model, requests)
        assert [(d.cached_tokens, n) for d, n in results] == [
            (0, 0),
            (16, 1),
            (96, 1),
            (96, 1),
            (96, 2),
        ]
        assert len(llm.score(token_ids(90, 9))) == 89 and llm.status().handoffs == 2


def test_a_slot_moves_with_only_the_blocks_that_are_missing(variant_folder, monkeypatch):
    model, put, parts = variant_folder("qwen3.5"), Staging.put, []
    requests = [(token_ids(96) + token_ids(n, n), seeded(4, n)) for n in (17, 30)]
    monkeypatch.setattr(Staging, "put", lambda *part: parts.append(part) or put(*part))
    with start_with(NanFilled, model, prefill_stages=1, **INLINE) as llm:
        assert [bits(llm.generate(*request)) for request in requests] == alone(model, requests)
        assert_nothing_is_held(llm)
    moved = [0] * 7
    for _, layout, entries, _ in parts:
        for column in layout.columns:
            moved[column.state] += len(entries.keys) * (layout.transfer == 1)
    assert moved == [1, 1, 2, 1, 1, 2, 1]  # a slot, or two blocks


def test_slots_count_towards_the_staging_area(variant_folder, monkeypatch):
    model, put, counts = variant_folder("qwen3.5"), Staging.put, []
    requests = [(token_ids(9, i), greedy(2)) for i in range(12)]  # a block each

    def noting(staging, *part):
        put(staging, *part)
        counts.append(len({shelf.layout.transfer for shelf in staging.shelves}))

    monkeypatch.setattr(Staging, "put", noting)
    with Coordinator(model, prefill_stages=1, staging_tokens=96, **INLINE) as llm:
        assert [*map(bits, llm.generate_batch(*zip(*requests)))] == alone(model, requests)
        assert llm.status().handoffs == 12 and max(counts) <= 2


def test_slots_cross_real_links_in_hand_offs_drafts_and_files(
    variant_folder, shared_ray, monkeypatch, tmp_path
):
    model, prompt = variant_folder("qwen3.5"), LONG[0][0]
    with Coordinator(model, speculate="off") as llm:
        expected = llm.generate(prompt, seeded(40, 1))
        llm.save_prefix(LONG[1][0], tmp_path / "one")
    draft_from(monkeypatch, {tuple(prompt): expected.token_ids})
    with Coordinator(model, stages=2, prefill_stages=1) as llm:
        assert bits(llm.generate(prompt, seeded(40, 1))) == bits(expected)
        status = llm.status()
        assert status.handoffs == 1 and 0 < status.accepted_tokens < status.drafted_tokens
        llm.load_prefix(tmp_path / "one")
        llm.save_prefix(LONG[1][0], tmp_path / "two")
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


@pytest.mark.parametrize("other", [{"prefill_dtype": "float16"}, {"prefill_kernels": "reference"}])
def test_the_sides_may_differ_in_dtype_and_kernels(model, other):
    with Coordinator(model, prefill_stages=1, **INLINE, **other) as llm:
        done = llm.generate(LONG[0][0], greedy(1))
        assert done.logprobs == close_to(alone(model, [(LONG[0][0], greedy(1))])[0][1], 0.05)
        assert (llm.status().handoffs, llm.status().exact) == (1, False)
    with refused("exact=True"):
        Coordinator(model, prefill_stages=1, exact=True, **INLINE, **other)


def test_a_prefix_that_is_to_be_saved_is_read_on_the_prefill_side(model, tmp_path):
    with Coordinator(model, prefill_stages=1, **INLINE) as llm, Coordinator(model) as one:
        for each, name in ((llm, "two"), (one, "one")):
            each.save_prefix(LONG[0][0], tmp_path / name)
        assert llm.status().handoffs == 1
    assert (tmp_path / "two").read_bytes() == (tmp_path / "one").read_bytes()


def test_a_small_staging_area_makes_prompts_take_turns(model):
    requests = [*LONG, (token_ids(200, 7), greedy(2))]  # the last can never fit
    settings = {"staging_tokens": 160, "prefix_cache": False, "kv_tokens": 224}
    with Coordinator(model, prefill_stages=1, **settings, **INLINE) as llm:
        assert [*map(bits, llm.generate_batch(*zip(*requests)))] == alone(model, requests)
        assert llm.status().handoffs == 4
        assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("length", "priority", "staging_tokens", "num_handed"),
    [(40, 0, 1024, 2), (300, -1, 1024, 2), (300, -1, 400, 2), (40, 0, 400, 1)],
)
def test_a_short_or_urgent_prompt_overtakes_one_that_is_being_read(
    model, length, priority, staging_tokens, num_handed
):
    requests = [(token_ids(400), greedy(2)), (token_ids(length, 1), greedy(2, priority=priority))]
    first, is_sent = requests[0][0], threading.Event()

    def delay_s(index, step):
        """The first prompt crawls until the second has ended."""
        if is_first := any(s.token_ids[:8] == first[s.start :][:8] != [] for s in step.spans):
            is_sent.set()
        return 0.1 * (is_first and not second.done())

    second = Future()
    settings = {"staging_tokens": staging_tokens, "chunk": 8, **INLINE}
    with start_with(slow(delay_s), model, prefill_stages=1, **settings) as llm:
        long = llm.submit(*requests[0])
        assert is_sent.wait(20)
        second = llm.submit(*requests[1])
        ended = []
        for future in (long, second):
            future.add_done_callback(ended.append)
        assert [bits(long.result()), bits(second.result())] == alone(model, requests)
        assert ended[0] is second and llm.status().handoffs == num_handed
        assert_nothing_is_held(llm)


def test_staging_converts_what_comes_and_drops_what_is_late_or_too_much():
    states = [LayerState(0, StateSpec("kv", Addressing.BLOCKS, (2,)))]
    holder = holder_of("cpu", states, {0: CpuPages(np.zeros((8, 2), np.float32))}, (8, 0, 0), 0)
    staging, pages = Staging(holder, 4), np.arange(6, dtype=np.float16).reshape(3, 2)
    entries = Entries(0, range(3), [bytes([i + 1]) * 16 for i in range(3)])

    def put_and_ask(number):
        layout = Layout("exported", (Column(0, 0, 3, 4),), number)
        staging.put(layout, entries, [as_rows(pages)])
        answer = staging.ask(Query("cpu", "", 0, [0], [8], entries.keys, True, number))
        return answer.pages[0].view(np.float32)[answer.found[0]].tolist()

    assert [*map(put_and_ask, range(2))] == [pages.tolist(), []]
    staging.keep(1, live=[])
    assert [*map(put_and_ask, range(3))] == [[], [], pages.tolist()]
    staging.close()
    assert put_and_ask(3) == [] and not staging.shelves


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_page_that_is_damaged_as_it_waits_is_read_on_the_decode_side(
    variant_folder, monkeypatch, name
):
    model, ask, steps = variant_folder(name), Staging.ask, []

    def damaging(staging, query):
        for shelf in staging.shelves if query.wants_pages else ():
            for pages in shelf.pages.values():
                pages[-1, :8] = 0x55
        return ask(staging, query)

    monkeypatch.setattr(Staging, "ask", damaging)
    with start_with(NanFilled, model, prefill_stages=1, **INLINE) as llm:
        llm.watch_steps(steps.append)
        assert [bits(llm.generate(*LONG[0]))] == alone(model, LONG[:1])
        assert sum(s.prompt_tokens for s in steps if s.pipeline == "main") == len(LONG[0][0])
        assert llm.status().epoch == 0
        assert_nothing_is_held(llm)


def test_cancelling_at_any_point_leaks_nothing(model):
    stand_in = slow(lambda index, step: 0.002)
    with start_with(
        stand_in, model, prefill_stages=2, chunk=16, prefix_cache=False, **INLINE
    ) as llm:
        came_back = threading.Semaphore(0)
        llm.watch_steps(lambda record: came_back.release())
        for num_steps in range(12):
            while came_back.acquire(blocking=False):
                pass
            with llm.stream(*LONG[1]):
                assert all(came_back.acquire(timeout=30) for _ in range(num_steps))
        assert [*map(bits, llm.generate_batch(*zip(*LONG)))] == alone(model, LONG)
        assert_nothing_is_held(llm)


def test_kv_that_never_arrives_is_given_up_on(model, monkeypatch):
    monkeypatch.setattr(Staging, "put", lambda *_: None)
    with Coordinator(model, prefill_stages=1, stage_timeout_s=0.5, **INLINE) as llm:
        assert [bits(llm.generate(*request)) for request in LONG] == alone(model, LONG)
        assert [event.kind for event in llm.status().events] == ["link"]


def test_a_prefill_stage_that_fails_is_named_and_the_decode_side_reads_the_prompt(model):
    class Failing(Stage):
        def compute(self, step):
            if self._config.max_rows == N and self.index == 1:
                raise RuntimeError("no room")
            return super().compute(step)

    sides = {"prefill_stages": 2, "prefill_shape": N, "max_recoveries": 0, **INLINE}
    with start_with(Failing, model, **sides) as llm:
        assert [bits(llm.generate(*request)) for request in LONG] == alone(model, LONG)
        wait_until(lambda: llm.status().events)
        (event,) = llm.status().events
        assert event.message.startswith("Prefill stage 1 failed with RuntimeError: no room")
        assert (event.kind, llm.status().handoffs, llm.status().error) == ("stopped", 0, None)


def test_a_prompt_does_not_wait_for_a_prefill_side_that_went_down_as_it_set_out(model, monkeypatch):
    with Coordinator(model, prefill_stages=1, **INLINE) as llm, ThreadPoolExecutor(1) as pool:
        prefill, for_kv, is_back = llm._started.router.prefill, Request.for_kv, threading.Event()

        def go_down(request, count):
            pool.submit(prefill.renew)
            wait_until(lambda: prefill.snapshot.state is State.REPAIRING)
            return for_kv(request, count)

        monkeypatch.setattr(prefill.deployment, "reload", is_back.wait)
        monkeypatch.setattr(Request, "for_kv", go_down)
        try:
            assert [bits(llm.submit(*LONG[0]).result(60))] == alone(model, LONG[:1])
        finally:
            is_back.set()


def test_a_callback_that_is_stuck_holds_up_no_hand_off(model):
    may_return = threading.Event()
    with Coordinator(model, prefill_stages=1, **INLINE) as llm:
        llm.watch_steps(lambda record: may_return.wait())
        try:
            with llm.stream(*LONG[0]):
                wait_until(lambda: llm.status().generated_tokens)
                assert llm.status().handoffs == 1
        finally:
            may_return.set()


def test_after_a_fault_in_the_router_the_decode_side_reads_the_prompts(model, monkeypatch, caplog):
    monkeypatch.setattr("coordinator.kv_transfer.router.Router._send_notice", lambda _: 1 / 0)
    with Coordinator(model, prefill_stages=1, **INLINE) as llm:
        assert [*map(bits, llm.generate_batch(*zip(*LONG)))] == alone(model, LONG)
        assert [bits(llm.generate(*request)) for request in REQUESTS] == alone(model, REQUESTS)
        assert_idle(llm)
    assert caplog.text.count("ZeroDivisionError") == 1


def test_on_ray_a_stage_killed_on_either_side_in_mid_transfer_loses_nothing(model, shared_ray):
    stand_in, victims, chunks = slow(lambda index, step: 0.005), [], []

    def strike(record):
        """After the third of the first prompt's eight chunks."""
        if record.pipeline == "prefill" and victims:
            chunks.append(record)
            if len(chunks) % 3 == 0:
                os.kill(victims.pop(), signal.SIGKILL)

    sides = {"prefill_stages": 2, "stages": 3, "prefill_shape": N, "prefix_cache": False}
    with start_with(stand_in, model, handoff_tokens=1, **sides) as llm:
        llm.watch_steps(strike)
        expected, expected_after = alone(model, LONG), alone(model, REQUESTS)
        for count, side in enumerate(("prefill_stages", "stages"), 1):
            victims.append(getattr(llm.status(), side)[1].pid)
            assert [*map(bits, llm.generate_batch(*zip(*LONG)))] == expected
            wait_until(
                lambda n=count: llm.status().recoveries == n and llm.status().prefill_stages, 60
            )
            before = llm.status().handoffs
            assert [*map(bits, llm.generate_batch(*zip(*REQUESTS)))] == expected_after
            assert llm.status().handoffs == before + len(REQUESTS) - 1
            assert_nothing_is_held(llm)
        assert llm.status().events[0].message.startswith("Prefill stage 1")


def test_plan_shows_both_sides_and_bad_settings_are_refused(model):
    result = cli(
        "plan",
        model,
        "--memory",
        "2x1GiB",
        "--prefill-layers",
        "3,4",
        "--prefill-stages",
        2,
        "--json",
    )
    assert [s["layers"] for s in json.loads(result.stdout)["prefill"]["stages"]] == [[0, 3], [3, 7]]
    with refused("prefill_shape", "prefill_stages"):
        Settings(prefill_shape=8)
    with refused("prefill side", "layers gives 2"):
        Settings(prefill_stages=3, prefill_layers="3,4")
    with refused("Cannot split 7 layers over 9"):
        Coordinator(model, prefill_stages=9)


@pytest.mark.parametrize(("name", "found"), [("gemma3", 96), ("qwen3.5", 80)])  # at a snapshot
def test_the_prefill_side_s_hits_count_once(variant_folder, tmp_path, name, found):
    model, prompt = variant_folder(name), token_ids(200)
    requests = [(prompt[:n], greedy(1)) for n in (100, 200)]
    settings = {"prefill_stages": 1, "kv_store": tmp_path, **INLINE}
    with Coordinator(model, **settings) as llm:
        assert llm.generate(*requests[0]).cached_tokens == 0
        assert not any(llm.status().hit_tokens.values())
    with Coordinator(model, **settings) as llm:
        results = [llm.generate(*request) for request in requests]
        assert [*map(bits, results)] == alone(model, requests)
        assert [done.cached_tokens for done in results] == [found, 96]
        assert llm.status().handoffs == 2
        assert llm.status().hit_tokens == {"pool": 96, "memory": 0, "disk": found, "network": 0}
