"""A program for test_cards.py: it plans and starts stages on a Ray whose GPUs are stand-ins."""

import sys
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.pipeline import Timeouts
from cluster.ray_runtime.nodes import list_nodes
from cluster.ray_runtime.site import RaySite
from cluster.transport.ring import Network
from coordinator.deployment.provisioning import plan_for
from coordinator.deployment.wanted import read_model
from stageline import Settings
from tests.support.checks import wait_until


def main(model, log):
    """In CUDA's order, the cards are bb22 with 20 GiB, cc33 and dd44 with 70, and a small aa11."""
    checkpoint = read_model(model, Settings())[1]
    site = RaySite(None, 2, [], Network(), uses_gpus=True)

    def contexts():
        return dict(line.split() for line in log.read_text().splitlines())

    def plan(nodes, **settings):
        made = plan_for(site, nodes, checkpoint, Settings(**settings))
        return [slot.placement for slot in made.slots]

    def start(placements):
        pipeline = site.open(placements, Timeouts(60, 60), "Stage")
        return pipeline, [(host.device, contexts()[str(host.pid)]) for host in pipeline.hosts]

    def wait_until_free(count):
        wait_until(lambda: len(list_nodes()[0].gpus) == count)

    try:
        nodes = site.survey()
        assert [card.uuid for card in nodes[0].gpus] == ["bb22", "cc33", "dd44", "aa11"]
        assert not contexts()

        # Ray would give bb22. A process of its own times each name.
        placements = plan(nodes, stages=1)
        assert sorted(contexts().values()) == ["GPU-aa11", "GPU-cc33"]
        first, places = start(placements)
        assert places == [("cuda:1", "GPU-cc33")]
        wait_until_free(3)

        # A rival with the same plan gets the twin, and the next finds none.
        second, places = start(placements)
        assert places == [("cuda:2", "GPU-dd44")]
        assert site.open(placements, Timeouts(60, 60), "Stage") is None
        wait_until_free(2)

        # The survey sees which are free, and Ray gives others only those.
        second.close()
        wait_until_free(3)
        nodes = site.survey()
        assert [card.uuid for card in nodes[0].gpus] == ["bb22", "dd44", "aa11"]

        # Two stages share a held card. One that is named is not held.
        devices = "cuda:3,cuda,cuda,cuda"
        third, places = start(plan(nodes, device=devices, layers=[1, 1, 1, 4]))
        assert [uuid for _, uuid in places] == ["GPU-aa11", "GPU-bb22", "GPU-dd44", "GPU-bb22"]
        wait_until_free(1)
        assert rays_next_card() == "3"
        first.close()
        third.close()
        wait_until_free(4)
    finally:
        site.close()


def rays_next_card():
    group = ray.util.placement_group([{"GPU": 1}])
    where = PlacementGroupSchedulingStrategy(group)
    task = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=where)(lambda: ray.get_gpu_ids())
    (selector,) = ray.get(task.remote(), timeout=60)
    ray.util.remove_placement_group(group)
    return str(selector)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
