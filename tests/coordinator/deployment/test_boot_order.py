"""A start finds its nodes by name, waits for them, and leaves unfit ones out. None is real."""

import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from coordinator.deployment import naming
from coordinator.deployment.provisioning import plan_on, provision
from coordinator.deployment.role import MAIN
from coordinator.deployment.wanted import Wanted
from stageline import Settings
from stages.checkpoints.formats import open_model
from stages.speed import Speed
from tests.support.checks import refused
from tests.support.upkeep import node

pytestmark = pytest.mark.quick


def site_of(*nodes):
    site = SimpleNamespace(runtime="ray", is_shared=True, nodes=[*nodes])
    site.roster = site.survey = lambda *_, **__: site.nodes
    site.measure, site.wait_for = lambda nodes, *_: nodes, lambda *_: None
    site.open = lambda *_: "a pipeline"
    return site


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    def look_up(name, port):
        if name != "one.example":
            raise socket.gaierror
        return [(0, 0, 0, "", (address, 0)) for address in ("::1", "node1")]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.fixture(scope="module")
def checkpoint(model):
    return open_model(str(model)).checkpoint


def test_a_node_goes_by_its_address_its_own_name_or_the_resolvers():
    site = site_of(node(0), node(1), node(2))
    named = Settings(nodes="node2,host0,one.example", prefill_stages=1, prefill_nodes="HOST1")
    found = naming.with_addresses(site, named)
    assert (found.nodes, found.prefill_nodes) == (("node2", "node0", "node1"), ("node1",))
    with refused("no node at other.example", "node0, node1, node2", "wait_s"):
        naming.with_addresses(site, Settings(nodes="node0,other.example"))
    site.nodes.append(replace(node(3), hostname="Host0"))
    with refused("'host0'", "node0 and node3"):
        naming.with_addresses(site, named)


def test_a_start_waits_for_the_machines_that_it_names(monkeypatch, caplog):
    site, late = site_of(node(0)), [node(2), node(1)]
    monkeypatch.setattr(naming.time, "sleep", lambda seconds: site.nodes.append(late.pop()))
    found = naming.with_addresses(site, Settings(nodes="host1,node2", wait_s=600))
    assert found.nodes == ("node1", "node2") and "for host1, node2 to join" in caplog.text
    monkeypatch.undo()
    monkeypatch.setattr(naming, "_POLL_S", 0.01)
    monkeypatch.setattr(naming, "_resolve", lambda name: set())
    with refused("no node at host3"):
        naming.with_addresses(site, Settings(nodes="host3", wait_s=0.05))


def test_stages_share_a_machine_after_a_wait_only_with_a_warning(checkpoint):
    (note,) = plan_on(site_of(node(0)), checkpoint, Settings(stages=2, wait_s=5)).notes
    assert "After wait_s=5 there are 1 of the 2 nodes" in note
    assert not plan_on(site_of(node(0), node(1)), checkpoint, Settings(stages=2, wait_s=5)).notes


def test_an_unfit_node_is_left_out_unless_the_plan_needs_it(checkpoint):
    unfit = node(1).left_out("It has other code.")
    plan = plan_on(site_of(node(0), unfit), checkpoint, Settings())
    assert plan.addresses == {"node0"}
    assert plan.notes == ("Node node1 is left out: It has other code.",)
    for other, settings in (
        (node(0), Settings(stages=2)),
        (node(0), Settings(nodes="node1")),
        (node(0, free_bytes=1 << 20), Settings()),
    ):
        with refused("Node node1: It has other code."):
            plan_on(site_of(other, unfit), checkpoint, settings)


def test_a_service_starts_again_with_its_split_whatever_the_timing(
    checkpoint, tmp_path, monkeypatch
):
    def start(slowness, cores=1, **settings):
        speeds = {"cpu": Speed(*(slowness * own for own in Speed()))}
        site = site_of(replace(node(0), speeds={"cpu": Speed()}, cores=cores))
        site.nodes.append(replace(node(1), speeds=speeds))
        settings = Settings(**{"nodes": "node0,node1", "wait_s": 600} | settings)
        plan, _ = provision(site, Wanted(checkpoint, settings), MAIN)
        return [len(layers) for _, layers in plan.split], " ".join(plan.notes)

    monkeypatch.setenv("STAGELINE_CACHE", str(tmp_path))
    (planned, _), (timed, _) = start(1), start(9, wait_s=0)
    again, note = start(9)
    assert again == planned != timed and f"would have {timed[0]},{timed[1]}" in note
    assert start(1, layers=[1, 6]) == ([1, 6], "") and start(9)[0] == [1, 6]
    (kept,) = tmp_path.glob("speeds-v1/*")
    for damaged in ("[[7], 64]", "[[8, -1], 64]", "[3, 4]", '"3,4"', "[3,"):
        kept.write_text(damaged)
        assert start(1) == (planned, "")
    assert start(9, cores=2) == (timed, "")
    start(1, layers=[1, 6], memory="12MiB,12MiB")
    assert start(1, memory="12MiB,12MiB")[0] == [1, 6]
    counts, note = start(1, memory="12MiB,12MiB", kv_tokens=8192)
    assert counts != [1, 6] and "1,6 no longer fit" in note
