"""Whole models of quantised safetensors: those that libraries wrote, and every kind of layer."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from coordinator.deployment.fingerprint import fingerprint
from coordinator.deployment.preview import preview_plans
from coordinator.settings import Settings
from stageline import Coordinator
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.config.spec import find_family
from stages.checkpoints.formats import open_model
from stages.checkpoints.hf.quantised import schemes
from stages.checkpoints.hf.quantised.modules import matrix_modules
from stages.checkpoints.storage.model_files import ModelFiles
from stages.checkpoints.storage.stage_files import StageFiles
from stages.tensors.scaled import ScaledTensor
from tests.stages.checkpoints.test_gguf import mean_gap
from tests.support import tiny
from tests.support.checks import CHECKOUT, STORED, close_to, refused
from tests.support.quantised_writer import (
    awq,
    compressed,
    compressed_settings,
    fp8,
    gptq,
    nvfp4,
    save,
    write_model,
)

pytestmark = pytest.mark.quick

WRITTEN = STORED / "quantised"
PROMPT = tiny.token_ids(20)


def tensors_of(folder, **settings):
    return open_model(str(folder), **settings).checkpoint.tensors


def types_of(folder, **settings):
    tensors = tensors_of(folder, **settings)
    return {name: t.type for name, t in tensors.items() if not name.endswith("bias")}


def bare(folder, destination, **changes):
    destination.mkdir(exist_ok=True)
    shutil.copy(folder / "config.json", destination)
    tiny.edit_json(destination / "config.json", **changes)
    return destination


@pytest.mark.parametrize("name", sorted(path.parent.name for path in WRITTEN.glob("*/config.json")))
def test_a_librarys_file_has_the_values_that_it_decodes_and_the_types_that_its_config_implies(name):
    held = {t.name.rpartition(".")[0]: t for t in tensors_of(WRITTEN / name).values() if scaled(t)}
    decoded = load_file(WRITTEN / name / "decoded.safetensors")
    assert held.keys() == decoded.keys() and len(held) > 5
    for module, tensor in held.items():
        probe = np.sin(np.arange(1, tensor.shape[1] + 1) ** 2.0)
        assert tensor.read_floats() @ probe == close_to(decoded[module], 1e-6), module
    real, planned = types_of(WRITTEN / name), types_of(WRITTEN / name, random_weights="auto")
    assert quantised(planned) == quantised(real)


def scaled(tensor):
    return isinstance(tensor, ScaledTensor)


def quantised(types):
    return {name: own for name, own in types.items() if not own.is_float}


@pytest.mark.parametrize(
    ("name", "file"), [("modelopt-nvfp4", "hf_quant_config.json"), ("gptq", "quantize_config.json")]
)
def test_the_settings_may_be_in_a_file_of_their_own(tmp_path, name, file):
    folder = tiny.copy_with(WRITTEN / name, tmp_path / "m", drop=["quantization_config"])
    if not (folder / file).exists():  # as AutoGPTQ wrote it, with no method
        settings = json.loads((WRITTEN / name / "config.json").read_text())["quantization_config"]
        (folder / file).write_text(json.dumps(settings))
        tiny.edit_json(folder / file, drop=["quant_method", "method"])
    assert types_of(folder) == types_of(folder, random_weights="auto") == types_of(WRITTEN / name)


def test_modelopt_may_give_each_module_its_own_algorithm(model, tmp_path):
    each = {"model.layers.0.self_attn.q_proj": "FP8", "model.layers.1.mlp.up_proj": "NVFP4"}
    settings = {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"}
    settings |= {"quantized_layers": {name: {"quant_algo": own} for name, own in each.items()}}
    planned = types_of(bare(model, tmp_path, quantization_config=settings), random_weights="auto")
    assert {n: t.name for n, t in quantised(planned).items()} == {
        "0.q": "FP8_32",
        "1.up": "NVFP4_64",
    }


def test_a_model_that_is_only_sparse_needs_no_method(model, tmp_path):
    settings = {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    folder = tiny.copy_with(model, tmp_path / "m", compression_config=settings)
    assert types_of(folder) == types_of(folder, random_weights="auto") == types_of(model)


@pytest.mark.parametrize("tower", ["vision_tower", "model.language_model.visual"])
def test_a_tower_is_skipped_even_if_its_rows_are_not_whole_blocks(model, tmp_path, tower):
    form = compressed(8, None, packs=False)
    folder, _ = write_model(model, tmp_path, form)
    expected, (parts, _) = types_of(folder), form.make((16, 4304))  # as in SigLIP
    save({f"{tower}.fc2.{key}": t for key, t in parts.items()}, folder / "model-3.safetensors")
    assert types_of(folder) == expected


@pytest.mark.parametrize(
    "left_out", ["*.self_attn", "*attn*", "model.layers.*.self_attn", r"model\.\w*\.\d*\.self_attn"]
)
def test_modules_are_left_out_by_wildcards_or_regular_expressions(model, tmp_path, left_out):
    settings = awq(modules_to_not_convert=[left_out]).settings
    planned = types_of(bare(model, tmp_path, quantization_config=settings), random_weights="auto")
    assert {name.partition(".")[2] for name in quantised(planned)} == {"gate", "up", "down"}


LINEAR = r"(proj|proj_qkv|proj_z|\.w\d)\b"
MODELS = {  # a variant, its format, and which matrices have that
    "biases": (
        "llama-biases",
        awq(modules_to_not_convert=["layers.1"]),
        rf"layers\.[^1].*{LINEAR}",
    ),
    "fused": ("phi3", gptq(sym=False, desc_act=True, lm_head=True), f"lm_head|{LINEAR}"),
    "experts": (
        "mixtral",
        gptq(8, desc_act=True, modules_in_block_to_quantize=[["q_proj"], ["w1", "w3"]]),
        r"q_proj|\.w[13]",
    ),
    "recurrent": (
        "qwen3.5-moe",
        gptq(desc_act=True, dynamic={"lm_head": {}, "-:.*(in_proj_[ab]|shared_expert)": {}}),
        rf"(attn|experts)\..*{LINEAR}",
    ),
    "stacked": (
        "gemma4-moe",
        compressed(symmetric=False, ignore=["lm_head", r"re:.*mlp\."]),
        rf"(attn|experts)\..*{LINEAR}",
    ),
    "nvfp4": (
        "qwen3-moe",
        nvfp4(exclude_modules=["lm_head", "*down_proj", "model.layers.0.self_attn*"]),
        r"layers\.(?!0\.self).*(?<!down)_proj",
    ),
    "fp8": (
        "qwen3.5-moe",
        fp8([16, 32], modules_to_not_convert=["in_proj_a", "in_proj_b"]),
        LINEAR,
    ),
    "fp8 latent": (
        "deepseek-v3.2",
        fp8([16, 32], modules_to_not_convert=["weights_proj"]),
        r"((?<!weights_)proj|mqa|wq_b|wk)\b",
    ),
    "fp8 by rows": (
        "phi4-mini",
        fp8([1, 999], "_scale", compressed_settings(type="float", strategy="channel")),
        LINEAR,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_quantised_model_runs_as_its_values_do_and_its_bare_config_is_planned_at_its_size(
    variant_folder, tmp_path, name
):
    variant, form, chosen = MODELS[name]
    folder, floats = write_model(variant_folder(variant), tmp_path, form, chosen)
    real, planned = types_of(folder), types_of(folder, random_weights="auto")
    assert planned == real and len(quantised(real)) > 20
    expected = tiny.Oracle(floats).score(PROMPT)
    with Coordinator(folder, kernels="reference", stages=3, runtime="inline", chunk=8) as llm:
        assert mean_gap(llm.score(PROMPT), expected) < 0.005  # KV is float16
    with Coordinator(folder, kernels="cpu", stages=3, runtime="inline", chunk=8) as llm:
        scores = llm.score(PROMPT)
    with Coordinator(floats, kernels="cpu", quantize="q8_0") as llm:  # which rounds activations too
        assert mean_gap(scores, expected) < mean_gap(llm.score(PROMPT), expected)


@pytest.mark.parametrize("variant", ["gemma4", "gpt-oss", "phi3", "qwen3.5-moe", "mixtral"])
def test_a_bare_config_knows_each_matrix_by_the_name_that_transformers_saves(
    variant_folder, variant
):
    folder = variant_folder(variant)
    family, _ = find_family(Fields("", json.loads((folder / "config.json").read_text())))
    saved = {name.removeprefix("model.") for name in load_file(folder / "model.safetensors")}
    modules = matrix_modules(family, open_model(str(folder)).checkpoint.spec)
    unknown = {name for name, module, _ in modules if f"{module}.weight" not in saved}
    kinds = ("head", "router", *("experts",) * (variant == "gpt-oss"))  # tied, floats, or stacked
    assert not [name for name in unknown if not any(kind in name for kind in kinds)]


def test_plan_gives_a_published_shape_the_size_of_its_quantised_files(tmp_path):
    shape = CHECKOUT / "configs" / "shapes" / "llama-3.1-70b"
    folder = bare(shape, tmp_path, quantization_config=awq(128).settings)
    plan, *_ = preview_plans(str(folder), Settings(memory="48GiB", device="cpu", context=4096))
    matrices, tables = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672), 2 * 128256 * 8192
    file_bytes = matrices * (4 + 20 / 128) / 8 + 2 * tables
    assert 1 < plan.needs.weight_bytes[0, -1] / file_bytes < 1.04


def test_a_bare_quantised_config_runs_on_random_weights(tmp_path):
    with Coordinator(bare(WRITTEN / "compressed-mixed", tmp_path), random_weights="auto") as llm:
        scores = llm.score([*range(20)])
    assert len(set(scores)) == 19 and min(scores) > -10


@pytest.mark.parametrize("form", [fp8([32, 32]), gptq(sym=False, desc_act=True), awq()])
def test_a_node_without_the_files_fetches_every_part_of_its_own_matrices(model, tmp_path, form):
    folder, _ = write_model(model, tmp_path, form)
    source, layers = open_model(str(folder)), range(2, 4)
    expected = {n: t.read_floats() for n, t in source.checkpoint.tensors_of(layers).items()}
    files = ModelFiles(source)
    files.hash_now()
    data = [Path(file.path).read_bytes() for file in files.shared]
    shutil.rmtree(folder)
    node = StageFiles(source.checkpoint, layers, files.shared)
    fetched = sum(node.store(i, w, data[i][slice(*w.piece)]) for i, w in node.missing)
    assert fetched < sum(map(len, data)) / 3
    for name, tensor in node.checkpoint().tensors_of(layers).items():
        assert np.array_equal(tensor.read_floats(), expected[name])


def test_the_same_bytes_in_the_other_gptq_format_are_another_model(tmp_path):
    def known_as(folder):
        files = ModelFiles(source := open_model(str(folder)))
        files.hash_now()
        return fingerprint(files, source.checkpoint)

    settings = gptq(4, -1, sym=False, checkpoint_format="gptq").settings
    other = tiny.copy_with(WRITTEN / "gptq-v2", tmp_path / "other", quantization_config=settings)
    same = tiny.copy_with(WRITTEN / "gptq-v2", tmp_path / "same")
    assert known_as(same) == known_as(WRITTEN / "gptq-v2") != known_as(other)


def test_an_embedding_in_another_order_is_refused(model, tmp_path):
    folder, _ = write_model(model, tmp_path, compressed(actorder="group"), "embed_tokens")
    with refused("embedding", "order"):
        open_model(str(folder))


ONLINE = {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"load_in_4bit": True}, "'bitsandbytes'"),
        ({"bits": 4}, "'unnamed'"),
        (awq(version="GEMV").settings, "'GEMV'"),
        (awq(bits=8).settings, "'awq' in 8 bits"),
        (gptq(3).settings, "in 3 bits"),
        (gptq(4, 16).settings, "groups of 16"),
        (gptq(dynamic={".*down": {"bits": 2}}).settings, "in 2 bits"),
        (gptq(checkpoint_format="marlin").settings, "'marlin'"),
        (gptq(pack_dtype="int16").settings, "'int16'"),
        (gptq(rotation="hadamard").settings, "'hadamard'"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:mlx"}, "'auto_round:mlx'"),
        (compressed(2).settings, "as int2"),
        (compressed_settings(type="float", num_bits=6), "as float6"),
        (compressed().settings | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed().settings | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse"),
        (compressed().settings | {"transform_config": ONLINE}, "rotations"),
        (nvfp4(quant_algo="NVFP4_AWQ").settings, "as NVFP4_AWQ"),
    ],
)
def test_other_quantisations_are_neither_run_nor_planned(model, tmp_path, settings, name):
    with refused(name, "GGUF", "FP8"):
        preview_plans(str(bare(model, tmp_path, quantization_config=settings)), Settings())
    (tmp_path / "model.safetensors").touch()
    with refused(name, "GGUF", "FP8"):
        Coordinator(tmp_path)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "'hqq'"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "'mlx'"),
        ({"quantization_config": gptq(dynamic={"(": {}}).settings}, "no regular expression"),
        ({"quantization_config": gptq(dynamic={r"(.*)(.*)(.|..)*\d{9}": {}}).settings}, "too long"),
        ({"quantization_config": gptq(dynamic={"q": 8}).settings}, "q is 8"),
        ({"quantization_config": gptq(group_size="128").settings}, "group_size is '128'"),
    ],
)
def test_settings_that_make_no_sense_are_named(model, tmp_path, monkeypatch, changes, name):
    monkeypatch.setattr(schemes, "_MATCH_TIMEOUT_S", 0.05)
    with refused("config.json", name):
        open_model(str(bare(model, tmp_path, **changes)), random_weights="auto")
