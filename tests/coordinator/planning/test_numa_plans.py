"""Plans and moves on invented machines with several NUMA nodes."""

import random
from dataclasses import replace

import hypothesis
import pytest
from hypothesis import strategies as st

from cluster.pipeline import Node
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.moves import plan_move
from coordinator.deployment.wanted import split_roles
from coordinator.planning.numa import narrowed
from coordinator.planning.planner import DoesNotFitError, make_plan
from coordinator.planning.replanning import replan
from coordinator.planning.room import fits
from stageline import Settings
from stages.cards import Card
from stages.checkpoints.formats import open_model
from stages.numa import NumaNode
from tests.coordinator.planning.test_planner import GIB, LLAMA_8B, SHAPES, counts, shaped
from tests.support.world import World

pytestmark = pytest.mark.quick


def machine(name="a", cores=(32, 32), gib=None, smt=2):
    gib, numa_nodes = gib or [100] * len(cores), []
    for i, count in enumerate(cores):
        cpus = tuple(range(1000 * i, 1000 * i + smt * count))
        numa_nodes.append(NumaNode(i, cpus, count, int(gib[i] * GIB)))
    several = tuple(numa_nodes) if len(cores) > 1 else ()
    return Node(name, name, sum(cores), int(sum(gib) * GIB), numa_nodes=several)


def plan(*nodes, model=LLAMA_8B, runtime="ray", **settings):
    return make_plan(model, Settings(**settings), nodes, runtime, shares_gpus=False)


def bound(made):
    """Each stage's machine, NUMA nodes and threads."""
    placements = [slot.placement for slot in made.slots]
    found = [(p.node.id, p.binding.numa_nodes if p.binding else (), p.threads) for p in placements]
    return sorted(found)


@pytest.mark.parametrize("runtime", ["ray", "inline"])
def test_the_default_is_a_stage_on_each_numa_node(runtime):
    made = plan(machine(), runtime=runtime)
    assert bound(made) == [("a", (0,), 32), ("a", (1,), 32)] and not made.notes
    assert [slot.placement.binding.cpus for slot in made.slots] == [
        numa.cpus for numa in machine().numa_nodes
    ]


def test_a_cluster_has_a_stage_on_each_and_a_machines_stages_stay_together():
    made = plan(machine("a", [16] * 4), machine("b", [16]), machine("c", [16, 16]))
    names = "".join(slot.placement.node.id for slot in made.slots)
    assert sorted(names) == [*"aaaabcc"] and "aaaa" in names and "cc" in names


def test_layers_follow_each_nodes_cores_and_memory():
    assert counts(plan(machine(cores=(24, 8)), model=shaped(16))) == [12, 4]
    made = plan(machine(gib=(100, 6)), context=4096)
    (small,) = (i for i, s in enumerate(made.slots) if s.placement.binding.numa_nodes == (1,))
    assert counts(made)[small] < 12 and len(made.slots) == 2


def test_what_fits_only_with_memory_elsewhere_runs_with_a_note():
    made = plan(replace(machine(gib=(4, 4)), free_bytes=100 * GIB))  # the rest has no cores
    assert len(made.slots) == len(made.notes) == 2 and "other NUMA nodes" in made.notes[0]


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    st.lists(st.floats(0.1, 12), min_size=2, max_size=4), st.sampled_from(["ray", "inline"])
)
def test_whatever_fitted_the_machine_still_does(gib, runtime):
    model, node = shaped(7, head_cost=3, is_tied=True), machine(cores=[8] * len(gib), gib=gib)
    try:
        plan(replace(node, numa_nodes=()), model=model, runtime=runtime, context=2048)
    except DoesNotFitError:
        return
    made = plan(node, model=model, runtime=runtime, context=2048)
    assert fits(made.needs, made.split, 2048)
    assert sum(threads for *_, threads in bound(made)) == node.cores


@pytest.mark.parametrize(
    ("num_layers", "nodes"), [(1, [(0, 1, 2, 3)]), (2, [(0, 1), (2, 3)]), (3, [(0,), (1,), (2, 3)])]
)
def test_fewer_layers_than_nodes_leave_no_core_idle(num_layers, nodes):
    made = plan(machine(cores=[8] * 4), model=shaped(num_layers))
    assert bound(made) == [("a", own, 8 * len(own)) for own in nodes]


def test_layers_that_must_stay_together_get_the_cores_that_they_need():
    gemma = open_model(str(SHAPES / "gemma-4-e4b"), random_weights="auto").checkpoint
    made = plan(machine(cores=[16] * 8), model=gemma)
    assert counts(made) == [22, 20] and [threads for *_, threads in bound(made)] == [64, 64]


def test_more_numa_nodes_than_layers_leave_no_machine_idle():
    made = plan(*(machine(name, [16] * 4) for name in "abcd"), model=shaped(8))
    assert bound(made) == [(name, own, 32) for name in "abcd" for own in ((0, 1), (2, 3))]


