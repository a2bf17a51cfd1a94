"""The setting kv_dtype: its sizes, and files of another type. test_promises.py has the rest."""

import pytest

from coordinator.deployment.preview import preview_plans
from stageline import Coordinator, Settings
from stages.checkpoints.formats import open_model
from stages.kernels.choice import open_kernels
from stages.model.shard import Shard
from stages.step import Capacity
from stages.tensors.weight_types import F16, F32, Q8_0
from tests.support.checks import CHECKOUT, bits, seeded
from tests.support.prefixes import CHAT_MODEL, STORED, segments
from tests.support.tiny import token_ids

pytestmark = pytest.mark.quick

PROMPT, SAMPLING = token_ids(50), seeded(5, 1)


def test_a_plan_has_nearly_half_the_kv():
    def kv_bytes(kv_dtype):
        settings = Settings(memory="2000GiB", kv_tokens=4096, kv_dtype=kv_dtype)
        plan, *_ = preview_plans(str(CHECKOUT / "configs/shapes/llama-3.1-8b"), settings)
        return plan.memory(0)[1]

    assert kv_bytes("Q8_0") / kv_bytes("auto") == 34 / 64
    assert kv_bytes("float32") == 2 * kv_bytes("float16") == 2 * kv_bytes("auto")


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("name", ["mimo-v2", "deepseek-v4-odd-sizes"])
def test_pages_are_exported_at_their_planned_size(variant_folder, name, kernels):
    spec = open_model(str(variant_folder(name))).checkpoint.spec
    own = open_kernels(kernels, "cpu", 1)
    shard = Shard(spec, range(spec.num_layers), own, Q8_0, Capacity(1), 1)
    for index, (_, state) in enumerate(spec.states):
        assert shard.pages[index].read([0]).nbytes == state.page_bytes(Q8_0)
        kept = F32 if "sums" in state.name else F16 if state.name == "index" else Q8_0
        assert state.type_with(Q8_0) == kept


def test_a_prefix_of_another_type_is_computed_again(model, tmp_path):
    expected, notes, kv_bytes = {}, {}, {}
    for name in ("auto", "float32", "float16", "q8_0"):
        with Coordinator(model, kv_dtype=name, kv_tokens=128) as llm:
            expected[name] = bits(llm.generate(PROMPT, SAMPLING))
            kv_bytes[name] = llm.status().stages[0].kv_bytes
            llm.save_prefix(PROMPT, tmp_path / name)
        ((metadata, _, _),) = segments(tmp_path / name)
        notes[name] = metadata["version"], metadata.get("kv_type")
    assert [*notes.values()] == [("2", None), ("2", None), ("4", "F16"), ("4", "Q8_0")]
    assert expected["auto"] == expected["float32"] != expected["float16"] != expected["q8_0"]
    assert kv_bytes["q8_0"] < 0.6 * kv_bytes["float16"] == 0.3 * kv_bytes["auto"]
    for name, other in (("q8_0", "auto"), ("auto", "q8_0"), ("q8_0", "float16")):
        with Coordinator(model, kv_dtype=name) as llm:
            assert llm.load_prefix(tmp_path / other) == 48
            done = llm.generate(PROMPT, SAMPLING)
            assert (done.cached_tokens, bits(done)) == (48, expected[name])


@pytest.mark.parametrize("name", ["text-v1", "text-arithmetic-v2"])
def test_released_prefixes_open(name):
    with Coordinator(CHAT_MODEL, kv_dtype="q8_0") as llm:
        assert llm.load_prefix(STORED / f"{name}.safetensors") == 48


def test_a_prefill_side_of_other_kernels_and_floats_hands_over_its_pages(variant_folder):
    model = variant_folder("deepseek-v3.2")
    sides = {"prefill_stages": 1, "prefill_kernels": "reference", "prefill_dtype": "float16"}
    with Coordinator(model, kv_dtype="q8_0", runtime="inline", **sides) as llm:
        assert len(llm.generate(PROMPT, SAMPLING).token_ids) == 5
        assert (llm.status().handoffs, llm.status().recoveries) == (1, 0)
