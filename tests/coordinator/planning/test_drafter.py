"""Where a draft model runs."""

from dataclasses import replace

import pytest

from coordinator.planning.drafter import DraftPlace, place_drafter
from coordinator.planning.fallbacks import first_that_fits
from coordinator.planning.one_stream import predict
from stageline import Settings
from stages.checkpoints.formats import open_model
from stages.tensors.weight_types import Q4_0
from tests.coordinator.planning.test_card_plans import node, plan
from tests.coordinator.planning.test_planner import LLAMA_8B

pytestmark = pytest.mark.quick

SMALL = LLAMA_8B.converted(Q4_0)  # about 9 GiB with its KV


def place(*nodes, **settings):
    made = plan(*nodes, **settings)
    where = place_drafter(made, nodes, SMALL, Settings(**settings))
    return where.node and where.node.id, where.device, where.threads, where.is_sharing


def test_a_device_that_no_stage_has_comes_first():
    assert place(node(("Fast", 80), ("Fast", 80)), stages=1) == ("a", "cuda:1", 1, False)
    a, b = (node(name=name, gib=64) for name in "ab")
    assert place(a, b, nodes=["a"]) == ("b", "cpu", 8, False)
    assert place(a, threads=5) == ("a", "cpu", 3, False)
    assert place(a, replace(b, is_busy=True), nodes=["a"]) == ("a", "cpu", 8, True)


def test_otherwise_it_shares_with_the_last_stage_that_has_room():
    a, b = (node(name=name, gib=64) for name in "ab")
    assert place(a, b, nodes=["a", "b"]) == ("b", "cpu", 8, True)
    assert place(a, node(name="b", gib=16), nodes=["a", "b"], layers=[16, 16])[0] == "a"
    assert place(node(("Fast", 80))) == ("a", "cuda:0", 1, True)
    assert place(node(("Fast", 24), gib=64)) == ("a", "cpu", 7, False)


def test_it_leaves_the_stages_the_kv_that_was_asked_for():
    machine = node(("Fast", 40), gib=64)
    assert place(machine)[1] == "cuda:0"
    assert place(machine, context=131072)[1] == place(machine, kv_tokens=131072)[1] == "cpu"


def test_where_memory_is_short_it_has_less_kv():
    def kv_tokens(machine, **settings):
        made = plan(machine, **settings)
        return place_drafter(made, [machine], SMALL, Settings(**settings)).kv_tokens

    assert kv_tokens(node(gib=64)) == 32768
    assert 1024 < kv_tokens(node(gib=28)) < 32768
    assert 1024 < kv_tokens(node(("Fast", 28), gib=64), draft_device="cuda") < 32768
    assert 1024 <= kv_tokens(node(gib=18)) < 2048


def test_the_settings_keep_it_in_the_coordinators_process():
    own = {"draft_device": "cpu", "draft_threads": 2}
    assert place(node(gib=64), **own) == (None, "cpu", 2, True)
    assert place(node(("Fast", 80)), **own) == (None, "cpu", 2, False)


def test_a_stream_is_predicted_to_gain_more_with_more_stages_and_less_from_a_slow_drafter():
    def gain(count, small, **settings):
        nodes = [node(("Fast", 80), name=f"n{index}", gib=64) for index in range(count + 1)]
        made = first_that_fits(LLAMA_8B, Settings(stages=count), nodes, "ray", shares_gpus=False)
        where = DraftPlace(None, "cuda", 1, False, 16)
        return predict(made, LLAMA_8B, count, small, where._replace(**settings)).gain

    tiny = open_model("configs/shapes/llama2c-110m", random_weights="q8_0").checkpoint
    assert 1 < gain(1, tiny) < gain(8, tiny) < 4  # one chain that is right 3 times in 4 gives 4
    assert gain(8, SMALL) < gain(8, tiny)
    assert gain(1, SMALL, device="cpu") == 1
