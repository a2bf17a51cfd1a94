"""Each weight type means what the libraries that define it say."""

import ctypes
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from stages.checkpoints.random_weights import RandomTensor
from stages.kernels.reference import decoding
from stages.kernels.reference.matrix import RawMatrix
from stages.tensors.codec import decode
from stages.tensors.weight_types import GGUF_TYPES, NATIVE_TYPES
from tests.support.gguf_writer import random_blocks
from tests.support.stored_weights import stored
from tests.support.true_values import true_values

pytestmark = pytest.mark.quick

QUANTISED = [name for name, weight_type in NATIVE_TYPES.items() if not weight_type.is_float]


@pytest.mark.parametrize("name", QUANTISED)
@pytest.mark.parametrize("shape", [(1, 256), (40, 512)])
def test_both_decoders_give_the_true_values_to_the_bit(name, shape):
    data = random_blocks(name, shape)
    expected = true_values(data, name)
    assert expected.shape == shape and 0.02 < expected.std() < 0.08
    assert np.array_equal(decode(data, NATIVE_TYPES[name]), expected)
    assert np.array_equal(decoding.decode(torch.from_numpy(data), NATIVE_TYPES[name]), expected)


def test_every_type_that_the_gguf_package_decodes_is_native():
    for kind in gguf.quants._type_traits:
        assert GGUF_TYPES[kind.value].name == kind.name
        own = GGUF_TYPES[kind.value]
        assert (own.block_size, own.block_bytes) == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("number", [40, 41, 42])
def test_the_newest_types_have_the_numbers_and_values_that_ggml_gives_them(number):
    llama_cpp = pytest.importorskip("llama_cpp")
    ggml = ctypes.CDLL(str(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base.*"))))
    ggml.ggml_type_name.restype = ctypes.c_char_p
    name = ggml.ggml_type_name(number).decode()
    assert GGUF_TYPES[number].name == name.upper()
    data, values = random_blocks(name.upper(), (8, 512)), np.empty((8, 512), np.float32)
    getattr(ggml, f"dequantize_row_{name}")(data.ctypes, values.ctypes, ctypes.c_int64(values.size))
    assert np.array_equal(true_values(data, name.upper()), values)


@pytest.mark.parametrize("name", QUANTISED)
def test_random_weights_keep_a_products_output_near_its_input(name):
    ((_, rows),) = RandomTensor("w", 0, (64, 1024), NATIVE_TYPES[name]).read_slabs()
    values = true_values(rows, name) * 32
    assert 0.6 < values.std() < 1.5 and abs(values.mean()) < 0.2


def test_each_part_of_a_matrix_meets_the_inputs_in_its_own_order(tmp_path):
    kind = NATIVE_TYPES["INT4_32"]
    parts = [stored(tmp_path / name, kind, (5, 64), name != "b") for name in "abc"]
    matrix = RawMatrix([tensor for tensor, _ in parts], None, torch.device("cpu"))
    product = matrix.apply(torch.eye(64)).numpy()
    assert np.array_equal(product.T, np.vstack([values for _, values in parts]))
