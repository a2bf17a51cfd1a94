"""Every family gives what transformers gives."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stageline import Coordinator
from tests.support import tiny
from tests.support.checks import bits, close_to, greedy, refused
from tests.support.tiny import Oracle, copy_with, token_ids
from tests.support.variants import GEMMA, LLAMA3, VARIANTS

pytestmark = pytest.mark.quick

PROMPT = token_ids(200)  # past every window, chunk and RoPE switch
FLOAT16_KV = 2e-2  # what rounding keys and values costs these large random weights
# The reference's rounding depends on the shape of a Step, which otherwise follows live timings.
FIXED_STEPS = {"chunk": 64, "speculate": "off"}
BOTH_KERNELS = pytest.mark.parametrize("kernels", ["cpu", "reference"])


def assert_parity(folder, oracle=None, **settings):
    with Coordinator(folder, device="cpu", **FIXED_STEPS | settings) as llm:
        assert llm.score(PROMPT) == close_to((oracle or Oracle(folder)).score(PROMPT))


@pytest.mark.parametrize("name", VARIANTS)
def test_family_gives_the_log_probabilities_and_tokens_of_transformers(variant_folder, name):
    oracle = Oracle(variant_folder(name))
    scores, (ids, logprobs) = oracle.score(PROMPT), oracle.greedy(PROMPT[:28], 12)
    for kernels, stages, chunk in (
        ("cpu", 1, 256),
        ("cpu", 3, 5),
        ("reference", 1, 256),
        ("reference", 3, 13),
    ):
        settings = {"kernels": kernels, "stages": stages, "chunk": chunk}
        settings = FIXED_STEPS | settings if kernels == "reference" else settings
        with Coordinator(variant_folder(name), runtime="inline", **settings) as llm:
            assert llm.score(PROMPT) == close_to(scores), settings
            assert bits(llm.generate(PROMPT[:28], greedy(12))) == (ids, close_to(logprobs)), (
                settings
            )


@pytest.mark.parametrize(
    ("name", "off"), [(name, off) for name, variant in VARIANTS.items() for off in variant.off]
)
def test_turning_a_feature_off_changes_the_reference(variant_folder, tmp_path, name, off):
    """Otherwise the test above would pass without that feature."""
    oracle = Oracle(variant_folder(name))
    expected = oracle.score(PROMPT)
    if isinstance(off, dict):
        oracle = Oracle(copy_with(variant_folder(name), tmp_path / "off", **off))
    else:
        for key, values in oracle.model.state_dict().items():
            if re.search(off, key):
                values.fill_(tiny.neutral(VARIANTS[name].model_type, key))
    assert oracle.score(PROMPT) != close_to(expected, 1e-2)


@BOTH_KERNELS
@pytest.mark.parametrize("stages", [1, 2, 3, 7])
def test_a_tied_head_works_on_any_split_and_is_counted_where_it_is_held(
    variant_folder, kernels, stages
):
    folder = variant_folder("llama-tied")
    tensors = load_file(folder / "model.safetensors")
    assert "lm_head.weight" not in tensors
    with Coordinator(
        folder, stages=stages, runtime="inline", kernels=kernels, **FIXED_STEPS
    ) as llm:
        assert llm.score(PROMPT) == close_to(Oracle(folder).score(PROMPT))
        held = sum(stage.weight_bytes for stage in llm.status().stages)
    second_table = tensors["model.embed_tokens.weight"].nbytes * (stages > 1)
    assert held == sum(tensor.nbytes for tensor in tensors.values()) + second_table


@BOTH_KERNELS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sharded_16_bit_weights_are_read_exactly(tmp_path, kernels, dtype):
    folder = tiny.make_model(tmp_path, dtype=dtype, shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert_parity(folder, kernels=kernels, dtype="float32")
    with Coordinator(folder, kernels=kernels) as llm:  # held as they are, with float16 KV
        assert llm.score(PROMPT) == close_to(Oracle(folder).score(PROMPT), FLOAT16_KV)


@pytest.mark.parametrize("spelling", ["rope_type", "type"])
def test_rope_settings_in_the_older_layout_are_read(variant_folder, tmp_path, spelling):
    scaling = dict(LLAMA3["rope_parameters"])
    del scaling["rope_theta"]
    scaling[spelling] = scaling.pop("rope_type")
    new = {"rope_parameters": LLAMA3["rope_parameters"] | {"rope_theta": 500000.0}}
    oracle = Oracle(copy_with(variant_folder("llama"), tmp_path / "new", **new))
    old = {"rope_theta": 500000, "rope_scaling": scaling}
    assert_parity(copy_with(variant_folder("llama"), tmp_path / "old", new, **old), oracle)
    plain = copy_with(
        variant_folder("llama"), tmp_path / "plain", new, **old | {"rope_scaling": None}
    )
    assert_parity(plain, Oracle(variant_folder("llama")))


def test_an_invented_rope_type_is_refused_by_name(model, tmp_path):
    with refused("RoPE type 'spiral'"):
        Coordinator(copy_with(model, tmp_path / "m", rope_parameters={"rope_type": "spiral"}))


def test_values_that_are_narrower_than_their_gate_are_refused(variant_folder, tmp_path):
    with refused("v_head_dim is 2", "32, the size of a head's gate"):
        Coordinator(copy_with(variant_folder("qwen3.5"), tmp_path / "m", v_head_dim=2))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3-longrope", "phi4-mini"])
@BOTH_KERNELS
def test_longrope_never_mixes_its_two_sets_of_factors(variant_folder, name, kernels):
    # They stay short, cross while decoding, cross on the first token, and start long.
    prompts = [PROMPT[:length] for length in (17, 28, 32, 33, 40)]
    oracle = Oracle(variant_folder(name))
    expected = [oracle.greedy(prompt, 12) for prompt in prompts]
    settings = {"stages": 3, "runtime": "inline", "chunk": 8, "kernels": kernels}
    settings = FIXED_STEPS | settings if kernels == "reference" else settings
    with Coordinator(variant_folder(name), **settings) as llm:
        for _ in ("cold", "with both kinds of prefix in the cache"):
            for done, (ids, logprobs) in zip(llm.generate_batch(prompts, greedy(12)), expected):
                assert bits(done) == (ids, close_to(logprobs))


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "qwen2-window"])
def test_a_layers_kind_comes_from_its_number_in_the_whole_model(variant_folder, tmp_path, name):
    folder = copy_with(variant_folder(name), tmp_path / "m", drop=["layer_types"])
    assert_parity(folder, Oracle(variant_folder(name)), layers=[3, 4], runtime="inline", chunk=13)


def test_gemma3_with_a_vision_tower_and_a_bare_nested_config_runs_its_text_model(tmp_path):
    text = tiny.SIZES | GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4}
    text |= {"head_dim": 256, "query_pre_attn_scalar": 256, "initializer_range": 0.1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    whole = transformers.Gemma3ForConditionalGeneration(config)
    tiny.randomise_vectors(whole)
    whole.save_pretrained(tmp_path)
    oracle = Oracle(tmp_path)
    kept = ("hidden_size", "intermediate_size", "num_hidden_layers", "sliding_window", "vocab_size")
    bare = {"model_type": "gemma3", "text_config": {key: text[key] for key in kept}}
    (tmp_path / "config.json").write_text(json.dumps(bare))
    assert_parity(tmp_path, oracle, stages=3, runtime="inline")


def test_gelu_in_a_gemma_config_means_the_tanh_form(variant_folder, tmp_path):
    folder = copy_with(
        variant_folder("gemma"), tmp_path / "m", hidden_act="gelu", hidden_activation=None
    )
    assert_parity(folder, Oracle(variant_folder("gemma")))


@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_both_names_for_the_number_of_experts_are_read(variant_folder, tmp_path, key):
    original = variant_folder("qwen3-moe")
    folder = copy_with(original, tmp_path / "m", ["num_experts", "num_local_experts"], **{key: 11})
    assert_parity(folder, Oracle(original))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_experts_saved_as_one_stack_are_read(variant_folder, tmp_path, name):
    oracle, folder = Oracle(variant_folder(name)), copy_with(variant_folder(name), tmp_path / "m")
    assert "model.layers.0.mlp.experts.gate_up_proj" in oracle.model.state_dict()
    save_file(oracle.model.state_dict(), folder / "model.safetensors")
    assert_parity(folder, oracle)


def test_the_kv_size_uses_the_real_head_size(variant_folder):
    with Coordinator(variant_folder("qwen3-wide-heads"), kv_tokens=64) as llm:
        assert llm.status().stages[0].kv_bytes == 64 * 7 * 2 * 2 * 32 * 4


@BOTH_KERNELS
def test_activations_beyond_float16_cross_the_stages_unharmed(variant_folder, tmp_path, kernels):
    folder = copy_with(variant_folder("gemma3"), tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.post_feedforward_layernorm.weight"] += 60000
    save_file(
        {name: tensor.half() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    oracle = Oracle(folder)
    hidden = oracle.model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states
    assert hidden[2].abs().max() > 65504
    assert_parity(folder, oracle, stages=3, runtime="inline", kernels=kernels, dtype="float32")
    with Coordinator(folder, stages=3, runtime="inline", kernels=kernels, **FIXED_STEPS) as llm:
        assert llm.score(PROMPT) == close_to(oracle.score(PROMPT), FLOAT16_KV)


def test_real_weights_give_the_greedy_tokens_of_transformers(real_model, shared_ray):
    messages = [{"role": "user", "content": "Name three rivers."}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected, _ = Oracle(real_model).greedy(prompt, 40)
    for settings in ({"stages": 2}, {"kernels": "reference"} | FIXED_STEPS):
        with Coordinator(real_model, **settings) as llm:
            assert llm.chat_prompt(messages) == prompt
            done = llm.chat(messages, greedy(40, ignore_eos=False))
        assert done.token_ids == expected
        assert done.text == tokenizer.decode(expected, skip_special_tokens=True)
