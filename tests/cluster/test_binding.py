"""Real stages, bound to a mock topology in which two CPUs are a NUMA node each."""

import json
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from stageline import Coordinator, Progress
from stageline.cli.app import app
from stages import binding, numa
from stages.stage import Stage
from tests.support.checks import assert_idle, bits, greedy, refused, seeded, wait_until
from tests.support.numa import MockNode, write_topology
from tests.support.serving import KEY, serving
from tests.support.stand_ins import failing_on, start_with
from tests.support.tiny import token_ids

CPUS = sorted(os.sched_getaffinity(0))[:2]
REQUESTS = [token_ids(20 + 9 * i, i) for i in range(6)], [seeded(20, i) for i in range(6)]
pytestmark = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


@pytest.fixture(autouse=True)
def two_nodes(tmp_path, monkeypatch):
    nodes = [MockNode([[cpu]]) for cpu in CPUS]
    monkeypatch.setattr(numa, "_ROOT", write_topology(tmp_path / "root", nodes))
    for module in ("cluster.node", "cluster.inline", "coordinator.deployment.wanted"):
        monkeypatch.setattr(f"{module}.count_cores", lambda: 2)  # the two may be siblings


@pytest.fixture(scope="module")
def expected(model):
    with Coordinator(model, stages=1) as llm:
        return [*map(bits, llm.generate_batch(*REQUESTS))]


def own_policy():
    first = Path("/proc/thread-self/numa_maps").read_text().replace(" (many)", "")
    return first.split()[1]


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def test_by_default_bound_stages_load_and_run_side_by_side_in_this_process(model, expected):
    seen, both, reports = {}, threading.Barrier(2, timeout=20), set()

    class Watched(Stage):
        def __init__(self, config, *more):
            seen[config.index] = os.sched_getaffinity(0)
            both.wait()
            super().__init__(config, *more)

    class Heard(Progress):
        def loading(self, stage, loaded_bytes):
            reports.add((stage, loaded_bytes, threading.current_thread()))

    before = os.sched_getaffinity(0), threading.active_count()
    with start_with(Watched, model, progress=Heard(), chunk=7) as llm:
        status = llm.status()
        assert [*map(bits, llm.generate_batch(*REQUESTS))] == expected
        assert_idle(llm)
    assert seen == {0: {CPUS[0]}, 1: {CPUS[1]}} and (status.runtime, status.exact) == (
        "inline",
        True,
    )
    assert [(s.numa_nodes, s.threads, s.pid) for s in status.stages] == [
        ((i,), 1, os.getpid()) for i in range(2)
    ]
    assert {(s.index, s.weight_bytes, threading.current_thread()) for s in status.stages} <= reports
    assert os.sched_getaffinity(0) == before[0] and threading.active_count() <= before[1]


def test_a_slow_stage_does_not_hold_up_the_one_before_it(model):
    ahead = threading.Event()

    class Waiting(Stage):
        def compute(self, step):
            start = step.spans[0].start
            if self.is_last and start == 0 and len(step.spans[0].token_ids) == 8:
                assert ahead.wait(20)
            elif start == 8:
                ahead.set()
            return super().compute(step)

    with start_with(Waiting, model, chunk=8) as llm:
        llm.generate(token_ids(30), greedy(1))
        assert llm.status().epoch == 0


def test_an_error_on_a_stages_thread_ends_only_its_request(model, expected):
    unused = min({*range(3, 300)}.difference(*REQUESTS[0], *(ids for ids, _ in expected)))
    with start_with(failing_on(unused, 1), model) as llm:
        good = [llm.submit(*request) for request in zip(*REQUESTS)]
        with refused("Stage"):
            llm.generate([1, unused], greedy(1))
        assert [bits(future.result()) for future in good] == expected


