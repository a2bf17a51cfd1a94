"""A real Ray cluster: a head with no devices and three workers, each a host of its own."""

import shutil
import sys

import pytest

from stageline import Coordinator, __version__
from tests.support import tiny
from tests.support.checks import seeded
from tests.support.fake_hub import TOKEN, make_server, serving
from tests.support.gguf_writer import write_gguf
from tests.support.hosts import joined_hosts, need_namespaces, start_cluster
from tests.support.nodes import change_one_weight

HEAD, *WORKERS = (f"10.77.0.{i}" for i in range(1, 5))
PRELUDE = """
        import json, ray
        from stageline import Coordinator, Sampling, StagelineError
        def sample(model, **settings):
            with Coordinator(model, **settings) as llm:
                done = llm.generate(list(range(5, 90)), Sampling(max_tokens=20, seed=1, logprobs=True, ignore_eos=True))
                status = llm.status()
                stages = [{"node": s.node, "bytes": s.weight_bytes} for s in status.stages]
                prefill = {"handoffs": status.handoffs, "prefill_nodes": [s.node for s in status.prefill_stages]}
                return {"logprobs": done.logprobs, "stages": stages, "exact": status.exact, **prefill}
        def error(model, **settings):
            try:
                Coordinator(model, **settings).close()
            except StagelineError as error:
                return str(error)
"""  # noqa: E501


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    need_namespaces()
    with joined_hosts(tmp_path_factory.mktemp("cluster"), 5) as hosts:
        start_cluster(hosts[:4], "--num-cpus 0 --include-dashboard false")  # the fifth stays out
        yield hosts


def alone(path):
    with Coordinator(path, device="cpu") as llm:
        return llm.generate(list(range(5, 90)), seeded(20, 1)).logprobs


def on_disk(host, source, name):
    """Put a model on one host only. Returns the path that it has there."""
    shutil.copytree(source, host.disk / name)
    return host.disk.parents[1] / "disk" / name


def cached(host):
    """The pieces of weights in a host's cache, and when each arrived."""
    marks = (host.home / ".cache" / "stageline").glob("weights-v1/*/*-*")
    return {mark: mark.stat().st_mtime_ns for mark in marks if mark.parent.name != ".claims"}


def stageline(host, *arguments, **environment):
    return host.run(sys.executable, "-m", "stageline", *arguments, **environment)


def test_three_hosts_give_the_bits_of_one_stage_from_a_file_that_only_the_head_has(hosts, tmp_path):
    folder = tiny.make_model(tmp_path, shard_size="200KB")
    path = on_disk(hosts[0], folder, "sharded")
    script = f"""{PRELUDE}
        import os, socket
        ray.init("auto")
        socket.gethostname = socket.gethostbyname = socket.getfqdn = None
        os.chdir({str(path.parent)!r})
        settings = dict(layers=[2, 3, 2], chunk=7, link_ports=7000)  # none to spare for a store
        print(json.dumps(sample("sharded", address="auto", **settings)))
    """
    result = hosts[0].python(script)
    assert (result["logprobs"], result["exact"]) == (alone(folder), True)
    assert [stage["node"] for stage in result["stages"]] == WORKERS
    before = [cached(host) for host in hosts]
    for marks, stage in zip(before[1:], result["stages"]):
        ranges = [mark.name.split("-") for mark in marks]
        assert sum(int(stop) - int(start) for start, stop in ranges) == stage["bytes"]
    assert hosts[0].python(script)["logprobs"] == result["logprobs"]
    assert [cached(host) for host in hosts] == before and not before[0]


