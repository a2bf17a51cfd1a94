"""A pipeline returns to its plan, grows, and heeds Ray. The machines and the time are simulated."""

from dataclasses import replace

import pytest

from coordinator.deployment.role import MAIN
from coordinator.deployment.upkeep import Upkeep
from stageline import StagelineError
from stages.checkpoints.formats import open_model
from tests.support import upkeep
from tests.support.checks import refused
from tests.support.upkeep import node

pytestmark = pytest.mark.quick


class Runner(upkeep.Runner):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.upkeep, self.planned = Upkeep([self]), self.split()
        self.upkeep.turn()

    def wait(self, seconds):
        for _ in range(0, seconds, 2):
            self.upkeep.turn()
            self.world.sleep(2)

    def lose(self, node_id):
        self.world.gone.add(node_id)
        self.renew()

    def give_notice(self, index):
        own = self.world.nodes[index].left_out("Ray is draining it.")
        self.world.nodes[index] = replace(own, is_draining=True)

    def events(self, kind):
        return [event.message for event in self.deployment.events.latest if event.kind == kind]


@pytest.fixture(scope="module")
def start(model):
    checkpoint = open_model(str(model)).checkpoint
    return lambda *nodes, **settings: Runner(checkpoint, MAIN, nodes, **settings)


@pytest.mark.parametrize("lost", [0, 1])
def test_layers_return_to_a_rebooted_node_once_it_has_stayed_up(start, lost):
    main = start(0, 1, layers=[1, 6])
    main.lose(f"id{lost}")
    survivor = main.world.stages[0]
    main.world.nodes.append(node(lost, boot=1))
    main.wait(16)
    assert main.deployment.is_below_plan and main.upkeep.spares == (f"node{lost}",)
    main.world.gone.add(main.world.nodes[-1].id)
    main.world.nodes.append(node(lost, boot=2))
    main.wait(16)
    assert main.epoch == 1
    main.wait(60)
    assert (main.split(), main.epoch) == (main.planned, 2) and survivor in main.world.stages
    assert not (main.deployment.is_below_plan or main.upkeep.spares)


def test_a_spare_stands_in_at_plan_and_is_a_spare_again_afterwards(start):
    main = start(0, 1, 2)
    assert main.upkeep.spares == ("node2",)
    main.lose("id1")
    main.wait(60)
    assert (main.addresses(), main.upkeep.spares) == (["node0", "node2"], ())
    assert not main.deployment.is_below_plan
    main.world.nodes.append(node(1, boot=1))
    main.wait(30)
    assert (main.split(), main.upkeep.spares) == (main.planned, ("node2",))


def test_a_node_that_is_back_before_the_recovery_gets_all_of_its_stages_again(start):
    main = start(0, 1, stages=None, nodes="node0,node0,node1,node1")
    main.world.nodes.append(node(1, boot=1))
    main.lose("id1")
    assert len(main.planned) == 4 and main.split() == main.planned


@pytest.mark.parametrize("free_bytes", [1 << 30, 1 << 20])
def test_another_machine_fills_a_vacancy_if_it_has_room(start, free_bytes):
    main = start(0, 1)
    main.lose("id1")
    main.world.nodes += [node(1, boot=1, free_bytes=1 << 20), node(2, free_bytes=free_bytes)]
    main.wait(30)
    assert {*main.addresses()} == {"node0", "node2" if free_bytes > 1 << 20 else "node0"}


def test_nothing_returns_to_a_drained_a_busy_or_an_unfit_node(start):
    main = start(0, 1)
    main.upkeep.drain("host1")
    main.world.nodes += [replace(node(2), is_busy=True), node(3).left_out("It has other code.")]
    main.wait(100)
    assert (main.addresses(), main.upkeep.spares) == (["node0"], ())
    main.upkeep.restore("node1")
    assert main.split() == main.planned


def test_a_node_that_keeps_losing_its_layers_waits_longer_each_time(start):
    main, waits_s = start(0, 1), []
    for _ in range(3):
        main.world.silent_until["id1"] = main.world.now_s + 25
        main.renew()
        began_s = main.world.now_s
        assert main.addresses() == ["node0"]
        while main.split() != main.planned and main.world.now_s < began_s + 1000:
            main.wait(2)
        waits_s.append(main.world.now_s - began_s)
        main.wait(4)
    assert 20 < waits_s[0] < 30 and 80 < waits_s[1] < 90 and 320 < waits_s[2] < 330


def test_a_return_that_fails_changes_nothing_and_is_tried_again(start, monkeypatch):
    def fail(*arguments):
        raise StagelineError("The disk is full.")

    main = start(0, 1)
    main.lose("id1")
    main.world.nodes.append(node(1, boot=1))
    before = main.state()
    with monkeypatch.context() as patch:
        patch.setattr(main.world, "prepare", fail)
        main.wait(120)
    (line,) = main.events("drain")
    assert main.state() == before and "to node1. The disk is full" in line
    main.wait(400)
    assert main.split() == main.planned


@pytest.mark.parametrize("nodes", [None, "node0,node1"])
def test_restore_grows_onto_a_new_machine_and_that_is_the_plan_from_then_on(start, nodes):
    main = start(0, 1, stages=None, nodes=nodes)
    main.world.nodes.append(node(2))
    main.wait(60)
    assert main.split() == main.planned
    main.upkeep.restore("node2")
    grown = main.split()
    assert main.addresses() == ["node0", "node2", "node1"]
    assert all({*dict(grown)[address]} < {*layers} for address, layers in main.planned)
    main.lose("id2")
    assert main.deployment.is_below_plan
    main.world.nodes.append(node(2, boot=1))
    main.wait(30)
    assert main.split() == grown


