"""Multi-token heads against transformers, from each kind of file."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers

from stageline import Coordinator
from stages.checkpoints.formats import open_model
from stages.kernels.cpu.kernels import CpuKernels
from stages.model.decoder import Decoder
from stages.model.weights import load_weights
from stages.step import Capacity, Pick, Span
from tests.support.checks import close_to, greedy
from tests.support.gguf_writer import write_gguf
from tests.support.mtp import LAYOUTS, record_guesses
from tests.support.quantised_writer import awq, fp8, write_model
from tests.support.tiny import token_ids

PROMPT = token_ids(46)  # so a chain of three crosses into a block that the request does not have
USUAL = {"speculate": "mtp", "runtime": "inline", "kv_tokens": 512, "chunk": 20, "threads": 1}


@pytest.fixture
def first_chain(monkeypatch):
    """The tokens up to the first sampled one, and the guesses after it."""
    seen = record_guesses(monkeypatch)

    def run(model, **settings):
        seen.clear()
        with Coordinator(model, **USUAL | settings) as llm:
            llm.generate(PROMPT, greedy(5))
        return seen[0]

    return run


def assert_alike(guesses, expected, tolerance=1e-5):
    (ids, chances), (expected_ids, expected_chances) = zip(*guesses), zip(*expected)
    assert len(ids) == 3 and ids == expected_ids
    assert chances == close_to(expected_chances, tolerance)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_heads_guesses_are_those_of_transformers_layer(headed, first_chain, name):
    ids, guesses = first_chain(headed(name).folder, stages=2)
    assert_alike(guesses, headed(name).chain(ids, 3))


@pytest.mark.parametrize("name", ["deepseek-v3.2", "mimo-v2", "deepseek-v4"])
def test_the_reference_kernels_guess_the_same(headed, first_chain, name):
    model = headed(name).folder
    assert_alike(first_chain(model, kernels="reference")[1], first_chain(model)[1])


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe", "qwen4"])
def test_a_heads_guesses_are_those_of_transformers_mtp_model(headed, first_chain, name):
    layers, own = transformers.modeling_layers, headed(name)
    if not hasattr(layers, "MtpLayerHC"):
        pytest.skip("needs a transformers with multi-token heads")
    own.model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.7", r"^mtp\."]
    decoder = own.model.model
    with patch.dict(decoder._modules, layers=decoder.layers[:3]):  # the last must have attention
        oracle, outputs = layers.MtpModel.from_pretrained(own.model), []
    oracle.layers[0].mtp_block.register_forward_hook(lambda *call: outputs.append(call[-1]))

    def run_head(ids, hidden):
        positions = torch.arange(ids.shape[1]).expand(*[4, 1] if name == "qwen4" else [1], -1)
        final = oracle.forward_layer(0, hidden, positions, None, input_ids=ids)
        return final, outputs[-1] if name == "qwen4" else final

    ids, guesses = first_chain(own.folder)
    assert_alike(guesses, own.chain(ids, 3, run_head))


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm4-moe", "qwen3.5", "mimo-v2"])
def test_a_ggufs_nextn_block_guesses_as_the_safetensors_do(headed, first_chain, tmp_path, name):
    own, layer, metadata = headed(name), {}, {}
    write_gguf(own.own, tmp_path / "layer.gguf", edit=layer.update)
    block = {n.removeprefix("blk.0."): t for n, t in layer.items() if n.startswith("blk.0.")}
    enorm, hnorm = (weight.numpy() + (name == "qwen3.5") for weight in own.join[:2])
    joining = {"enorm": enorm, "hnorm": hnorm, "eh_proj": own.join[2].numpy()}
    block |= {f"nextn.{n}.weight": t for n, t in (joining | {"embed_tokens": enorm}).items()}
    last = "layer_output_norm" if name == "mimo-v2" else "nextn.shared_head_norm"
    block[f"{last}.weight"] = layer["output_norm.weight"]
    if name == "qwen3.5":
        metadata = {"qwen35.block_count": 8, "qwen35.nextn_predict_layers": 1}

    def add(tensors):
        for stale in [n for n in tensors if n.startswith("blk.7.")]:
            del tensors[stale]
        tensors |= {f"blk.7.{n}": tensor for n, tensor in block.items()}

    path = write_gguf(own.plain, tmp_path / "m.gguf", metadata=metadata, edit=add)
    assert_alike(first_chain(path)[1], first_chain(own.folder)[1])


@pytest.mark.parametrize(("name", "form"), [("qwen3.5", awq()), ("deepseek-v4", fp8([32, 32]))])
def test_a_quantised_head_guesses_as_its_values_do(headed, first_chain, tmp_path, name, form):
    chosen = r"mtp.*(_proj|\.fc|\.w\d)\.weight"
    quantised, floats = write_model(headed(name).folder, tmp_path, form, chosen)
    tensors = open_model(str(quantised)).mtp.checkpoint.tensors
    assert not any(t.type.is_float for n, t in tensors.items() if ".join" in n)
    ours, expected = (first_chain(model, kernels="reference")[1] for model in (quantised, floats))
    assert_alike(ours, expected, 1e-3)


@pytest.fixture
def last_stage(headed):
    checkpoint, kernels = open_model(str(headed("qwen4").folder)).mtp.checkpoint, CpuKernels(1)
    weights = load_weights(checkpoint, range(7), kernels, lambda _: None)
    decoder = Decoder(
        checkpoint.spec, weights, kernels, checkpoint.kv_type, Capacity(40, 0, 12), 400
    )

    def run(spans, picks):
        decoder.forward(spans, None, picks)
        return decoder.sample(picks)

    return run


def test_a_chain_stops_where_the_head_is_unsure_and_none_is_made_unasked(last_stage):
    span = Span(PROMPT, 0, [0, 1, 2])
    assert last_stage([span], [Pick(45)])[0].guesses == ()
    ((_, chance),) = last_stage([span], [Pick(45, num_guesses=5)])[0].guesses
    assert chance < 0.15


def test_more_rows_and_chains_than_the_head_takes_at_once_change_no_guess(last_stage, monkeypatch):
    monkeypatch.setattr("stages.model.mtp.chain._LEAST_CHANCE", 0)
    spans = [Span(token_ids(31, i), 0, [2 * i, 2 * i + 1], slots=(i, i)) for i in range(10)]
    picks = [Pick(31 * i + 30, num_guesses=(40, 2, 3)[i % 3]) for i in range(10)]
    together = last_stage(spans, picks)
    assert [len(sample.guesses) for sample in together[:3]] == [16, 2, 3]
    assert together == [last_stage([s], [p._replace(row=30)])[0] for s, p in zip(spans, picks)]


def test_only_the_last_right_row_of_a_span_gets_a_chain(last_stage):
    (first,) = last_stage([Span(PROMPT, 0, [0, 1, 2])], [Pick(45)])
    right = [*PROMPT, first.token_id]
    (second,) = last_stage([Span(right, 0, [0, 1, 2])], [Pick(46, num_guesses=1)])
    drafted = Span([*right, int(not second.token_id), 5], 0, [0, 1, 2, 3])
    samples = last_stage([drafted], [Pick(row, num_guesses=1) for row in range(45, 49)])
    assert np.flatnonzero([len(sample.guesses) for sample in samples]).tolist() == [1]
    assert samples[1] == second


@pytest.mark.parametrize("name", ["llama-tied", "glm4-moe"])
def test_a_stage_whose_layers_move_keeps_one_head_and_one_embedding(headed, name):
    checkpoint, kernels = open_model(str(headed(name).folder)).mtp.checkpoint, CpuKernels(1)

    def moved(weights, layers):
        kept = weights.within(layers, checkpoint.spec)
        return load_weights(checkpoint, layers, kernels, lambda _: None, kept)

    last = load_weights(checkpoint, range(4, 7), kernels, lambda _: None)
    assert last.embedding is None and (last.mtp.embedding is last.head) == (name == "llama-tied")
    whole = moved(last, range(7))
    assert whole.mtp is last.mtp and whole.embedding is last.mtp.embedding
    first = moved(whole, range(3))
    assert first.mtp is None and moved(first, range(7)).mtp.embedding is first.embedding
    headless = last.within(range(7), checkpoint.without_mtp().spec)
    assert headless.mtp is None and headless.embedding is last.mtp.embedding