@pytest.mark.long
def test_a_draft_model_takes_the_spare_node_and_is_started_again_if_it_dies(hosts, tmp_path):
    folder = tiny.make_model(tmp_path)
    path = on_disk(hosts[0], folder, "drafting")
    script = f"""{PRELUDE}
        import time
        from coordinator.scheduler.budget import Budget
        Budget.decode_s = lambda *_: 1  # so that guesses are worth waiting for
        sampling = Sampling(max_tokens=20, seed=1, logprobs=True, ignore_eos=True)
        with Coordinator({str(path)!r}, address="auto", stages=2, speculate={str(path)!r}) as llm:
            (first,), replies, counts = llm.status().draft_stages, [], []
            for is_killed in (False, True):
                if is_killed:
                    llm._started.drafter.pipeline._stages[0].kill()
                    replies.append(llm.generate(list(range(5, 90)), sampling).logprobs)
                    while llm._runner._draft_model.speed() is None:
                        time.sleep(0.1)
                before = llm.status().accepted_tokens
                replies.append(llm.generate(list(range(5, 90)), sampling).logprobs)
                counts.append(llm.status().accepted_tokens - before)
            nodes = [stage.node for stage in (*llm.status().stages, first)]
        print(json.dumps([nodes, replies, counts]))
    """
    nodes, replies, counts = hosts[0].python(script)
    assert (sorted(nodes), replies) == (WORKERS, [alone(folder)] * 3)
    assert min(counts) > 0


def test_each_node_fetches_only_its_own_bytes_from_the_hub_and_only_once(hosts, tmp_path):
    folder = tiny.make_model(tmp_path / "original")
    (tmp_path / "hub" / "gated").mkdir(parents=True)
    write_gguf(folder, tmp_path / "hub" / "gated" / "m.gguf")
    script = f"""{PRELUDE}
        print(json.dumps(sample("org/gated", address="auto", layers=[2, 3, 2])))
    """
    with serving(hosts[0].inside(lambda: make_server(tmp_path / "hub", HEAD))) as hub:
        result = hosts[0].python(script, HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN)
        assert result["logprobs"] == alone(folder)
        assert [stage["node"] for stage in result["stages"]] == WORKERS
        for stage in result["stages"]:
            assert stage["bytes"] <= hub.fetched[stage["node"]] <= 1.1 * stage["bytes"]
        assert hub.fetched[HEAD] < 100_000  # the header
        hub.requests.clear()
        assert hosts[0].python(script, HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN) != {}
        assert hub.requests == ["/api/models/org/gated"]
    written = [p for p in hosts[0].home.parents[1].rglob("*") if p.is_file()]
    assert written and not [path for path in written if TOKEN.encode() in path.read_bytes()]


def test_by_default_each_node_is_measured_and_a_coordinator_can_live_in_an_actor(hosts, model):
    script = f"""{PRELUDE}
        ray.init("auto")
        @ray.remote(num_cpus=0, resources={{"node:{WORKERS[1]}": 0.01}})
        class Owner:
            def run(self):
                return sample({str(model)!r}, runtime="ray", link_security="off")
        print(json.dumps(ray.get(Owner.remote().run.remote())))
    """
    result = hosts[0].python(script)
    assert result["logprobs"] == alone(model)
    assert len(result["stages"]) > 1 and HEAD not in [stage["node"] for stage in result["stages"]]
    assert all(list((host.home / ".cache/stageline/speeds-v1").iterdir()) for host in hosts[1:4])


def test_a_prefill_side_hands_its_kv_to_two_other_hosts(hosts, model):
    sides = {"prefill_stages": 1, "prefill_nodes": WORKERS[0], "nodes": WORKERS[1:]}
    script = f"""{PRELUDE}
        print(json.dumps(sample({str(model)!r}, address="auto", layers=[3, 4], **{sides})))
    """
    result = hosts[0].python(script)
    assert (result["logprobs"], result["exact"]) == (alone(model), True)
    assert (result["handoffs"], result["prefill_nodes"]) == (1, WORKERS[:1])
    assert [stage["node"] for stage in result["stages"]] == WORKERS[1:]