def test_restore_only_adds_a_spare_where_the_number_of_stages_is_set(start):
    main = start(0, 1, 2, 3, nodes="node0,node1")
    main.world.nodes[3] = node(3).left_out("It has other code.")
    with refused("node3 can take no layers", "other code"):
        main.upkeep.restore("node3")
    assert not main.upkeep.spares
    main.upkeep.restore("node2")
    assert (main.split(), main.upkeep.spares) == (main.planned, ("node2",))


def test_restore_gives_a_pipeline_that_waits_a_machine_that_nodes_lacks(start, monkeypatch):
    def meanwhile(seconds):
        assert main.deployment.awaits_node
        with refused("may now use node1, but still waits", "Add another"):
            main.upkeep.restore("node1")
        with monkeypatch.context() as patch:
            patch.setattr(main, "renew", lambda: waits.append(main.world.standbys.copy()))
            main.upkeep.restore("node2")

    main, waits = start(0, stages=None, nodes="node0"), []
    main.world.nodes += [node(1, free_bytes=1 << 20), node(2)]
    main.world.sleep = lambda seconds: waits or meanwhile(seconds)
    main.lose("id0")
    assert main.addresses() == ["node2"] and waits == [set()]
    assert not main.deployment.is_below_plan


def test_rays_notice_starts_a_drain_that_ends_with_the_node(start):
    main = start(0, 1)
    main.give_notice(1)
    main.wait(60)
    assert (main.addresses(), main.events("drain")) == (["node0"], ["Ray is draining node1."])
    main.world.gone.add("id1")
    main.world.nodes.append(node(1, boot=1))
    main.wait(30)
    assert main.split() == main.planned


def test_layers_that_fit_nowhere_leave_a_draining_node_when_another_joins(start):
    main = start(0)
    main.give_notice(0)
    main.wait(60)
    assert main.split() == main.planned and "Add a node" in main.events("drain")[-1]
    main.world.nodes.append(node(1))
    main.wait(18)
    assert {*main.addresses()} == {"node1"} and len(main.events("drain")) == 2


def test_stages_that_a_wait_left_on_one_machine_spread_when_another_joins(start):
    main = start(0, wait_s=1)
    assert main.deployment.is_below_plan
    main.world.nodes.append(node(1))
    main.wait(100)
    assert (main.addresses(), main.epoch) == (["node0", "node1"], 1)
    assert not main.deployment.is_below_plan


def wait_for_return(main):
    began_s = main.world.now_s
    while main.split() != main.planned and main.world.now_s < began_s + 1000:
        main.wait(2)
    main.wait(2)
    return main.world.now_s - began_s


def test_a_node_that_keeps_restarting_waits_longer_and_is_forgiven_in_time(start):
    main, waits_s = start(0, 1), []
    for boot in range(1, 8):
        main.world.now_s += 86400 * (boot == 7)
        main.lose(main.world.nodes[-1].id)
        main.world.nodes.append(node(1, boot))
        waits_s.append(wait_for_return(main))
    assert [round(own // 20) for own in waits_s] == [1, 1, 1, 1, 4, 16, 1]


@pytest.mark.parametrize("trouble", ["silent", "notice"])
def test_a_drain_moves_nothing_onto_a_node_that_is_going(start, trouble):
    main = start(0, 1)
    if trouble == "silent":
        main.world.silent_until["id1"] = 1e9
    else:
        main.give_notice(1)
    before = main.state()
    with refused("node1 does not answer" if trouble == "silent" else "Without node0"):
        main.upkeep.drain("node0")
    assert main.state() == before and not main.world.standbys


def test_restore_ends_a_wait_that_a_drain_has_led_into(start, monkeypatch):
    def die_and_renew():
        monkeypatch.setattr(main, "renew", lambda: None)
        main.lose("id1")
        Runner.renew(main)

    main = start(0, 1)
    monkeypatch.setattr(main, "renew", die_and_renew)
    main.world.sleep = lambda _: main.deployment.drained and main.upkeep.restore("node0")
    main.upkeep.drain("node0")
    assert {*main.addresses()} == {"node0"}


def test_rays_notice_goes_before_a_return_that_is_loading(start, monkeypatch):
    def load_slowly(*arguments):
        monkeypatch.undo()
        main.give_notice(0)
        main.world.now_s += 2
        return main.world.prepare(*arguments)

    main = start(0, 1)
    main.lose("id1")
    main.world.nodes.append(node(1, boot=1))
    monkeypatch.setattr(main.world, "prepare", load_slowly)
    main.wait(30)
    assert "Ray is draining node0, which goes first" in main.events("drain")[0]
    assert ({*main.addresses()}, main.epoch) == ({"node1"}, 2)


def test_a_restore_that_can_do_nothing_says_why(start):
    main = start(0, 1, stages=None, nodes="node0,node1")
    main.world.nodes += [node(2, free_bytes=1 << 20), replace(node(3), is_busy=True), node(4)]
    for name in ("node2", "node3"):
        with refused(f"{name} can take no layers"):
            main.upkeep.restore(name)
    main.upkeep.drain("node4")
    main.upkeep.restore("node4")
    assert main.upkeep.spares == ("node4",)
    main.lose("id1")
    with refused("node1 does not answer"):
        main.upkeep.restore("node1")
    main.world.nodes.append(node(1, boot=1).left_out("It has other code."))
    with refused("node1 can take no layers", "other code"):
        main.upkeep.restore("node1")


def test_layers_leave_a_spare_that_was_drained_as_a_recovery_chose_it(start):
    main = start(0, 1, 2)
    main.lose("id1")
    main.deployment.drained = {"node2"}
    main.wait(4)
    assert {*main.addresses()} == {"node0"} and not main.events("drain")
