"""Whole tiny models through the cuda kernels."""

import gc
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from stageline import Coordinator
from stages.checkpoints.formats import open_model
from stages.kernels.choice import open_kernels
from stages.kernels.cuda import graphs, opening
from stages.kernels.cuda.activations import gate_constants
from stages.kernels.cuda.matmul import products
from stages.kernels.sizes import held_bytes
from stages.model.mlp import Mlp
from stages.model.weights import load_weights
from stages.stage import Stage
from stages.step import Pick, Span, blocks_for
from tests.cuda.on_device import DEVICE
from tests.cuda.support import on_a_card_but
from tests.stages.kernels.test_kernels import decoder
from tests.stages.model.test_layers import (
    assert_blocks_before_the_window_are_never_used,
    assert_pages_carry_a_sequence_to_and_from_the_reference,
    with_slots,
)
from tests.support import tiny
from tests.support.checks import bits, close_to, greedy, seeded
from tests.support.gguf_writer import write_gguf
from tests.support.mtp import LAYOUTS, Headed, record_guesses
from tests.support.stand_ins import start_with
from tests.support.tiny import Oracle, token_ids
from tests.support.variants import VARIANTS

PROMPT = token_ids(12)  # past the windows
SMALL = {"num_hidden_layers": 2, "vocab_size": 260, "num_key_value_heads": 1}
USUAL = {"kernels": "cuda", "device": DEVICE, "runtime": "inline", "kv_tokens": 256}
USUAL |= {"context": 64, "max_running": 8}
USUAL |= {"chunk": 32, "speculate": "off"}  # or live timings would shape the Steps
BOTH_KINDS = ["sliding_attention", "full_attention"]
ONE_RECURRENT = {"full_attention_interval": 2, "linear_num_value_heads": 4}
SPARSE_OR_MAMBA = ["deepseek-v4-odd-sizes", "deepseek-v4", "glm-5.3-no-floor", "glm-5.3"]
SPARSE_OR_MAMBA += ["qwen4-exp", "qwen4", "minimax-m3-small-blocks", "minimax-m3"]
SPARSE_OR_MAMBA += ["nemotron-h", "nemotron-3"]


def make(folder, name, **more):
    variant = VARIANTS[name]
    return tiny.make_model(folder, variant.model_type, **variant.settings | SMALL | more)


def start(model, **settings):
    llm = Coordinator(model, **USUAL | settings)
    assert {stage.kernels for stage in llm.status().stages} == {settings.get("kernels", "cuda")}
    return llm


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("llama-odd-sizes", {"attention_bias": True}),
        ("gemma2", {}),
        ("qwen3-moe", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("gpt-oss-clamp", {"num_local_experts": 3}),
        ("gemma4-moe", {"layer_types": BOTH_KINDS, "num_experts": 3}),
        (
            "gemma4",
            {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "vocab_size_per_layer_input": 260}
            | {"layer_types": [*BOTH_KINDS, "full_attention"]},
        ),
        ("qwen3.5-moe", ONE_RECURRENT | {"num_experts": 4}),
        ("mimo-v2", {"n_routed_experts": 3, "num_experts_per_tok": 2}),
        (
            "qwen4",
            ONE_RECURRENT | {"num_experts": 3, "num_experts_per_tok": 2, "ple_layer_ids": [1]},
        ),
    ],
)
def test_a_family_gives_what_transformers_gives(tmp_path, name, more):
    oracle = Oracle(make(tmp_path, name, **more))
    ids, logprobs = oracle.greedy(PROMPT, 2)
    with start(tmp_path, stages=2) as llm:
        done = llm.generate(PROMPT, greedy(2, echo=True))
    assert done.prompt_logprobs == close_to(oracle.score(PROMPT))
    assert bits(done) == (ids, close_to(logprobs))


