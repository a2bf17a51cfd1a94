"""Where layers go when a node does not come back. The machines are simulated."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from cluster.pipeline import Node
from coordinator.deployment.moves import plan_move
from coordinator.deployment.role import MAIN, PREFILL
from coordinator.engine.core import EngineCore
from coordinator.planning.needs import Needs
from coordinator.planning.planner import DoesNotFitError, make_plan
from coordinator.planning.replanning import replan
from stageline import Coordinator, Settings
from stages.cards import Card
from stages.checkpoints.formats import open_model
from stages.kernels.cpu.kernels import CpuKernels
from stages.stage import Stage, StageConfig
from stages.step import Capacity, Pick, Span, Step
from stages.tensors.tensor import Tensor
from tests.coordinator.planning.test_planner import SHAPES
from tests.support.checks import refused
from tests.support.simulation import is_serving, start_in
from tests.support.tiny import copy_with
from tests.support.world import World

pytestmark = pytest.mark.quick

MIB = 1 << 20


@pytest.fixture(scope="module")
def checkpoint(model):
    return open_model(str(model)).checkpoint


def start(checkpoint, free_bytes, side=MAIN, beside=None, **settings):
    world = World(random.Random(0), 0)
    world.joining_rate = 0
    world.nodes = [Node(f"id{i}", f"node{i}", 1, free_bytes, instructions="AVX2") for i in range(2)]
    settings = Settings(stages=2, chunk=8, max_running=4, **settings)
    return world, start_in(world, checkpoint, settings, side, beside)


def lose(world, runner, node_id):
    world.gone.add(node_id)
    runner.tell(EngineCore.renew)
    served = runner.when_serving()
    while not served.done():
        runner.turn()
    return [event.kind for event in runner.deployment.events.latest]


def join_after(world, runner, when_s, node):
    def pause(seconds):
        World.sleep(world, seconds)
        world.nodes[2:] = [node] * (world.now_s > when_s)

    world.sleep = pause


def test_survivors_take_the_layers_and_kv_shrinks_to_what_fits(checkpoint):
    world, runner = start(checkpoint, 204 * MIB, kv_tokens=2048, context=256)
    survivor = world.stages[1]
    assert lose(world, runner, "id0") == ["move"]
    assert world.stages == [survivor] and survivor.config.layers == range(7)
    assert 256 <= runner.snapshot.kv_tokens < 2048


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape") / "m"
    copy_with(SHAPES / "glm-4.5", folder, num_hidden_layers=8, num_nextn_predict_layers=1)
    return open_model(str(folder), random_weights="auto").mtp.checkpoint


def between(with_head):
    return int(sum(Needs(c).weight_bytes[0, -1] for c in (with_head, with_head.without_mtp())) / 2)


@pytest.mark.parametrize(
    ("role", "speculate", "may_drop"),
    [(MAIN, None, True), (MAIN, "mtp", False), (PREFILL, "off", False)],
    ids=["default", "asked for", "prefill"],
)
def test_survivors_without_room_for_a_head_go_on_without_it(with_head, role, speculate, may_drop):
    world, runner = start(with_head, between(with_head), role, context=64, speculate=speculate)
    join_after(world, runner, 30, Node("id2", "node2", 1, 1 << 40, instructions="AVX2"))
    assert lose(world, runner, "id0") == (["move"] if may_drop else ["waiting", "move"])
    assert (world.stages[-1].config.checkpoint.spec.mtp is None) == may_drop
    assert ("multi-token head" in runner.deployment.events.latest[-1].message) == may_drop


def test_a_head_is_dropped_before_cpus_must_help_and_kept_where_there_is_room(with_head):
    settings = Settings(context=64, chunk=8, max_running=4, stages=2)
    for size, is_kept in ((between(with_head), False), (1 << 40, True)):
        gpus = [Node(f"id{i}", f"node{i}", 8, 1 << 40, (Card(0, size),), 1) for i in range(2)]
        plan = make_plan(with_head, settings, gpus, "ray", shares_gpus=False)
        spare = replace(gpus[0], gpus=(), total_gpus=0)
        moved = replan(plan, [0], [spare], 2, settings, may_drop_mtp=True)
        assert (moved.has_mtp, [slot.kind for slot in moved.slots]) == (is_kept, ["cuda"])


def test_what_does_not_fit_waits_for_a_node_and_then_fails_with_the_reason(checkpoint):
    world, runner = start(checkpoint, 201 * MIB, context=64, recovery_wait_s=100)
    assert lose(world, runner, "id1") == ["waiting", "stopped"] and 100 <= world.now_s < 110
    with refused("Without node1", "the model needs", "recovery_wait_s=100"):
        runner.submit([])


def test_a_deployment_says_that_it_awaits_a_node_until_one_joins(checkpoint):
    world, runner = start(checkpoint, 201 * MIB, context=64)
    join_after(world, runner, 30, Node("id2", "node2", 1, 1 << 30, instructions="AVX2"))
    pause, seen = world.sleep, []
    world.sleep = lambda seconds: (seen.append(runner.deployment.awaits_node), pause(seconds))
    assert lose(world, runner, "id1") == ["waiting", "move"]
    assert seen[-1] and not runner.deployment.awaits_node


@pytest.mark.parametrize("exact", [False, True])
def test_a_move_to_a_node_without_the_kernels_ends_exactness_or_is_not_made(checkpoint, exact):
    world, runner = start(checkpoint, 201 * MIB, context=64, exact=exact)
    join_after(world, runner, 30, Node("id2", "node2", 1, 1 << 30, instructions=None))
    events = lose(world, runner, "id1")
    assert events == (["waiting", "stopped"] if exact else ["waiting", "move", "inexact"])
    assert runner.deployment.exactness.is_kept == exact


@pytest.mark.parametrize("role", [MAIN, PREFILL], ids=["main", "prefill"])
def test_a_move_to_an_unlike_cpu_keeps_exactness_and_stored_kv(checkpoint, role):
    world, runner = start(checkpoint, 201 * MIB, role, context=64, exact=True)
    before = runner.deployment.exactness.computed_by
    join_after(world, runner, 30, Node("id2", "node2", 1, 1 << 30, instructions="NEON"))
    assert lose(world, runner, "id1") == ["waiting", "move"]
    assert runner.deployment.exactness.computed_by == before != ""


def test_the_prefill_side_outwaits_the_limit_and_its_move_ends_exactness_for_both(checkpoint):
    main = start(checkpoint, 1 << 30)[1].deployment
    world, runner = start(checkpoint, 201 * MIB, PREFILL, main, context=64, recovery_wait_s=1)
    assert main.exactness.computed_by == "cpu CPU"
    join_after(world, runner, 30, Node("id2", "node2", 1, 1 << 30, instructions=None))
    assert lose(world, runner, "id1") == ["waiting", "move", "inexact"]
    assert (main.exactness.is_kept, main.exactness.computed_by) == (False, "")


def test_a_move_does_not_wait_for_a_prefill_side_that_lacks_a_node(checkpoint):
    world, runner = start(checkpoint, 201 * MIB, PREFILL, context=64, node_timeout_s=0)
    world.sleep = lambda seconds: (time.sleep(0.001), World.sleep(world, seconds))
    world.gone.add("id1")
    runner._core.renew()
    runner.thread.start()
    with ThreadPoolExecutor(1) as pool:
        try:
            pool.submit(runner.renew).result(timeout=60)
            assert not is_serving(runner) and runner.error is None
        finally:
            runner.stop("The test is over.")


def test_a_lost_gpu_gives_way_to_another_gpu_and_then_to_as_little_cpu_as_will_do(checkpoint):
    settings = Settings(context=64, chunk=8, max_running=4)
    gpus = [Node(f"id{i}", f"node{i}", 8, 1 << 30, (Card(0, MIB),), 1) for i in range(3)]
    plan = make_plan(checkpoint, settings, gpus[:2], "ray", shares_gpus=False)
    moved = replan(plan, [0], gpus[2:], 2, settings)
    assert [(s.placement.node.id, r) for s, r in moved.split] == [
        ("id2", plan.split[0][1]),
        ("id1", plan.split[1][1]),
    ]
    only_cpu = [replace(gpus[2], gpus=())]
    assert [slot.kind for slot, _ in replan(plan, [0], only_cpu, 2, settings).split] == [
        "cpu",
        "cuda",
    ]
    with pytest.raises(DoesNotFitError):
        replan(plan, [0], only_cpu, 2, settings.replace(device="cuda"))


def test_a_busy_node_takes_a_vacancy_before_the_layers_are_spread_over_all(checkpoint):
    nodes = [Node(f"id{i}", f"node{i}", 1, 1 << 30, is_busy=i > 0) for i in range(3)]
    plan = make_plan(checkpoint, Settings(stages=1), nodes, "ray", shares_gpus=False)
    assert len(replan(plan, [0], nodes[1:], 1, Settings()).split) == 1


def test_restoring_a_node_relieves_one_that_both_sides_share(checkpoint):
    world, runner = start(checkpoint, 1 << 30)
    assert plan_move(runner.deployment, set(), {"node1"}) is None
    world.nodes.append(Node("id2", "node2", 1, 1 << 30, instructions="AVX2"))
    moved = plan_move(runner.deployment, set(), {"node1"}).new
    assert [slot.placement.node.address for slot, _ in moved.split] == ["node0", "node2"]


def test_a_stage_reads_only_the_layers_that_it_gains(model, checkpoint, monkeypatch):
    config = StageConfig(0, checkpoint, range(2, 5), Capacity(4), 8, 8)
    stage, offsets, read = Stage(config, CpuKernels(1), lambda _: None), set(), Tensor._read
    monkeypatch.setattr(Tensor, "_read", lambda t, *a: offsets.add(t.offset) or read(t, *a))
    stage.reload(replace(config, layers=range(7)), lambda _: None)
    owners = {
        name.partition(".")[0] for name, t in checkpoint.tensors.items() if t.offset in offsets
    }
    assert owners == {"embedding", "0", "1", "5", "6", "final_norm", "head"}
    done = stage.process(Step(0, 0, [Span([1], 0, [0])], [Pick(0, token_id=2, logprobs=True)]))
    with Coordinator(model) as llm:
        assert [done.samples[0].logprob] == llm.score([1, 2])
