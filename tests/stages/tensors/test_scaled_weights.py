"""Quantised safetensors, and views of tensors, against torch, gguf and transformers."""

import math
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stages.checkpoints.checkpoint import Checkpoint
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.hf.quantised.config import read_quantisation
from stages.checkpoints.hf.quantised.joining import join_parts
from stages.checkpoints.hf.safetensors_file import read_header
from stages.checkpoints.storage.files import already_there
from stages.tensors.integers import AwqTensor, GptqTensor
from stages.tensors.scaled import ScaledTensor
from stages.tensors.weight_types import MXFP4, Q4_0, Q8_0
from tests.support.checks import refused
from tests.support.quantised_writer import E4M3, awq, compressed, fp8, gptq, nvfp4, save, spread_out
from tests.support.true_values import true_values

pytestmark = pytest.mark.quick

E5M2, HALF, BFLOAT = torch.float8_e5m2, torch.float16, torch.bfloat16


def joined(tmp_path, tensors, **settings):
    save(tensors, tmp_path / "t.safetensors")
    config = Fields("config.json", {"quantization_config": {"quant_method": "fp8"} | settings})
    quantisation = read_quantisation(SimpleNamespace(), config)
    return join_parts(quantisation, read_header(tmp_path / "t.safetensors", already_there))


def one_matrix(tmp_path, form, shape, change=lambda parts: None, **settings):
    torch.manual_seed(0)
    parts, values = form.make(shape)
    change(parts)
    named = {f"m.{key}": part for key, part in parts.items()}
    (tensor,) = joined(tmp_path, named, **form.settings | settings).values()
    return tensor, values.numpy(), sum(part.nbytes for part in parts.values())


def slabs(tensor):
    """Their values, in the order of the inputs."""
    starts, each = zip(*tensor.read_slabs())
    assert [*starts] == np.cumsum([0, *map(len, each[:-1])]).tolist()
    assert not any(start % 16 for start in starts)
    values = true_values(np.concatenate(each), tensor.type.name)
    return np.asarray(values, np.float32)[:, np.argsort(tensor.read_order())]


@pytest.fixture
def small_slabs(monkeypatch):
    monkeypatch.setattr(ScaledTensor, "slab_weights", 1 << 13)
    for kind in (AwqTensor, GptqTensor):
        monkeypatch.setattr(kind, "_band_rows", 48)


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
    ("form", "width", "held"),
    [
        (awq(128), 640, "INT4_128"),
        (awq(64), 576, "INT4_64"),
        (awq(32), 544, "INT4_32"),
        (gptq(4, 128), 512, "INT4_128"),
        (gptq(4, 64), 512, "Q4_0"),
        (gptq(4, 32, desc_act=True), 2112, "Q4_0"),
        (gptq(4, 128, sym=False, desc_act=True), 576, "INT4_64"),  # its last group is smaller
        (gptq(4, -1, sym=False, desc_act=True), 512, "INT4_128"),
        (gptq(4, 32, sym=False, checkpoint_format="gptq_v2"), 512, "INT4_32"),
        (gptq(8, 32), 512, "Q8_0"),
        (gptq(8, 32, desc_act=True), 512, "INT8_32"),
        (gptq(8, 128, sym=False), 512, "INT8_128"),
        (compressed(4, 32, dtype=BFLOAT), 512, "INT4_BF16"),
        (compressed(4, 32, dtype=BFLOAT, actorder="group"), 512, "INT4_BF16"),
        (compressed(4, 32), 512, "INT4_32"),
        (compressed(4, 128, symmetric=False, actorder="group", dtype=HALF), 512, "INT4_128"),
        (compressed(4, None, dtype=HALF), 544, "Q4_0"),
        (compressed(8, 64, symmetric=False, dtype=BFLOAT), 512, "INT8_64"),
        (compressed(8, None, symmetric=False, packs=False), 512, "INT8_128"),
        (nvfp4(), 512, "NVFP4_256"),
        (nvfp4(), 576, "NVFP4_64"),
        (fp8([128, 128]), 640, "FP8_128"),
        (fp8([128, 128]), 576, "FP8_32"),
    ],
)
def test_any_rows_of_a_quantised_matrix_keep_their_values_at_about_the_files_size(
    tmp_path, small_slabs, form, width, held
):
    tensor, values, file_bytes = one_matrix(tmp_path, form, (136, width))
    assert tensor.type.name == held and tensor.num_bytes <= 1.15 * file_bytes
    assert np.array_equal(tensor.read_floats(), values)
    for view, expected in (
        (tensor, values),
        (tensor.rows(3, 133), values[3:133]),
        (tensor.rows(5, 136).alternate(1).rows(2, 60), values[6::2][2:60]),
    ):
        assert view.shape == expected.shape and np.array_equal(slabs(view), expected)


