"""What a stage holds in a Ray that other jobs use too. The card is a stand-in."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from ray.util.placement_group import placement_group

from cluster.pipeline import Placement
from cluster.ray_runtime import card_holds, reservation
from cluster.ray_runtime.nodes import list_nodes
from stageline import Coordinator
from stages.cards import Card
from tests.support.checks import greedy, wait_until


def test_a_gpu_stage_holds_cores_for_its_experts_until_it_is_released(shared_ray, monkeypatch):
    def free_cores():
        return shared_ray.available_resources().get("CPU", 0)

    def hold_cards(node, wanted, planned):
        return {card: (card, placement_group([{f"node:{node.address}": 0.001}]))}

    monkeypatch.setattr(reservation, "hold_cards", hold_cards)
    card, cores = Card(0), shared_ray.cluster_resources()["CPU"]
    wait_until(lambda: free_cores() == cores)
    node = replace(list_nodes()[0], gpus=(card,))
    standby, held = (reservation.Reservation(is_shared=True) for _ in range(2))
    try:
        placement = Placement(node, "cuda:0", 1, gpu_share=1, has_host_experts=True)
        ((group, _),) = standby.reserve([placement])
        held.take_over(standby)
        wait_until(lambda: free_cores() == cores - 1)
        held.release(group)
        wait_until(lambda: free_cores() == cores)
    finally:
        standby.release_all()
        held.release_all()


def wait_for_free_cores(ray, num_held=0):
    total = ray.cluster_resources()["CPU"]
    wait_until(lambda: ray.available_resources().get("CPU", 0) == total - num_held)


@pytest.mark.parametrize("must_have_cores", [False, True])
def test_cores_that_another_job_takes_first_are_shared(shared_ray, monkeypatch, must_have_cores):
    wait_for_free_cores(shared_ray)
    (node,), seen = list_nodes(), reservation.private_api.free_resources()
    rival, late = (reservation.Reservation(is_shared=True) for _ in range(2))
    monkeypatch.setattr(reservation.private_api, "free_resources", lambda: seen)
    try:
        assert rival.reserve([Placement(node, "cpu", node.cores)])
        monkeypatch.setattr(card_holds, "GROUP_WAIT_S", 1)
        assert bool(late.reserve([Placement(node, "cpu", 1)], must_have_cores)) != must_have_cores
        groups = shared_ray.util.placement_group_table
        wait_until(lambda: "PENDING" not in [group["state"] for group in groups().values()])
    finally:
        rival.release_all()
        late.release_all()


def test_a_replica_reserves_its_cores_once_the_one_before_it_has_gone(shared_ray, monkeypatch):
    monkeypatch.setattr(reservation, "is_bare_replica", lambda: True)
    wait_for_free_cores(shared_ray)
    (node,), (old, new) = list_nodes(), (reservation.Reservation(True) for _ in range(2))
    try:
        for own in (old, new):
            assert own.reserve([Placement(node, "cpu", node.cores)])
            wait_for_free_cores(shared_ray, num_held=node.cores)
        old.release_all()
        wait_for_free_cores(shared_ray)
        new.top_up()
        wait_for_free_cores(shared_ray, num_held=node.cores)
    finally:
        old.release_all()
        new.release_all()
    wait_for_free_cores(shared_ray)


def test_replicas_that_start_at_once_hold_a_core_each_until_they_die(shared_ray, model):
    """Ray Serve is a stand-in. An actor that is no replica leaves the cores to its job."""

    @shared_ray.remote(num_cpus=0)
    class Owner:
        def run(self, replica):
            if replica:
                context = SimpleNamespace(replica_id=SimpleNamespace(unique_id=replica))
                sys.modules["ray.serve"] = SimpleNamespace(get_replica_context=lambda: context)
            self.llm = Coordinator(model, runtime="ray", device="cpu", threads=1)
            return self.llm.generate([5], greedy(2)).token_ids

    def names():
        found = (name.split(" | ")[:-1] for name in shared_ray.util.list_named_actors())
        return sorted(words[1:] for words in found if model.name in words[0])

    wait_for_free_cores(shared_ray)
    owners = [Owner.remote() for _ in range(3)]
    try:
        replies = shared_ray.get([o.run.remote(name) for o, name in zip(owners, ("a", "b"))])
        wait_for_free_cores(shared_ray, num_held=2)
        assert names() == [[f"replica {r}", part] for r in "ab" for part in ("KV store", "stage 0")]
        shared_ray.kill(owners[0])
        wait_for_free_cores(shared_ray, num_held=1)
        assert replies == [shared_ray.get(owners[2].run.remote(None))] * 2
        wait_for_free_cores(shared_ray, num_held=1)
    finally:
        for owner in owners:
            shared_ray.kill(owner)
    wait_for_free_cores(shared_ray)