@pytest.mark.long
def test_a_coordinator_in_an_actor_drains_both_sides_and_its_death_frees_the_new_stages(
    hosts, model
):
    shared, main, prefill = WORKERS
    settings = {"stages": 2, "nodes": [shared, main], "runtime": "ray"}
    settings |= {"prefill_stages": 2, "prefill_nodes": [shared, prefill]}
    script = f"""{PRELUDE}
        import time
        ray.init("auto")
        @ray.remote(num_cpus=0)
        class Owner:
            def run(self):
                self.llm, seen = Coordinator({str(model)!r}, **{settings}), []
                for call in (self.llm.drain, self.llm.restore):
                    call({shared!r})
                    sampling = Sampling(max_tokens=20, seed=1, logprobs=True, ignore_eos=True)
                    logprobs = self.llm.generate(list(range(5, 90)), sampling).logprobs
                    status = self.llm.status()
                    both = (status.stages, status.prefill_stages)
                    seen.append([logprobs, *([s.node for s in own] for own in both)])
                return seen
        def num_held():
            return sum(g["state"] != "REMOVED" for g in ray.util.placement_group_table().values())
        owner = Owner.remote()
        seen, before = ray.get(owner.run.remote()), num_held()
        ray.kill(owner)
        deadline_s = time.monotonic() + 60
        while num_held() and time.monotonic() < deadline_s:
            time.sleep(0.1)
        print(json.dumps([*seen, before, num_held()]))
    """
    drained, restored, num_held, num_left = hosts[0].python(script)
    expected = alone(model)
    assert drained == [expected, [main], [prefill]]
    assert (restored[0], restored[2]) == (expected, [shared, prefill])
    assert (num_held, num_left) == (len(restored[1]) + 2, 0)


def test_doctor_shows_every_node(hosts, model):
    path = on_disk(hosts[0], model, "shared")
    on_disk(hosts[1], model, "shared")
    result = stageline(hosts[0], "doctor", path, "--address", "auto", "--layers", "3,4")
    rows = {line.split()[0]: line for line in result.stdout.splitlines()[1:5]}
    assert result.returncode == 0 and list(rows) == [HEAD, *WORKERS], result.stderr
    assert "own copy" in rows[WORKERS[0]] and "coordinator" in rows[WORKERS[1]]
    assert all(" ms, " in row and "GiB" in row and "stageline 0." in row for row in rows.values())


@pytest.mark.long
def test_a_node_with_other_code_is_left_out_unless_it_is_needed(hosts, model):
    with hosts[3].with_other_code("step.py"):
        result = stageline(hosts[0], "run", model, "ok", "--address", "auto", "--layers", "3,4")
    (line,) = (line for line in result.stderr.splitlines() if WORKERS[2] in line)
    assert result.returncode == 0, result.stderr
    assert f"Node {WORKERS[2]} is left out: Stageline is version {__version__} with the" in line
    with hosts[3].with_other_code("kernels/cpu/csrc/attention.h"):
        result = stageline(hosts[0], "doctor", model, "--address", "auto", "--stages", "3")
    assert result.returncode == 1 and "Install the same commit" in result.stderr
    assert [address for address in WORKERS if address in result.stderr] == WORKERS[2:]


@pytest.mark.long
def test_what_cannot_be_had_is_named_and_nothing_stays_reserved(hosts, model):
    block = f"to {WORKERS[2]} ipproto tcp dport 7000-7009 blackhole"
    hosts[2].sh(f"ip rule add {block}")
    script = f"""{PRELUDE}
        import time
        ray.init("auto")
        model = {str(model)!r}
        errors = [
            error(model, device="cuda", stages=2),
            error(model, device="cuda", stages=2, wait_s=1),
            error(model, nodes="10.77.0.9"),
            error(model, nodes={WORKERS[0]!r}, memory="100KiB"),
            error(model, nodes={WORKERS[1:]!r}, link_ports="7000-7009"),
            error(model, nodes={WORKERS[0]!r}, runtime="ray", kv_store="/dev/null/kv"),
        ]
        for _ in range(600):
            states = {{group["state"] for group in ray.util.placement_group_table().values()}}
            if states <= {{"REMOVED"}} and ray.available_resources().get("CPU") == 3:
                break
            time.sleep(0.1)
        print(json.dumps([*errors, [*states - {{"REMOVED"}}], ray.available_resources().get("CPU")]))
    """  # noqa: E501
    try:
        devices, waited, unknown, memory, blocked, folder, groups, cores = hosts[0].python(script)
    finally:
        hosts[2].sh(f"ip rule del {block}")
    assert devices == waited and "2 GPUs are needed" in devices
    assert all(f"{address} has 0 of 0 free" in devices for address in WORKERS)
    assert "no node at 10.77.0.9" in unknown and WORKERS[0] in memory and "short" in memory
    assert f"{WORKERS[1]} cannot reach node {WORKERS[2]} at tcp://{WORKERS[2]}:700" in blocked
    assert f"The KV store on {WORKERS[0]}: kv_store='/dev/null/kv' cannot be used" in folder
    assert (groups, cores) == ([], 3)