def test_a_matrix_with_one_scale_for_all_of_its_integers_is_read(tmp_path):
    codes, zero = torch.randint(-128, 128, (40, 128), dtype=torch.int8), torch.tensor([-3]).char()
    tensors = {"w": codes, "w_scale": torch.tensor([0.25]), "w_zero_point": zero}
    settings = compressed(8, None, symmetric=False, packs=False).settings
    (tensor,) = joined(tmp_path, tensors, **settings).values()
    assert np.array_equal(slabs(tensor), (codes.float() + 3) / 4)


@pytest.mark.parametrize(
    ("cell", "stated", "dtype", "by_rows", "by_columns"),
    [
        ((1, 128, 128), [128, 128], E4M3, "FP8_32", "FP8_128"),  # smaller at an edge
        ((1, 40, 32), None, E4M3, "FP8_32", "F32"),
        ((1, 1, 480), None, E5M2, "FP8_E5M2", "F32"),
        ((1, 640, 1), None, E4M3, "F32", "FP8_128"),
        ((1, 640, 480), None, E4M3, "FP8_32", "FP8_128"),
        ((2, 640, 480), [128, 128], E4M3, "FP8_32", "FP8_128"),
    ],
)
def test_any_cut_of_fp8_weights_keeps_its_own_values(
    tmp_path, small_slabs, cell, stated, dtype, by_rows, by_columns
):
    """Where a scale does not cover whole blocks of a row, that takes float32."""
    codes, scales, values = random_fp8((2, 640, 480), cell, dtype)
    scales = scales.squeeze(2).squeeze(1).squeeze(0) if cell[2] > 1 else scales
    (stack,) = joined(tmp_path, {"w": codes, "w_scale": scales}, weight_block_size=stated).values()
    for view, expected, held in (
        (stack.item(1).rows(100, 155), values[1, 100:155], by_rows),
        (stack.item(0).alternate(1), values[0, 1::2], by_rows),
        (stack.item(1).transposed().alternate(1), values[1].T[1::2], by_columns),
        (stack.item(1).rows(24, 64).transposed(), values[1, 24:64].T, "F32"),
    ):
        assert view.type.name == held and np.array_equal(slabs(view), expected)


def test_fp8_scales_may_be_powers_of_two_or_divide_or_have_an_axis_for_each_block(tmp_path):
    codes, exponents = random_fp8((8, 64), (1, 1))[0], torch.randint(110, 125, (2, 2))
    scales = 2.0 ** (exponents - 127)
    for stored, settings in (
        (exponents.to(torch.uint8), {}),
        (1 / scales, {"weight_scale_semantics": "inverse"}),  # as GPTQModel has them
        (scales[:, None, :, None], {}),  # as ModelOpt has them
    ):
        (tensor,) = joined(tmp_path, {"w": codes, "w_scale_inv": stored}, **settings).values()
        assert np.array_equal(slabs(tensor), codes.float() * spread_out(scales, (4, 32), (8, 64)))