def test_an_error_that_a_stage_cannot_report_stops_the_engine_and_leaves_no_caller_waiting(model):
    class Starved(Stage):
        def finish(self, step, lap):
            raise MemoryError

    with start_with(Starved, model) as llm, refused("The engine failed with MemoryError"):
        llm.submit([1, 2], greedy(1)).result(timeout=10)


def test_a_failed_load_stops_the_other_stage_and_leaves_no_thread(model):
    class Failing(Stage):
        def __init__(self, config, kernels, on_progress):
            while config.index == 0:
                on_progress(0)
                time.sleep(0.01)
            raise MemoryError

    with pytest.raises(MemoryError):
        start_with(Failing, model)
    assert not [t for t in threading.enumerate() if t.name.startswith("stageline-stage")]


def test_saved_prefixes_and_drafts_work_on_threads(model, expected, tmp_path):
    prompt, sampling = (each[-1] for each in REQUESTS)
    with Coordinator(model) as llm:
        assert llm.save_prefix(prompt, tmp_path / "p") == 64
    with Coordinator(model, speculate=str(model)) as llm:
        llm.load_prefix(tmp_path / "p")
        done = llm.generate(prompt, sampling)
    assert (done.cached_tokens, bits(done)) == (64, expected[-1])


@pytest.mark.parametrize(
    "settings", [{"runtime": "inline"}, {"stages": 1}, {"threads": 2}], ids=str
)
def test_settings_that_meant_one_stage_on_all_cores_still_do(model, settings):
    with Coordinator(model, **settings) as llm:
        assert [(s.numa_nodes, s.threads) for s in llm.status().stages] == [((), 2)]


def test_plan_start_up_and_status_show_the_binding(model):
    assert "cpu, 1 thread on NUMA node 1" in command("plan", model)
    stages = json.loads(command("plan", model, "--json"))["stages"]
    assert [(s["numa_nodes"], s["cpus"]) for s in stages] == [([i], [CPUS[i]]) for i in range(2)]
    assert "1 thread on NUMA node 1" in command("run", model, "ok", "--max-tokens", 1)
    with Coordinator(model) as llm, serving(llm) as server:
        assert "cpu on NUMA node 1" in command("status", server.url, "--api-key", KEY)


def test_memory_is_preferred_and_never_bound_and_new_threads_inherit_both():
    found = []

    def bind_and_look():
        held = binding.bind_thread(binding.Binding((0,), (CPUS[1], 4000)))
        child = threading.Thread(
            target=lambda: found.extend([os.sched_getaffinity(0), own_policy()])
        )
        child.start()
        child.join()
        found.append(held.cpus)
        found.append(binding.bind_thread(binding.Binding((0,), (4000,))))
        binding.bind_thread(binding.Binding((0, 70), (CPUS[1],)))  # Linux drops what it lacks
        found.extend([own_policy(), binding._set_mempolicy(binding._PREFERRED, (0,))])

    (thread := threading.Thread(target=bind_and_look)).start()
    thread.join()
    if found.pop() is False:
        pytest.skip("this system forbids memory policies")
    assert found == [{CPUS[1]}, "prefer:0", (CPUS[1],), None, "interleave:0"]
    assert own_policy() == "default"


def test_every_thread_of_a_ray_stage_is_bound_also_after_a_recovery(model, expected, shared_ray):
    def cpus_of(stage):
        threads = psutil.Process(stage.pid).threads()
        return {cpu for thread in threads for cpu in os.sched_getaffinity(thread.id)}

    with Coordinator(model, runtime="ray") as llm:
        first = llm.status().stages[0].pid
        os.kill(first, signal.SIGKILL)
        assert [*map(bits, llm.generate_batch(*REQUESTS))] == expected
        wait_until(lambda: llm.status().is_ready)
        stages = llm.status().stages
        assert stages[0].pid != first and [s.numa_nodes for s in stages] == [(0,), (1,)]
        assert [*map(cpus_of, stages)] == [{cpu} for cpu in CPUS]
