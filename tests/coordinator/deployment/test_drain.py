"""A drain prepares every move before it commits any. The machines are simulated."""

import pytest

from coordinator.deployment import drain
from coordinator.deployment.role import MAIN, PREFILL
from stageline import StagelineError
from stages.checkpoints.formats import open_model
from tests.support.checks import refused
from tests.support.upkeep import Runner
from tests.support.world import PretendStage


def move(runners, node, is_drained):
    drain.move(runners, node, is_drained, lambda: None)


@pytest.fixture(scope="module")
def checkpoint(model):
    return open_model(str(model)).checkpoint


@pytest.fixture
def runners(checkpoint):
    return [Runner(checkpoint, role) for role in (MAIN, PREFILL)]


@pytest.fixture
def on_load(monkeypatch):
    """Sets a function to be called whenever a stage has layers to read."""
    reload = PretendStage.reload

    def watch(function):
        def watched(stage, config, *more):
            if config != stage.config:
                function()
            reload(stage, config, *more)

        monkeypatch.setattr(PretendStage, "reload", watched)

    return watch


def test_both_new_stages_load_before_either_old_one_stops(runners, on_load):
    before, seen = [runner.state() for runner in runners], []
    on_load(lambda: seen.append([runner.state() for runner in runners]))
    move(runners, "node1", is_drained=True)
    assert seen == [before, before]
    assert [runner.addresses() for runner in runners] == [["node0", "node2"]] * 2


@pytest.mark.parametrize("num_good", [0, 1])
def test_nothing_changes_on_either_side_if_a_new_stage_cannot_load(runners, on_load, num_good):
    before, loads = [runner.state() for runner in runners], []

    def load():
        loads.append(None)
        if len(loads) == num_good + 1:
            raise StagelineError("The disk is full.")

    on_load(load)
    with refused("The disk is full."):
        move(runners, "node1", is_drained=True)
    assert [runner.state() for runner in runners] == before
    assert not any(runner.deployment.move or runner.world.standbys for runner in runners)
    move(runners, "node1", is_drained=True)
    assert [runner.addresses() for runner in runners] == [["node0", "node2"]] * 2


def test_the_main_pipeline_moves_though_the_prefill_side_stops_as_it_does(runners):
    main, prefill = runners

    def stop():
        prefill.error = "The prefill side stops."
        raise StagelineError(prefill.error)

    prefill.renew = stop
    move(runners, "node1", is_drained=True)
    assert main.addresses() == ["node0", "node2"] and main.deployment.drained == {"node1"}


def test_a_drain_is_called_off_if_a_recovery_moves_layers_meanwhile(runners, on_load):
    main, prefill = runners

    def lose_a_node():
        on_load(lambda: None)
        prefill.world.gone.add("id0")
        prefill.renew()

    on_load(lose_a_node)
    before = main.state()
    with refused("node1", "Try again"):
        move(runners, "node1", is_drained=True)
    assert main.state() == before and prefill.addresses() == ["node2", "node1"]
    assert not any(runner.deployment.drained or runner.world.standbys for runner in runners)


def test_the_prepared_stage_takes_over_though_the_drained_node_dies_first(runners, on_load):
    main, loads = runners[0], []
    on_load(lambda: loads.append(main.world.gone.add("id1")))
    move([main], "node1", is_drained=True)
    assert main.addresses() == ["node0", "node2"] and len(loads) == 1


def test_one_side_is_not_offered_the_memory_that_the_other_is_about_to_fill(checkpoint):
    main, prefill = Runner(checkpoint, MAIN, (3, 1, 0)), Runner(checkpoint, PREFILL, (0, 1))
    before = sum(prefill.deployment.plan.memory(0))
    move([main, prefill], "node1", is_drained=True)
    assert (main.addresses(), prefill.addresses()) == (["node3", "node0"], ["node0"])
    growth = sum(prefill.deployment.plan.memory(0)) - before
    assert 0 < growth == (1 << 30) - main.deployment.plan.slots[1].pool_bytes
