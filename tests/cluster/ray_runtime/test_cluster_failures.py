"""One loaded pipeline on a real cluster of network namespaces, through mishap after mishap."""

import json
import re
import subprocess
import sys
import time

import pytest

from tests.support.checks import wait_until
from tests.support.hosts import joined_hosts, need_namespaces, start_cluster


class Driver:
    def __init__(self, machines, process):
        self.machines, self.process = machines, process

    def ask(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def wait_for(self, condition, timeout_s=120):
        def holds():
            time.sleep(0.1)
            self.status = self.ask("report()")
            assert self.status["outcomes"] in ([], ["same"]), self.status
            return condition(self.status)

        wait_until(holds, timeout_s)
        return self.status

    def stages(self):
        """Once it is under load."""
        return self.wait_for(lambda status: status["is_ready"] and status["num_done"])["stages"]

    def wait_for_recovery(self):
        """One more than at the last report."""
        before = self.status["recoveries"]
        self.wait_for(lambda status: status["recoveries"] > before)

    def settle(self):
        """Until the streams that were running have ended, with the right bits."""
        before = self.wait_for(lambda status: status["is_ready"])["num_done"]
        return self.wait_for(lambda status: status["num_done"] >= before + 20)["stages"]

    def assert_undisturbed(self, stages, epoch):
        now = self.settle()
        assert self.status["epoch"] == epoch
        assert all(column(now, name) == column(stages, name) for name in ("node", "pid", "layers"))

    def host_of(self, stage):
        return next(host for host in self.machines if host.address == stage["node"])


@pytest.fixture(scope="module")
def driver(tmp_path_factory, model):
    need_namespaces()
    with joined_hosts(tmp_path_factory.mktemp("failures"), 5) as machines:
        start_cluster(machines[:4], "--num-cpus 0 --include-dashboard false")
        command = machines[0].command(sys.executable, "-m", "tests.support.steady_load", model)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=machines[0].environment, **pipes) as process:
            try:
                yield Driver(machines, process)
            finally:
                machines[0].end()


def column(stages, name):
    return [stage[name] for stage in stages]


def shared_memory(host):
    """The kinds that any of its processes has open or mapped."""
    listing = host.run("sh", "-c", "ls -l /proc/*/fd; cat /proc/*/maps").stdout
    return {*re.findall(r"memfd:stageline-(\w+)", listing)}


@pytest.mark.long
def test_a_stage_that_is_stopped_and_woken_after_it_was_replaced(driver):
    before = driver.stages()
    host, pid = driver.host_of(before[1]), before[1]["pid"]
    host.sh(f"kill -STOP {pid}")
    driver.wait_for_recovery()
    host.run("kill", "-CONT", pid)
    after = driver.settle()
    assert [a["pid"] == b["pid"] for a, b in zip(after, before)] == [True, False, True]
    assert column(after, "node") == column(before, "node")
    assert driver.status["hit_tokens"]["memory"] > 0
    wait_until(lambda: host.run("kill", "-0", pid).returncode)


def test_a_drain_changes_nothing_if_a_node_cannot_store_the_layers_that_it_gains(driver, model):
    before, epoch = driver.stages(), driver.status["epoch"]
    heir, cache = driver.host_of(before[1]), ".cache/stageline"
    heir.sh(f"mount -t tmpfs none {model}")  # so it has no copy of its own
    heir.sh(f"mkdir -p {cache} && mount -t tmpfs -o size=64k none {cache}")
    driver.ask(f"begin_drain({before[2]['node']!r})")
    error = driver.ask("drain_error()")
    assert f"Stage 1 on {heir.address}" in error and "No layer has moved" in error
    driver.assert_undisturbed(before, epoch)
    # The next test's drain sends it the layers. Its stage has a claim open in the cache.
    heir.sh(f"umount --lazy {cache}")


def test_a_drained_node_gives_up_its_layers_and_takes_some_back(driver):
    before = driver.stages()
    host, hits = driver.host_of(before[2]), driver.status["hit_tokens"]["network"]
    assert shared_memory(host) == {"kv", "weights"}
    driver.ask(f"llm.drain({host.address!r})")
    after = driver.settle()
    assert driver.status["hit_tokens"]["network"] > hits  # the streams took their KV along
    wait_until(lambda: not shared_memory(host))
    assert column(after, "pid") == column(before[:2], "pid")
    assert [layer for stage in after for layer in stage["layers"]] == list(range(7))
    wait_until(lambda: host.run("kill", "-0", before[2]["pid"]).returncode)
    driver.ask(f"llm.restore({host.address!r})")
    assert host.address in column(driver.settle(), "node")


@pytest.mark.long
def test_a_link_that_is_cut_for_20_s(driver):
    before = driver.stages()
    host = driver.host_of(before[1])
    driver.ask("set_node_timeout(600)")  # a busy machine may make the cut longer
    host.plug(False)
    try:
        time.sleep(20)
        assert not driver.ask("report()")["is_ready"]
    finally:
        host.plug(True)
    assert column(driver.settle(), "pid")[::2] == column(before, "pid")[::2]