@pytest.mark.parametrize(
    ("address", "environment", "fragment"),
    [
        (f"{HEAD}:1", {}, f"Cannot reach Ray's head at {HEAD}:1"),
        ("10.77.0.200:6379", {}, "Cannot reach Ray's head at 10.77.0.200:6379"),
        (f"ray://{HEAD}:10001", {}, "ray job submit"),
        ("auto", {"RAY_AUTH_TOKEN": "f" * 64}, f"{HEAD}:6379 refused this machine's token"),
    ],
)
def test_a_cluster_that_cannot_be_joined_gets_one_line(
    hosts, model, address, environment, fragment
):
    result = stageline(
        hosts[0], "run", model, "ok", "--address", address, timeout_s=40, **environment
    )
    assert result.returncode == 1 and fragment in result.stderr.splitlines()[-1], result.stderr
    assert "Traceback" not in result.stderr


def test_a_machine_outside_the_cluster_and_a_blocked_ray_port_get_one_line(hosts, model):
    result = stageline(hosts[4], "run", model, "ok", "--address", f"{HEAD}:6379", timeout_s=60)
    assert f"not a node of the Ray at {HEAD}:6379" in result.stderr
    block = f"to {WORKERS[0]} ipproto tcp dport 10002-19999 blackhole"
    hosts[0].sh(f"ip rule add {block}")
    try:
        flags = ("--address", "auto", "--nodes", WORKERS[0])
        result = stageline(hosts[0], "run", model, "ok", *flags, timeout_s=60)
    finally:
        hosts[0].sh(f"ip rule del {block}")
    assert f"Node {WORKERS[0]} cannot be reached on Ray's worker port" in result.stderr


@pytest.mark.long
def test_coordinators_that_start_at_once_all_get_going(hosts, model):
    script = f"""{PRELUDE}
        ray.init("auto")
        rival = ray.remote(num_cpus=0)(lambda: sample({str(model)!r}, nodes={WORKERS[:2]!r}, layers=[3, 4]))
        print(json.dumps(ray.get([rival.remote() for _ in range(2)])))
    """  # noqa: E501
    assert [result["logprobs"] for result in hosts[0].python(script)] == [alone(model)] * 2


def test_a_node_whose_own_copy_differs_is_sent_the_coordinators_weights(hosts, model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    change_one_weight(other)
    path = on_disk(hosts[0], model, "tuned")
    on_disk(hosts[1], other, "tuned")
    on_disk(hosts[2], model, "tuned")
    script = f"""{PRELUDE}
        import io, logging
        logging.getLogger("stageline").addHandler(logging.StreamHandler(log := io.StringIO()))
        result = sample({str(path)!r}, address="auto", nodes={WORKERS[:2]!r}, layers=[3, 4])
        print(json.dumps([result["logprobs"], log.getvalue()]))
    """
    logprobs, log = hosts[0].python(script)
    assert logprobs == alone(model) != alone(other)
    (line,) = (line for line in log.splitlines() if f"another {path}/model.safetensors" in line)
    assert WORKERS[0] in line
