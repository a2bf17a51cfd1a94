"""Every instruction set gives the bits of portable C, whether it runs here or is emulated."""

import contextlib

import numpy as np
import pytest

from stageline import Coordinator
from stages.kernels.cpu.kernels import CpuKernels
from stages.kernels.cpu.library import instruction_sets
from stages.step import Pick
from stages.tensors.weight_types import F16, F32, NATIVE_TYPES
from tests.stages.kernels import test_sparse
from tests.stages.kernels.test_kernels import attend, filled, sample
from tests.support import coded_kv
from tests.support.checks import bits, seeded
from tests.support.other_processors import build_for_arm, build_with_simde, emulating
from tests.support.stored_weights import stored
from tests.support.tiny import token_ids

pytestmark = pytest.mark.xdist_group("instruction sets")  # one worker builds for all

MODELS = {"llama-odd-sizes": None, "gpt-oss": "q8_0", "gemma4": None, "qwen3.5-moe": "q4_0"}
MODELS |= {"deepseek-v3.2": "q8_0", "mimo-v2": None}
MODELS |= dict.fromkeys(("deepseek-v4-odd-sizes", "glm-5.3", "qwen4", "nemotron-3"))
ONE_ROW = [test_sparse.SPANS[0]._replace(token_ids=[0], start=1100)]
ATTENTIONS = [(F32, 7, 1, 20, 3, 5.0), (F16, 3, 1, 80, 300, None), (F16, 1, 1, 64, None, None)]


def products(folder, weight_type):
    """Each number of rows has its own inner loop. Three panels leave one over from a pair."""
    kernels, width = CpuKernels(2), 171 if weight_type.is_float else 768
    weights, _ = stored(folder / "w", weight_type, (37, width), weight_type.name == "INT4_64")
    x = np.random.default_rng(0).standard_cauchy((13, width))
    batch, inputs, matrix = kernels.batch(13), filled(kernels, x), kernels.matrix([weights], None)
    out, looked_up = kernels.buffer(13, 37), kernels.buffer(13, width)

    def operations():
        kernels.linear(batch, inputs, matrix, out, add=True)
        kernels.embed(batch, matrix, 1.0, looked_up)

    replay = kernels.record(operations)
    for count in (1, 2, 3, 4, 5, 6, 7, 8, 9, 13):
        batch.select(range(0, 3 * count, 3))
        replay()
    assert np.isfinite(out).all()
    return out.tobytes(), looked_up.tobytes()


def samples():
    picks = [
        Pick(0, i / 8, temperature=0.9, top_p=0.95, logprobs=True, num_top=5) for i in range(8)
    ]
    logits = np.random.default_rng(0).normal(0, 3, 1003)
    rows = [logits, *([*logits[:8], bad] for bad in (np.nan, np.inf, -np.inf))]
    return [sample(CpuKernels(2), row, picks) for row in rows]


def reply(model, quantize):
    sizes = {"chunk": 7, "threads": 2, "kv_tokens": 128, "max_running": 2}
    with Coordinator(model, kernels="cpu", quantize=quantize, stages=1, **sizes) as llm:
        return bits(llm.generate(token_ids(12), seeded(3, 0, top_p=0.9)))


def in_q8_0(kind):
    out, pages = coded_kv.attend(CpuKernels(2), kind, [0, 1, 34, 35])
    return [array.tobytes() for array in (out, *pages)]


def results(folder, variant_folder):
    return {
        **{name: products(folder, weight_type) for name, weight_type in NATIVE_TYPES.items()},
        **{case: attend(CpuKernels(2), *case).tobytes() for case in ATTENTIONS},
        **{name: reply(variant_folder(name), quantize) for name, quantize in MODELS.items()},
        "sparse": [
            test_sparse.run(CpuKernels(2), kv_type, mixer, indexer, spans=ONE_ROW)[0].tobytes()
            for mixer, indexer, kv_type in test_sparse.CASES.values()
        ],
        "q8_0 KV": [in_q8_0(kind) for kind in coded_kv.KINDS],
        "q8_0 rows": [a.tobytes() for a in coded_kv.stored(CpuKernels(1), coded_kv.hard_rows())],
        "sampler": samples(),
    }


@contextlib.contextmanager
def using(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("stages.kernels.cpu.kernels.chosen_instructions", lambda: name)
        yield name


@pytest.fixture(scope="module")
def assert_gives_portable_bits(tmp_path_factory, variant_folder):
    folder = tmp_path_factory.mktemp("weights")
    with using("portable"):
        expected = results(folder, variant_folder)

    def check(context, name):
        with context as chosen:
            assert chosen == name
            actual = results(folder, variant_folder)
        assert [key for key in expected if actual[key] != expected[key]] == []

    return check


def test_this_processors_own_sets(assert_gives_portable_bits):
    for name in instruction_sets()[:-1] or pytest.skip("it has only portable C"):
        assert_gives_portable_bits(using(name), name)


def test_arm_with_dot_products_and_without(tmp_path, assert_gives_portable_bits):
    for command, name in zip(build_for_arm(tmp_path), ("NEON", "portable")):
        assert_gives_portable_bits(emulating(command), name)


@pytest.mark.parametrize(("name", "flags"), [("AVX-512", []), ("AVX-VNNI", ["-DUSE_AVX_VNNI"])])
def test_newer_x86_sets_through_simde(tmp_path, assert_gives_portable_bits, name, flags):
    if name in instruction_sets():
        pytest.skip(f"this processor runs {name} itself")
    assert_gives_portable_bits(emulating(build_with_simde(tmp_path, *flags)), name)