@pytest.fixture(scope="module")
def spare(driver):
    head, spare = driver.machines[0], driver.machines[4]
    spare.start_ray(f"--address {head.address}:6379", "--num-cpus 1")
    return spare


@pytest.mark.long
def test_a_spare_with_other_code_is_given_no_layers(driver, spare):
    before = driver.stages()
    with spare.with_other_code("step.py"):
        driver.ask(f"llm.drain({before[2]['node']!r})")
        assert column(driver.settle(), "node") == column(before[:2], "node")
        warning = f"Node {spare.address} is left out: Stageline is version"
        assert any(line.startswith(warning) for line in driver.ask("warnings()"))
        driver.ask(f"llm.restore({before[2]['node']!r})")
        assert sorted(column(driver.settle(), "node")) == sorted(column(before, "node"))


@pytest.mark.long
def test_streams_go_on_while_a_new_stage_loads_and_its_failure_undoes_the_drain(driver, spare):
    before, epoch = driver.stages(), driver.status["epoch"]
    old = driver.host_of(before[1])

    def drain_until_loading():
        spare.sh("rm -f loader && touch hold")
        driver.ask(f"begin_drain({old.address!r})")
        wait_until((spare.home / "loader").exists, 120)
        driver.assert_undisturbed(before, epoch)
        return int(spare.sh("cat loader && rm hold"))

    spare.sh("touch fail")
    failed = drain_until_loading()
    error = driver.ask("drain_error()")
    assert f"New stage 1 on {spare.address}" in error and "no room for the layers" in error
    driver.assert_undisturbed(before, epoch)
    wait_until(lambda: spare.run("kill", "-0", failed).returncode)

    spare.sh("rm fail")
    loaded = drain_until_loading()
    assert driver.ask("drain_error()") == ""
    assert column(driver.settle(), "pid") == [before[0]["pid"], loaded, before[2]["pid"]]
    assert driver.status["epoch"] == epoch + 1
    wait_until(lambda: old.run("kill", "-0", before[1]["pid"]).returncode)
    for call in (f"restore({old.address!r})", f"drain({spare.address!r})"):
        driver.ask(f"llm.{call}")
    driver.ask(f"llm.restore({spare.address!r})")
    assert column(driver.settle(), "node") == column(before, "node")


def test_a_node_that_is_killed_for_good_is_replaced_by_a_spare(driver, spare):
    driver.ask("keep_copies()")
    before, hits = driver.settle(), driver.status["hit_tokens"]["network"]
    driver.wait_for(lambda status: status["stored_bytes"]["memory"])
    driver.ask("set_node_timeout(0)")
    driver.host_of(before[0]).end()
    driver.wait_for_recovery()
    after = driver.settle()
    assert after[0]["node"] == spare.address and column(after, "layers") == column(before, "layers")
    assert column(after, "pid")[1:] == column(before, "pid")[1:]
    assert driver.status["hit_tokens"]["network"] > hits  # from the copy on the next node
    assert driver.status["exact"] and "move" in column(driver.status["events"][-3:], "kind")


def test_rays_drain_notice_moves_the_layers_and_doctor_says_draining(driver, model):
    head, leaving = driver.machines[0], driver.host_of(driver.stages()[2])
    recoveries, where = driver.status["recoveries"], f"--address {head.address}:6379"
    script = f"""
        import json, os, ray, time
        ray.init("auto")
        @ray.remote(num_cpus=0, resources={{"node:{leaving.address}": 0.01}})
        class Tenant:  # so that the node stays up once the stages have left
            def node(self):
                return ray.get_runtime_context().get_node_id()
        print(json.dumps(ray.get(Tenant.options(lifetime="detached").remote().node.remote())))
    """
    notice = "--reason DRAIN_NODE_REASON_PREEMPTION --reason-message spot"
    head.sh(f"ray drain-node {where} --node-id {head.python(script)} {notice}")
    driver.wait_for(lambda status: status["is_below_plan"])
    assert leaving.address not in column(driver.settle(), "node")
    assert (driver.status["recoveries"], driver.status["spares"]) == (recoveries, [])
    report = head.sh(f"stageline doctor {model} {where} --layers 7")
    (row,) = (line for line in report.splitlines() if line.startswith(leaving.address))
    assert "draining" in row and f"{leaving.address} is left out: Ray is draining it" in report


def test_the_stages_exit_and_free_their_devices_when_the_coordinator_is_killed(driver):
    stages, head = driver.stages(), driver.machines[0]
    head.sh(f"kill -9 {driver.ask('pid')}")
    for stage in stages:
        wait_until(lambda s=stage: driver.host_of(s).run("kill", "-0", s["pid"]).returncode, 60)
        wait_until(lambda s=stage: not shared_memory(driver.host_of(s)), 60)
    script = """
        import json, ray, time
        ray.init("auto")
        for _ in range(600):
            if not (states := {g["state"] for g in ray.util.placement_group_table().values()} - {"REMOVED"}):
                break
            time.sleep(0.1)
        print(json.dumps([*states]))
    """  # noqa: E501
    assert head.python(script) == []