@pytest.mark.parametrize("name", on_a_card_but(SPARSE_OR_MAMBA))
def test_a_whole_variant_gives_what_transformers_gives(variant_folder, name):
    """Its prompt has more candidates than an indexer chooses."""
    folder, prompt = variant_folder(name), token_ids(70)
    oracle = Oracle(folder)
    ids, logprobs = oracle.greedy(prompt, 3)
    with start(folder, stages=2, context=128) as llm:
        done = llm.generate(prompt, greedy(3, echo=True))
    assert done.prompt_logprobs == close_to(oracle.score(prompt))
    assert bits(done) == (ids, close_to(logprobs))


@pytest.mark.parametrize("name", on_a_card_but(SPARSE_OR_MAMBA[1::2]))
def test_a_whole_variant_has_the_same_bits_in_any_split_chunk_or_batch(tmp_path, name):
    variant, prompt, sampling = VARIANTS[name], token_ids(70), seeded(3, 1)
    tiny.make_model(tmp_path, variant.model_type, dtype=torch.bfloat16, **variant.settings)
    with start(tmp_path, exact=True, context=128, chunk=128) as llm:
        alone = llm.generate(prompt, sampling)
    with start(tmp_path, exact=True, context=128, stages=2, chunk=11) as llm:
        assert bits(llm.generate_batch([prompt, [7], [8]], sampling)[0]) == bits(alone)


@pytest.mark.parametrize("types", ["BF16", "F16", ["Q8_0", "Q4_0", "Q5_1"]], ids=str)
def test_narrow_weights_give_the_reference_within_their_rounding(tmp_path, types):
    path = write_gguf(make(tmp_path / "m", "mistral"), tmp_path / "m.gguf", types)
    with start(path) as llm, start(path, kernels="reference", device="cpu") as reference:
        gaps = np.subtract(llm.score(PROMPT), reference.score(PROMPT))
    assert np.abs(gaps).mean() < 8 * 2.0 ** (-11 if types == "F16" else -8)


def test_a_residual_stream_beyond_float16_may_meet_float16_weights(tmp_path):
    one = {"num_hidden_layers": 1, "layer_types": BOTH_KINDS[1:], "num_kv_shared_layers": 0}
    folder = make(tmp_path, "gemma4", dtype=torch.float16, vocab_size_per_layer_input=260, **one)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.post_feedforward_layernorm.weight"] += 60000
    save_file(tensors, folder / "model.safetensors")
    with start(folder) as llm:
        gaps = np.subtract(llm.score(PROMPT), Oracle(folder).score(PROMPT))
    assert np.abs(gaps).mean() < 8 * 2.0**-8


@pytest.mark.parametrize(("name", "more"), [("mistral", {}), ("qwen3.5", ONE_RECURRENT)])
def test_exact_bits_do_not_depend_on_split_chunk_or_batch(tmp_path, monkeypatch, name, more):
    folder, sampling = make(tmp_path, name, dtype=torch.bfloat16, **more), seeded(2, 1)
    with start(folder, exact=True) as llm:
        assert llm.status().exact
        alone = llm.generate(PROMPT, sampling)
    with start(folder, exact=True, stages=2, chunk=11) as llm:
        assert bits(llm.generate_batch([PROMPT, [7], [8]], sampling)[0]) == bits(alone)


def test_blocks_before_the_window_are_never_used(monkeypatch):
    assert_blocks_before_the_window_are_never_used(open_kernels("cuda", DEVICE, 1))


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    folder = make(tmp_path_factory.mktemp("one"), "mistral", num_hidden_layers=1)
    return open_model(str(folder)).checkpoint


