"""FP8 and MXFP4 safetensors, and views of tensors, against torch, gguf and transformers."""

import json
import math
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stageline import Coordinator
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.formats import open_model
from stages.checkpoints.hf.quantised import join_scales
from stages.checkpoints.hf.safetensors_file import read_header
from stages.checkpoints.storage.model_files import ModelFiles
from stages.checkpoints.storage.stage_files import StageFiles
from stages.tensors.tensor import already_there
from stages.tensors.weight_types import BF16, MXFP4, Q8_0
from tests.support import tiny
from tests.support.checks import refused

pytestmark = pytest.mark.quick

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def joined(tmp_path, tensors, **settings):
    save_file(tensors, tmp_path / "t.safetensors")
    config = Fields("config.json", {"quantization_config": settings})
    return join_scales(config, read_header(tmp_path / "t.safetensors", already_there))


def slabs(tensor):
    rows = np.concatenate([slab for _, slab in tensor.read_slabs()])
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor.type.name])


def held_as(weight_type, values):
    kind = gguf.GGMLQuantizationType[weight_type.name]
    return gguf.dequantize(gguf.quantize(np.ascontiguousarray(values), kind), kind)


def spread_out(scales, cell, shape):
    for axis, size in enumerate(cell):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scales.float()


def random_fp8(shape, cell, dtype=E4M3):
    """Every finite code occurs. With the codes and scales come the values that they stand for."""
    torch.manual_seed(0)
    codes = torch.randint(256, shape, dtype=torch.uint8)
    codes[~codes.view(dtype).float().isfinite()] = 0
    grid = [math.ceil(size / step) for size, step in zip(shape, cell)]
    scales = (torch.rand(grid) + 0.5) / 100
    values = codes.view(dtype).float() * spread_out(scales, cell, shape)
    return codes.view(dtype), scales, values.numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_compose_as_numpys_do(tmp_path, dtype):
    torch.manual_seed(0)
    whole = torch.randn(3, 300, 1001).to(dtype)
    stack, values = joined(tmp_path, {"w": whole})["w"], whole.float().numpy()
    for view, expected in (
        (stack.item(1).alternate(1), values[1, 1::2]),
        (stack.item(2).transposed(), values[2].T),
        (stack.item(2).transposed().alternate(0), values[2].T[::2]),
        (stack.alternate(0).item(1).transposed().alternate(1).rows(5, 90), values[2].T[11:180:2]),
    ):
        assert np.array_equal(slabs(view), expected) and view.shape == expected.shape
        assert np.array_equal(view.read_floats(), expected)
        assert view.extents[0].stop <= stack.extents[0].stop
    assert np.array_equal(stack.item(0).item(7).alternate(1).read_floats(), values[0, 7, 1::2])


def test_mxfp4_blocks_and_scales_are_one_tensor_with_the_values_of_transformers(tmp_path):
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 600, 17, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (3, 600, 17), dtype=torch.uint8)
    ((name, stack),) = joined(tmp_path, {"up_blocks": blocks, "up_scales": scales}).items()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.numpy()
    assert (name, stack.type, stack.shape) == ("up", MXFP4, (3, 600, 544))
    assert stack.num_bytes == blocks.numel() + scales.numel()
    assert np.array_equal(stack.read_floats(), expected)
    assert np.array_equal(slabs(stack.item(2).alternate(1)), expected[2, 1::2])
    assert np.array_equal(slabs(stack.item(1).rows(7, 50)), expected[1, 7:50])
    with refused("t.safetensors", "MXFP4", "floats"):
        stack.item(0).transposed()
    with refused("t.safetensors", "vector"):
        stack.item(0).item(0).read_floats()


@pytest.mark.parametrize(
    ("cell", "stated", "dtype"),
    [
        ((1, 128, 128), [128, 128], E4M3),  # smaller at both edges
        ((1, 40, 32), None, E4M3),
        ((1, 1, 480), None, E5M2),
        ((1, 600, 480), None, E4M3),
        ((2, 600, 480), [128, 128], E4M3),
    ],
)
def test_any_cut_of_fp8_weights_gets_its_own_scales(tmp_path, cell, stated, dtype):
    codes, scales, values = random_fp8((2, 600, 480), cell, dtype)
    scales = scales.squeeze(2).squeeze(1).squeeze(0)
    (stack,) = joined(tmp_path, {"w": codes, "w_scale": scales}, weight_block_size=stated).values()
    for view, expected, weight_type in (
        (stack.item(1), values[1], Q8_0),
        (stack.item(1).rows(100, 555), values[1, 100:555], Q8_0),
        (stack.item(0).alternate(1), values[0, 1::2], Q8_0),
        (stack.item(1).rows(24, 600).transposed().alternate(1), values[1, 24:].T[1::2], Q8_0),
        (stack.item(1).transposed(), values[1].T, BF16),  # its rows are not whole blocks
    ):
        assert view.type == weight_type
        assert np.array_equal(slabs(view), held_as(weight_type, expected))


