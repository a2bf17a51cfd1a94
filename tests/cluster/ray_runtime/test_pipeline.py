"""Real actors and links, on the shared Ray."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from coordinator.frontend.output_processor import Outputs
from coordinator.scheduler.budget import Budget
from stageline import Coordinator, Progress
from stages.stage import Stage
from tests.support import tiny
from tests.support.checks import assert_idle, bits, close_to, greedy, refused, seeded, wait_until
from tests.support.stand_ins import jittery, slow, start_with, tampering
from tests.support.tiny import Oracle, token_ids

pytestmark = pytest.mark.usefixtures("shared_ray")
PROMPT = token_ids(20)


@pytest.fixture(scope="module")
def alone(model):
    with Coordinator(model, prefix_cache=False) as llm:
        yield lambda prompt, sampling: bits(llm.generate(prompt, sampling))


def test_each_stage_is_a_process_in_its_own_placement_group(model, shared_ray):
    with Coordinator(model, stages=4, kernels="reference") as llm:  # also more stages than cores
        assert llm.score(PROMPT) == close_to(Oracle(model).score(PROMPT))
        pids = {stage.pid for stage in llm.status().stages}
        assert len(pids - {os.getpid()}) == 4
        groups = shared_ray.util.placement_group_table  # an earlier test's may still be going
        wait_until(lambda: [group["state"] for group in groups().values()].count("CREATED") == 4)
    wait_until(lambda: not any(map(psutil.pid_exists, pids)))


def test_a_stage_that_takes_15_s_is_not_taken_for_dead_and_the_others_idle(model, alone):
    stand_in = slow(lambda index, step: 15 * (index == 1 and step.spans[0].start == len(PROMPT)))
    with start_with(stand_in, model, stages=3, threads=2) as llm:
        stream = llm.stream(PROMPT, greedy(5))
        next(stream)
        processes = [psutil.Process(stage.pid) for stage in llm.status().stages]
        before = [sum(process.cpu_times()[:2]) for process in processes]
        list(stream)
        used = [sum(p.cpu_times()[:2]) - start for p, start in zip(processes, before)]
        assert bits(stream.completion) == alone(PROMPT, greedy(5))
        assert llm.status().epoch == 0
    assert max(used) < 0.02 * 15  # seconds of CPU, which other load does not add to


def test_many_requests_and_random_cancels_under_random_delays(model, alone):
    rng = random.Random(0)
    requests = [
        (token_ids(rng.randint(1, 40), i), seeded(12, i, top_logprobs=2)) for i in range(200)
    ]
    with start_with(jittery(), model, stages=3, chunk=8, kv_tokens=512) as llm:

        def run(index):
            """Two in three are cancelled: queued, between chunks, decoding or on the last token."""
            own = random.Random(index)
            with llm.stream(*requests[index]) as stream:
                if index % 3 == 0:
                    return list(stream) and bits(stream.completion)
                time.sleep(own.uniform(0, 0.02))
                for _ in range(own.choice([0, 0, 5, 11])):
                    next(stream)

        with ThreadPoolExecutor(60) as pool:
            survivors = list(pool.map(run, range(60)))[::3]
        assert_idle(llm)
        kept = llm.generate_batch(*zip(*requests))
    expected = [alone(*request) for request in requests]
    assert survivors == expected[:60:3]
    assert [*map(bits, kept)] == expected


def test_stages_work_at_the_same_time(model, monkeypatch):
    """Judged by the order of events, which holds however slow the machine is."""
    monkeypatch.setattr(Budget, "learn", lambda *_: None)  # or a busy machine passes for slow links
    with start_with(slow(lambda index, step: 0.05), model, stages=3, chunk=8) as llm:
        steps, in_flight = [], []  # and how many others were out, as each came back
        llm.watch_steps(steps.append)
        flights, feed = llm._runner._core.scheduler.flights, Outputs.feed
        monkeypatch.setattr(Outputs, "feed", lambda *a: (in_flight.append(len(flights)), feed(*a)))
        llm.generate(token_ids(96), greedy(1))
        assert len(steps) == 12 and min(in_flight[:-3]) >= 3
        spells = [(a.timings[2], b.timings[0]) for a in steps for b in steps]
        assert any(last[0] < first[1] and first[0] < last[1] for last, first in spells)
        del steps[:], in_flight[:]
        llm.generate_batch([[i] for i in range(12)], greedy(10))
        assert set(in_flight[5:-5]) == {3} and 12 * 10 / len(steps) > 3.5
        assert all(stage.busy_s > 0.05 * len(steps) for stage in llm.status().stages)
        assert all(stage.hop_s > 0 for stage in llm.status().stages)


@pytest.mark.parametrize("stage", [0, 2])
def test_a_step_that_is_lost_doubled_or_late_never_gives_a_wrong_token(model, alone, stage, caplog):
    # A chunk among others, a lone decode with nothing behind it, a repeat, and a swap.
    faults = {(0, 1): "drop", (1, 9): "drop", (2, 8): "double", (3, 2): "delay"}
    with start_with(tampering(stage, faults), model, stages=3, chunk=8) as llm:
        stream = llm.stream(token_ids(40), seeded(30, 1))
        streamed = [delta.token_ids[0] for delta in stream]
        assert (streamed, stream.completion.logprobs) == alone(token_ids(40), seeded(30, 1))
        assert llm.status().epoch == 4 == caplog.text.count("expected Step")
        assert_idle(llm)


def test_a_link_that_keeps_losing_steps_stops_the_pipeline(model):
    faults = {(epoch, int(epoch > 0)): "drop" for epoch in range(100)}
    with (
        start_with(tampering(0, faults), model, stages=2, chunk=8) as llm,
        refused("expected Step", "6 times in a row"),
    ):
        llm.generate(PROMPT)


def test_a_silent_link_is_noticed_and_replaced(model, alone):
    silence = {(0, sequence): "drop" for sequence in range(1000)}
    with start_with(tampering(0, silence), model, stages=2, stage_timeout_s=1.5) as llm:
        assert bits(llm.generate(PROMPT, greedy(5))) == alone(PROMPT, greedy(5))
        assert "Stage 0" in llm.status().events[0].message
        assert "network" in llm.status().events[0].message


@pytest.mark.long
def test_resources_come_back_and_the_callers_ray_stays_up(model, tmp_path, shared_ray):
    class Interrupt(Progress):
        def loading(self, stage, loaded_bytes):
            raise KeyboardInterrupt

    class Truncate(Progress):
        def placed(self, status):
            os.truncate(tmp_path / "m" / "model.safetensors", 100_000)

    class Crash(Stage):
        def __init__(self, *args):
            raise MemoryError("no room")

    def wait_for_release():
        total = shared_ray.cluster_resources()
        wait_until(lambda: shared_ray.available_resources().get("CPU") == total["CPU"])
        groups = shared_ray.util.placement_group_table
        wait_until(lambda: all(group["state"] == "REMOVED" for group in groups().values()))

    for _ in range(5):
        with Coordinator(model, stages=2) as llm:
            assert len(llm.score(PROMPT)) == 19
        wait_for_release()
    with refused("model.safetensors", "changed while it was being read"):
        Coordinator(tiny.copy_with(model, tmp_path / "m"), stages=2, progress=Truncate())
    wait_for_release()
    with refused("Stage", "MemoryError", "no room"):
        start_with(Crash, model, stages=2)
    wait_for_release()
    with pytest.raises(KeyboardInterrupt):
        Coordinator(model, stages=2, progress=Interrupt())
    wait_for_release()
    assert shared_ray.is_initialized()


def test_two_pipelines_can_share_one_ray(model, alone):
    with Coordinator(model, stages=2) as first, Coordinator(model, layers=[1, 6]) as second:
        for llm in (first, second):
            assert bits(llm.generate(PROMPT, greedy(5))) == alone(PROMPT, greedy(5))