@pytest.mark.parametrize("settings", [{"layers": [25, 7]}, {"memory": ["8GiB", "30GiB"]}], ids=str)
def test_lists_by_stage_mean_the_same_with_machines_to_spare(settings):
    def layout(nodes):
        made = plan(*nodes, **settings)
        return [(slot.placement.node.id, slot.pool_bytes, layers) for slot, layers in made.split]

    nodes = [*map(machine, "abc")]
    assert layout(nodes) == layout([replace(node, numa_nodes=()) for node in nodes])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"stages": 1}, [((0, 1), 64)]),
        ({"stages": 1, "runtime": "inline"}, [((), 64)]),
        ({"stages": 2}, [((0,), 32), ((1,), 32)]),
        ({"stages": 3}, [((0,), 16), ((0,), 16), ((1,), 32)]),
        ({"layers": [8] * 4}, [((0,), 16), ((0,), 16), ((1,), 16), ((1,), 16)]),
        ({"nodes": ["a", "a"]}, [((0,), 32), ((1,), 32)]),
        ({"threads": 4}, [((), 4)]),
        ({"threads": 48}, [((0, 1), 48)]),
        ({"stages": 2, "threads": 4}, [((0,), 4), ((1,), 4)]),
        ({"stages": 2, "threads": 100}, [((), 100), ((), 100)]),
        ({"memory": "40GiB"}, [((0, 1), 64)]),
        ({"goal": "latency"}, [((0, 1), 64)]),
        ({"experts_device": "cpu"}, [((0,), 32), ((1,), 32)]),
    ],
    ids=str,
)
def test_settings_keep_their_meaning(settings, expected):
    assert [each[1:] for each in bound(plan(machine(), **settings))] == expected


def test_a_quota_takes_as_few_numa_nodes_as_have_its_cores():
    node = machine(cores=[16] * 4, gib=(50, 100, 50, 100))
    assert bound(plan(replace(node, cores=24))) == [("a", (1,), 12), ("a", (3,), 12)]
    assert bound(plan(replace(node, cores=4))) == [("a", (), 4)]


def test_gpu_stages_are_as_on_any_machine():
    node = replace(machine(), gpus=(Card(0, 80 * GIB),), total_gpus=1)
    assert bound(plan(node)) == bound(plan(replace(node, numa_nodes=()))) == [("a", (), 1)]


@pytest.mark.parametrize(
    ("settings", "main", "prefill"),
    [
        ({}, [((1,), 32)], [((0,), 32)]),
        ({"stages": 2}, [((0,), 21), ((1,), 21)], [((), 21)]),
        ({"threads": 48, "prefill_threads": 16}, [((0, 1), 48)], [((), 16)]),
    ],
    ids=str,
)
def test_two_pipelines_divide_the_numa_nodes_or_else_both_use_all(
    monkeypatch, settings, main, prefill
):
    monkeypatch.setattr("coordinator.deployment.wanted.count_cores", lambda: 64)
    source = open_model(str(SHAPES / "llama-3.1-8b"), random_weights="auto")
    own = Settings(prefill_stages=1, device="cpu", **settings)
    plans = [
        make_plan(LLAMA_8B, side.settings, [narrowed(machine(), side.portion)], "ray", False)
        for side in split_roles(True, source, LLAMA_8B, own)
    ]
    assert [[each[1:] for each in bound(made)] for made in plans] == [main, prefill]


@pytest.mark.parametrize(
    ("cores", "nodes"), [([8, 8], [(0,), (1,)]), ([8] * 4, [(0, 1), (2, 3)]), ([8], [()])]
)
def test_a_spare_takes_a_lost_machines_stages_on_its_own_numa_nodes(cores, nodes):
    made = plan(machine("a"), machine("b"))
    moved = replan(made, [0, 1], [machine("c", cores)], 4, Settings())
    assert [own for name, own, _ in bound(moved) if name == "c"] == nodes
    assert moved.slots[-2:] == made.slots[2:]
    assert len(nodes) == 1 or counts(moved) == counts(made)


def test_a_spares_memory_is_counted_once():
    made = plan(machine("a"), context=256)
    with pytest.raises(DoesNotFitError):
        replan(made, [0, 1], [machine("c", gib=(5, 5))], 2, Settings())
    assert len(replan(made, [0, 1], [machine("c", gib=(2, 15))], 2, Settings()).slots) == 2


def test_stages_that_had_a_machine_each_get_one_again():
    made = plan(machine("a"), machine("b"), stages=2)
    moved = replan(made, [0, 1], [machine("c"), machine("d")], 2, Settings(stages=2))
    assert bound(moved) == [("c", (0, 1), 64), ("d", (0, 1), 64)]


def test_a_drain_and_a_restore_move_all_of_a_machines_stages():
    world, events = World(random.Random(0), 0), Events()
    world.joining_rate, world.nodes = 0, [machine("a"), machine("b")]
    made = plan(*world.nodes)
    parts = (made, world, None, events, Exactness(events))
    deployment = Deployment(world, LLAMA_8B, Settings(), *parts)
    deployment.plan = plan_move(deployment, {"a"}).new
    assert bound(deployment.plan) == bound(made)[2:]
    deployment.plan = plan_move(deployment, set()).new
    assert bound(deployment.plan) == bound(made)
    world.nodes.append(machine("c"))
    assert bound(plan_move(deployment, set(), {"b"}).new) == bound(plan(*world.nodes[::2]))