def test_a_graph_replays_the_launches_that_it_captured_on_new_rows(one_layer, monkeypatch):
    monkeypatch.setattr("stages.kernels.cuda.batch._FIRST_ROOM", 68)
    kernels = open_kernels("cuda", DEVICE, 1)
    captured = count_replays(monkeypatch, kernels)
    pair = decoder(one_layer, kernels), decoder(one_layer, open_kernels("reference", "cpu", 1))
    steps = [
        [Span([5 + i], 0, [i]) for i in range(3)],
        [Span([9 + i], int(i < 3), [i]) for i in (3, 1, 0, 2)],  # the same rung of the ladder
        [Span([20 + i], 2, [i] * 5) for i in range(3)],  # and again, with tables that must grow
    ]
    for spans in steps:
        for each in pair:
            each.forward(spans, None)
        np.testing.assert_allclose(*(np.asarray(each.read_hidden()) for each in pair), atol=1e-4)
    assert captured == [1, 0]


def test_a_graph_follows_each_sequences_state_from_slot_to_slot(tmp_path, monkeypatch):
    folder = make(tmp_path, "qwen3.5-odd-sizes", num_hidden_layers=1, linear_num_value_heads=2)
    checkpoint = open_model(str(folder)).checkpoint
    kernels = open_kernels("cuda", DEVICE, 1)
    captured = count_replays(monkeypatch, kernels)
    full, reference = 18, open_kernels("reference", "cpu", 1)
    pair = [with_slots(checkpoint, each, max_rows=full) for each in (kernels, reference)]

    def span(ids, start, source, target):
        return Span(ids, start, [0] * blocks_for(start + len(ids)), slots=(source, target))

    steps = [
        [span(range(full - 1), 0, 0, 0), span([7], 0, 1, 1)],  # more than one tile of tokens
        [span([1], full - 1, 0, 2), span([2], 1, 1, 1), span([3], 0, 0, 3)],  # padded to four rows
        [span([4], full, 2, 2), span([5], full - 1, 0, 0), span([6], 1, 3, 3), span([8], 2, 1, 1)],
        [span(range(full), 3, 1, 1)],  # a full batch has one graph, for one span or two
    ]
    for spans in steps:
        for each in pair:
            each.forward(spans, None)
        np.testing.assert_allclose(*(np.asarray(each.read_hidden()) for each in pair), atol=1e-4)
    assert captured == [1, 1]


def test_padded_chunks_replay_one_graph_and_hand_over_the_bits_of_one_pipeline(
    tmp_path, monkeypatch
):
    folder = make(tmp_path, "mistral", dtype=torch.bfloat16, intermediate_size=32)
    prompt, sampling = token_ids(18), seeded(1, 1)  # chunks of 8, 8 and 1, and the last token
    with start(folder, exact=True) as llm:
        alone = llm.generate(prompt, sampling)
    kernels = []

    class Noting(Stage):
        def __init__(self, config, own, on_progress):
            kernels.extend([own] * (config.max_rows == 8))
            super().__init__(config, own, on_progress)

    side = {"prefill_stages": 1, "prefill_shape": 8, "handoff_tokens": 1, "exact": True}
    with start_with(Noting, folder, **USUAL | side) as llm:
        captured = count_replays(monkeypatch, *kernels)
        assert bits(llm.generate(prompt, sampling)) == bits(alone)
        assert llm.status().handoffs == 1
    assert DEVICE == "cuda" or captured == [2]  # a GPU has captured it at start-up


def count_replays(monkeypatch, kernels):
    """A list that gains a count for each graph. With no GPU, a graph is a list of launches."""
    counts, capture = [], graphs.capture if DEVICE == "cuda" else capture_in_a_list

    def counted(launch):
        index, graph = len(counts), capture(launch)
        counts.append(0)

        def replay():
            counts[index] += 1
            graph()

        return replay

    monkeypatch.setattr(graphs, "capture", counted)
    monkeypatch.setattr(kernels.device, "has_graphs", True)
    return counts


def capture_in_a_list(launch):
    from triton.runtime.interpreter import InterpretedFunction

    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpretedFunction, "run", lambda *args, **more: calls.append((args, more)))
        launch()
    return lambda: [InterpretedFunction.run(*args, **more) for args, more in calls]