def test_fp8_scales_may_be_powers_of_two(tmp_path):
    codes, exponents = random_fp8((8, 64), (1, 1))[0], torch.randint(110, 125, (8, 2))
    (tensor,) = joined(tmp_path, {"w": codes, "w_scale": exponents.to(torch.uint8)}).values()
    values = codes.float() * spread_out(2.0 ** (exponents - 127), (1, 32), (8, 64))
    assert np.array_equal(slabs(tensor), held_as(Q8_0, values.numpy()))


@pytest.mark.parametrize(
    ("scales", "stated"),
    [
        (torch.ones(3, 2), None),
        (torch.ones(2, 2), [16, 16]),
        (torch.ones(1, 1, 1), None),
        (torch.ones(0), None),
        (torch.ones(1, dtype=torch.int32), None),
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, scales, stated):
    weights = torch.ones(64, 64).to(E4M3)
    with refused("'w'", "[64, 64]", list(scales.shape)):
        joined(tmp_path, {"w": weights, "w_scale_inv": scales}, weight_block_size=stated)
    with refused("'w_blocks'", list(scales.shape)):
        joined(tmp_path, {"w_blocks": weights.view(torch.uint8), "w_scales": scales})


def compressed(**weights):
    groups = {"group_0": {"weights": {"type": "float", "num_bits": 8} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


STYLES = {  # the scale's suffix, the cell, and the config
    "block": ("_scale_inv", (48, 48), {"quant_method": "fp8", "weight_block_size": [48, 48]}),
    "channel": ("_scale", (1, 999), compressed(strategy="channel")),
    "compressed block": ("_scale", (24, 40), compressed(block_structure=[24, 40])),
    "tensor": ("_scale", (999, 999), {"quant_method": "fp8"}),
}


def write_fp8(original, root, style):
    """An FP8 model with its scales in a second file, and one with the same values as floats."""
    suffix, cell, settings = STYLES[style]
    fp8 = tiny.copy_with(original, root / "fp8", quantization_config=settings)
    weights, extras = load_file(original / "model.safetensors"), {}
    floats = dict(weights)
    for name in [name for name in weights if "proj" in name]:
        peaks = torch.nn.functional.max_pool2d(weights[name].abs()[None], cell, ceil_mode=True)
        extras[name + suffix] = peaks[0] / 448
        extras[name.replace("weight", "input_scale")] = torch.ones(())
        scales = spread_out(extras[name + suffix], cell, weights[name].shape)
        weights[name] = (weights[name] / scales).to(E4M3)
        floats[name] = torch.tensor(held_as(Q8_0, (weights[name].float() * scales).numpy()))
    (fp8 / "model.safetensors").unlink()
    for number, tensors in enumerate((weights, extras), 1):
        save_file(tensors, fp8 / f"model-{number}-of-2.safetensors")
    save_file(floats, shutil.copytree(original, root / "floats") / "model.safetensors")
    return fp8, root / "floats"


@pytest.mark.parametrize(
    ("variant", "style"),
    [
        ("qwen3-moe", "block"),
        ("phi4-mini", "compressed block"),  # which has fused tensors
        ("phi4-mini", "channel"),
        ("llama-tied", "tensor"),
    ],
)
def test_an_fp8_model_gives_what_transformers_gives_for_its_values(
    variant_folder, tmp_path, variant, style
):
    fp8, floats = write_fp8(variant_folder(variant), tmp_path, style)
    assert open_model(str(fp8)).checkpoint.tensors["0.k"].type == Q8_0
    prompt = tiny.token_ids(20)
    with Coordinator(fp8, kernels="reference", stages=3, runtime="inline", chunk=8) as llm:
        gaps = np.subtract(llm.score(prompt), tiny.Oracle(floats).score(prompt))
    assert np.abs(gaps).mean() < 0.005  # KV is float16


def test_a_node_without_the_files_fetches_its_scales_too(model, tmp_path):
    fp8, _ = write_fp8(model, tmp_path, "block")
    source, layers = open_model(str(fp8)), range(2, 4)
    expected = {n: t.read_floats() for n, t in source.checkpoint.tensors_of(layers).items()}
    files = ModelFiles(source)
    files.hash_now()
    data = [Path(file.path).read_bytes() for file in files.shared]
    shutil.rmtree(fp8)
    node = StageFiles(source.checkpoint, layers, files.shared)
    fetched = sum(node.store(i, w, data[i][slice(*w.piece)]) for i, w in node.missing)
    assert fetched < sum(map(len, data)) / 3
    for name, tensor in node.checkpoint().tensors_of(layers).items():
        assert np.array_equal(tensor.read_floats(), expected[name])


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "'gptq'"),
        ({"quantization_config": {"load_in_4bit": True}}, "'bitsandbytes'"),
        ({"quantization_config": compressed(type="int", num_bits=4)}, "as int4"),
        ({"quantization_config": compressed(num_bits=4)}, "as float4"),
        ({"text_config": {"quantization_config": {"quant_method": "awq"}}}, "'awq'"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "'mlx'"),
    ],
)
def test_other_quantisations_are_refused_by_name_from_the_config_alone(
    model, tmp_path, changes, name
):
    config = json.loads((model / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "model.safetensors").touch()
    with refused(name, "GGUF", "FP8"):
        Coordinator(tmp_path)
