"""Tokenizers whose parts are spread over several files get transformers' ids."""

import json

import huggingface_hub
import pytest
import tokenizers
import transformers

from stageline import Coordinator, load_tokenizer
from tests.support import tiny
from tests.support.checks import refused

TEXTS = ["ok the 12345 + f(x)->y", " é\u0301 ok\n\n", "a<|eot|> <new> b<|extra|><|endoftext|>"]


def assert_same_ids(folder):
    ours, theirs = load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode_prompt(text) == theirs.encode(text)
    assert ours.eos_id == theirs.eos_token_id is not None and ours.eos_id in ours.stop_token_ids
    return ours


def added(text, **flags):
    usual = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), False)
    return {"content": text} | usual | flags


def test_tokens_that_only_the_config_names_are_added(model, tmp_path):
    folder = tiny.copy_with(model, tmp_path / "m")
    size = load_tokenizer(model).vocab_size
    entries = {size + 1: added("<|eot|>", special=True), size: added("<new>", rstrip=True)}
    tiny.edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder=entries,
        eos_token="<|eot|>",
        additional_special_tokens=["<|extra|>"],
    )
    assert assert_same_ids(folder).eos_id == size + 1


@pytest.mark.parametrize(
    ("config", "older"),
    [
        ({}, {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|extra|>"]}),
        (
            {"added_tokens_decoder": {999: added("<new>")}},
            {"eos_token": "<|im_end|>", "additional_special_tokens": ["<|extra|>"]},
        ),
        ({"image_token": "<|extra|>", "pad_token": "<|eot|>", "sep_token": "<new>"}, {}),
        ({}, {"pad_token": added("<new>", lstrip=True, rstrip=True)}),
    ],
)
def test_special_tokens_are_taken_from_where_transformers_takes_them(
    model, tmp_path, config, older
):
    folder = tiny.copy_with(model, tmp_path / "m")
    tiny.edit_json(folder / "tokenizer_config.json", **config)
    (folder / "special_tokens_map.json").write_text(json.dumps(older))
    assert_same_ids(folder)


def with_merges(model, folder, **config):
    folder = tiny.copy_with(model, folder)
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("adds_space", [False, True])
def test_a_vocabulary_with_merges_is_a_tokenizer(model, tmp_path, name, adds_space):
    config = {"tokenizer_class": name, "add_prefix_space": adds_space}
    folder = with_merges(model, tmp_path / "m", **config)
    assert_same_ids(folder)
    size = len(json.loads((folder / "vocab.json").read_text()))
    (folder / "added_tokens.json").write_text(json.dumps({"<new>": size}))
    assert_same_ids(folder)
    with Coordinator(folder) as llm:
        assert llm.score("ok the")


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_vocabulary_has_the_usual_special_tokens_of_its_class(model, tmp_path, name):
    config = {"tokenizer_class": name, "eos_token": "<|eot|>", "add_bos_token": True}
    assert_same_ids(with_merges(model, tmp_path / "m", **config))


def test_a_real_vocabulary_with_merges_gets_transformers_ids(real_model, tmp_path):
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json", "special_tokens_map.json"):
        huggingface_hub.hf_hub_download(real_model, name, local_dir=tmp_path)
    assert assert_same_ids(tmp_path).encode("<filename>", special=True) == [6]


def test_a_tokenizer_that_is_not_read_is_named_before_the_weights_load(model, tmp_path, caplog):
    folder = with_merges(model, tmp_path / "m", tokenizer_class="CLIPTokenizer")
    with Coordinator(folder) as llm:
        assert "vocab.json is a kind of tokenizer that is not read" in caplog.text
        assert llm.score([5, 6])
    with refused("vocab.json", "GPT2Tokenizer"):
        load_tokenizer(folder / "vocab.json")


def test_a_damaged_list_of_added_tokens_is_named(model, tmp_path):
    folder = tiny.copy_with(model, tmp_path / "m")
    tiny.edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"x": 1})
    with refused("tokenizer_config.json"):
        load_tokenizer(folder)
