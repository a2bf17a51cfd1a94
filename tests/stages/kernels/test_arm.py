"""The cpu kernels as they are built for Arm, with and without dot-product instructions."""

import numpy as np
import pytest

from stageline import Coordinator
from stages.kernels.cpu.library import vector_instructions
from stages.tensors.weight_types import F16, F32
from tests.stages.kernels import test_kernels as checks
from tests.support.arm import build_driver, emulating
from tests.support.checks import bits, close_to, seeded
from tests.support.tiny import Oracle, token_ids

PROCESSORS = {"NEON": "neoverse-n1", "portable": "cortex-a72"}


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("arm"))


@pytest.fixture(params=PROCESSORS)
def arm(driver, request):
    with emulating(driver, PROCESSORS[request.param]) as instructions:
        assert instructions == request.param
        yield


@pytest.fixture
def neon(driver):
    with emulating(driver, PROCESSORS["NEON"]):
        yield


@checks.EACH_TYPE
def test_products_and_lookups_equal_those_of_the_decoded_weights(arm, tmp_path, weight_type):
    checks.test_products_and_lookups_equal_those_of_the_decoded_weights(
        tmp_path, "cpu", weight_type, 9
    )


@checks.EACH_TYPE
def test_a_rows_bits_depend_on_no_other_row_nor_the_threads_and_are_those_of_avx2(
    driver, tmp_path, weight_type
):
    weights, _ = checks.stored(tmp_path / "w", weight_type, (70, 256))
    x = np.random.default_rng(0).normal(size=(9, 256))
    with emulating(driver, PROCESSORS["NEON"]):
        whole = checks.multiply(checks.CpuKernels(1), weights, x)
        for count in range(1, 7):
            some = checks.multiply(checks.CpuKernels(1 + count % 3), weights, x[-count:])
            assert np.array_equal(some, whole[-count:])
    with emulating(driver, PROCESSORS["portable"]):
        assert np.array_equal(checks.multiply(checks.CpuKernels(2), weights, x), whole)
    if vector_instructions():
        assert np.array_equal(checks.multiply(checks.CpuKernels(2), weights, x), whole)


@pytest.mark.parametrize(
    "case", [(F32, 7, 1, 20, 3, 5.0), (F16, 1, 1, 64, 300, None)], ids=["F32", "F16"]
)
def test_attention_equals_the_reference(neon, case):
    checks.test_attention_equals_the_reference("cpu", *case)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_logits_that_are_not_finite_give_no_token(neon, bad):
    checks.test_logits_that_are_not_finite_give_no_token("cpu", bad)


@pytest.mark.parametrize("name", ["llama-odd-sizes", "gpt-oss", "gemma4", "qwen3.5-moe"])
def test_a_model_matches_transformers_and_has_the_same_bits_in_any_chunks(
    neon, variant_folder, name
):
    prompt, results = token_ids(12), []
    for chunk, threads in ((16, 1), (5, 3)):
        sizes = {"chunk": chunk, "threads": threads, "kv_tokens": 128, "max_running": 2}
        with Coordinator(variant_folder(name), kernels="cpu", **sizes) as llm:
            results.append(bits(llm.generate(prompt, seeded(3, 0, top_p=0.9))))
    (tokens, logprobs), again = results
    assert (tokens, logprobs) == again
    assert logprobs == close_to(Oracle(variant_folder(name)).score([*prompt, *tokens])[-3:])