@pytest.mark.parametrize("weights", ["auto", "q8_0"])
def test_a_layers_experts_share_an_allocation_of_the_size_that_was_planned(tmp_path, weights):
    folder = make(tmp_path, "qwen3-moe", num_experts=4, num_experts_per_tok=2)
    checkpoint = open_model(str(folder), random_weights=weights).checkpoint
    layer = next(i for i, mlp in enumerate(checkpoint.spec.mlps) if mlp.experts)
    kernels = open_kernels("cuda", DEVICE, 1)
    loaded = load_weights(checkpoint, range(layer, layer + 1), kernels, lambda _: None)
    for stack, names in (("gate_ups", ("gate", "up")), ("downs", ("down",))):
        arrays = [matrix.segments[0].data for matrix in loaded.layers[layer][stack]]
        assert len({array.untyped_storage().data_ptr() for array in arrays}) == 1
        assert [array.data_ptr() % 16 for array in arrays] == [0] * 4
        parts = [checkpoint.tensors[f"{layer}.experts.0.{name}"] for name in names]
        assert arrays[0].nbytes == sum(held_bytes("cuda", t.type, t.shape) for t in parts)


def test_pages_carry_a_sequence_to_and_from_the_reference():
    assert_pages_carry_a_sequence_to_and_from_the_reference(open_kernels("cuda", DEVICE, 1))


def test_a_dropped_decoder_frees_its_memory_while_the_kernels_live_on(one_layer):
    kernels = open_kernels("cuda", DEVICE, 1)
    dropped = decoder(one_layer, kernels)
    dropped.forward([Span([1, 2], 0, [0])], None)
    dropped.sample([Pick(1)])
    held = [
        weakref.ref(x)
        for x in (dropped.shard.pages[0].array, dropped._batch, dropped._stream.contents.array)
    ]
    del dropped
    gc.collect()
    assert [reference() for reference in held] == [None] * 3


@pytest.mark.parametrize(
    "span", [Span([260], 0, [0]), Span([1], 0, [4]), Span([1], 16, [0]), Span([1] * 21, 0, [0, 1])]
)
def test_a_step_that_points_outside_memory_is_never_launched(one_layer, span):
    with pytest.raises(ValueError, match=r"out of range|do not cover"):
        decoder(one_layer, open_kernels("cuda", DEVICE, 1)).forward([span], None)


def test_the_check_at_start_up_passes_these_kernels_and_catches_a_wrong_one(monkeypatch):
    if DEVICE == "cpu":  # the whole check takes the interpreter half a minute
        monkeypatch.setattr(opening, "_STOPS", (3, 4))
    kernels = open_kernels("cuda", DEVICE, 1)
    opening.check(kernels)
    monkeypatch.setattr(
        products, "gate_constants", lambda mlp: gate_constants(mlp and Mlp(mlp.size, "gelu_tanh"))
    )
    with pytest.raises(opening.DisagreementError):
        opening.check(kernels)


@pytest.mark.parametrize("name", on_a_card_but([*LAYOUTS], "llama-tied"))
def test_a_multi_token_head_guesses_as_on_the_cpu(tmp_path, monkeypatch, name):
    variant, seen = VARIANTS[name], record_guesses(monkeypatch)
    settings = variant.settings | ({"num_hidden_layers": 1} if name == "llama-tied" else {})
    plain = tiny.make_model(tmp_path / "plain", variant.model_type, **settings)
    model = Headed(name, plain, tmp_path).folder
    for own in ({"kernels": "cpu", "device": "cpu"}, {}):
        with start(model, speculate="mtp", **own) as llm:
            llm.generate(PROMPT[:3], greedy(4, stop_token_ids=[*range(tiny.VOCAB)]))
    (ids, chances), (expected_ids, expected) = (zip(*guesses) for _, guesses in seen[::-1])
    assert len(ids) == 2 and ids == expected_ids and chances == close_to(expected)