def test_fp8_is_rounded_to_q8_0_on_request_and_to_nothing_else(tmp_path):
    tensor, values, _ = one_matrix(tmp_path, fp8([16, 128]), (32, 256))
    checkpoint, kind = Checkpoint(None, {"0.q": tensor}), gguf.GGMLQuantizationType.Q8_0
    rounded = checkpoint.converted(Q8_0).tensors["0.q"]
    assert np.array_equal(slabs(rounded), gguf.dequantize(gguf.quantize(values, kind), kind))
    assert rounded.type == Q8_0 and checkpoint.converted(Q4_0) == checkpoint


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(("written", "stated"), [("gptq_v2", "gptq"), ("gptq", "gptq_v2")])
def test_symmetric_gptq_may_have_the_other_formats_zeros_or_none(tmp_path, bits, written, stated):
    def empty(parts):
        parts["qzeros"] = parts["qzeros"][:, :0]

    form = gptq(bits, 128, checkpoint_format=written)
    for change in (lambda parts: None, empty):
        tensor, values, _ = one_matrix(tmp_path, form, (16, 256), change, checkpoint_format=stated)
        assert np.array_equal(slabs(tensor), values)
    with refused("m.qweight", "do not fit"):
        one_matrix(tmp_path, form, (16, 256), empty, sym=False)


def put(key, index, value):
    def change(parts):
        part = parts[key].view(torch.uint8) if parts[key].dtype == E4M3 else parts[key]
        part[index] = value

    return change


@pytest.mark.parametrize(
    ("form", "change", "settings", "fragment"),
    [
        (gptq(desc_act=True), put("g_idx", 5, 4), {}, "g_idx"),
        (gptq(desc_act=True), put("g_idx", 5, -1), {}, "g_idx"),
        (gptq(), put("g_idx", 5, 1), {}, "groups of 32"),
        (compressed(actorder="group"), put("weight_g_idx", ..., 0), {}, "g_idx"),
        (gptq(desc_act=True), lambda parts: None, {"desc_act": False}, "desc_act"),
        (gptq(sym=False), lambda parts: None, {"sym": True}, "zero point"),
        (gptq(), put("qzeros", ..., 0x33333333), {}, "zero point 4"),
        (gptq(), put("qzeros", (1, 0), 0x77777778), {}, "zero point 9"),
        (awq(), put("scales", (1, 9), math.nan), {}, "scale that is NaN"),
        (compressed(), put("weight_scale", (9, 1), math.inf), {}, "scale that is NaN"),
        (nvfp4(), put("weight_scale", (9, 1), 0x7F), {}, "scale that is NaN"),
        (nvfp4(), put("weight_scale", (9, 1), 0x90), {}, "out of range"),
        (nvfp4(), put("weight_scale_2", ..., math.nan), {}, "scale that is NaN"),
        (fp8([32, 32]), put("weight", (9, 1), 0xFF), {}, "weight that is NaN"),
        (fp8([32, 32]), put("weight_scale_inv", (0, 1), math.nan), {}, "scale that is NaN"),
    ],
)
def test_damaged_values_are_refused_with_their_tensors_name(
    tmp_path, form, change, settings, fragment
):
    tensor, *_ = one_matrix(tmp_path, form, (32, 128), change, **settings)
    with refused("t.safetensors", "'m.", fragment):
        slabs(tensor)


@pytest.mark.parametrize(
    "form", [awq(), gptq(sym=False), compressed(symmetric=False, actorder="group"), nvfp4()]
)
def test_a_part_of_another_shape_or_type_is_refused_from_the_header(tmp_path, form):
    for key in form.make((32, 128))[0].keys() - {"weight_shape", "input_scale"}:
        for change in (lambda t: t.repeat(*[1] * t.ndim, 2), lambda t: t.float().long()):
            with refused("t.safetensors", "do not fit"):
                one_matrix(tmp_path, form, (32, 128), lambda p: p.update({key: change(p[key])}))  # noqa: B023


def test_missing_zeros_and_rows_that_are_not_whole_blocks_are_refused_from_the_header(tmp_path):
    with refused("'m.qweight'", "do not fit"):
        one_matrix(tmp_path, awq(), (32, 128), lambda parts: parts.pop("qzeros"))
    with refused("'m.weight_packed'", "rows of 48", "GGUF"):
        one_matrix(tmp_path, compressed(4, None), (32, 48))
    with refused("'m.weight'", "rows of 96", "blocks of 64"):
        one_matrix(tmp_path, nvfp4(), (32, 96))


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
