"""A model's own sampling settings, and other servers' ways to say "none"."""

import json
import shutil

import pytest
import torch

from coordinator.sampling import openai_fields, without_unset
from stageline import Coordinator, Sampling
from tests.support import tiny
from tests.support.checks import cli, greedy
from tests.support.gguf_writer import write_gguf

PROMPT = tiny.token_ids(9)


def published_with(model, folder, **settings):
    shutil.copytree(model, folder)
    tiny.edit_json(folder / "generation_config.json", **settings)
    return folder


def tokens(llm, **fields):
    return llm.generate(
        PROMPT, Sampling(max_tokens=12, seed=3, ignore_eos=True, **fields)
    ).token_ids


@pytest.fixture(scope="module")
def plain(model):
    with Coordinator(model) as llm:
        yield llm


@pytest.mark.parametrize("settings", [{"top_k": 1}, {"do_sample": False, "temperature": 0.9}])
def test_a_request_with_no_sampler_fields_gets_the_models(model, plain, tmp_path, settings):
    with Coordinator(published_with(model, tmp_path / "m", **settings)) as llm:
        assert tokens(llm) == tiny.Oracle(model).greedy(PROMPT, 12)[0] != tokens(plain)
        second = Sampling(max_tokens=12, seed=3, ignore_eos=True).choices(2)[1]
        assert llm.generate(PROMPT, second).token_ids == tokens(llm)


def test_a_request_that_sets_one_gets_just_what_it_says(model, plain, tmp_path):
    with Coordinator(published_with(model, tmp_path / "m", top_k=1, temperature=0.2)) as llm:
        for fields in ({"temperature": 1}, {"top_k": 0}, {"top_p": 0.9}, {"min_p": 0}):
            assert tokens(llm, **fields) == tokens(plain, **fields) != tokens(llm)


def test_a_gguf_file_samples_as_its_original_does(model, plain, tmp_path):
    own = {"temp": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05}
    metadata = {f"general.sampling.{key}": value for key, value in own.items()}
    expected = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05}
    write_gguf(model, tmp_path / "m.gguf", metadata=metadata)
    with Coordinator(tmp_path / "m.gguf") as llm:
        assert llm.status().sampling == expected
        assert tokens(llm) == tokens(plain, **expected)


def test_a_setting_that_makes_no_sense_is_named_and_left_out(model, tmp_path, caplog):
    with Coordinator(published_with(model, tmp_path / "m", top_p=95, top_k=-1)) as llm:
        assert llm.status().sampling == {"top_k": 0}
    assert "top_p is 95" in caplog.text


def test_the_commands_take_and_show_the_models_settings(model, plain, tmp_path):
    def run(folder, *flags):
        ids = ",".join(map(str, PROMPT))
        same = ("--ids", "--json", "--seed", "3", "--max-tokens", "12", "--ignore-eos")
        done = cli("run", folder, ids, *same, *flags)
        return json.loads(done.stdout)["token_ids"], done.stderr

    folder = published_with(model, tmp_path / "m", temperature=1.5, top_k=7)
    token_ids, shown = run(folder)
    assert token_ids == tokens(plain, temperature=1.5, top_k=7)
    assert "temperature 1.5, top_k 7" in shown
    assert run(folder, "--top-k", "0")[0] == tokens(plain, temperature=0.6)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("more", [{}, {"presence_penalty": 1e-6}])
def test_suppressed_tokens_never_come(model, plain, tmp_path, kernels, more):
    banned = sorted(set(tokens(plain, temperature=0)))
    folder = published_with(model, tmp_path / "m", suppress_tokens=[*banned, 10**6])
    expected = tiny.Oracle(model).model.generate(
        torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False, suppress_tokens=banned
    )
    with Coordinator(folder, kernels=kernels) as llm:
        assert llm.generate(PROMPT, greedy(12, **more)).token_ids == expected[0, 9:].tolist()
        assert not {*tokens(llm, top_p=0.9, logit_bias={banned[0]: 100}, **more)} & {*banned}
        assert not {*tokens(llm, top_k=300, temperature=50, **more)} & {*banned}


def test_other_servers_ways_to_say_none_set_nothing():
    nones = {"seed": -1, "top_k": -1, "max_tokens": -1, "stop": [""], "logit_bias": []}
    assert without_unset(nones) == {}
    assert without_unset({"stop": ["", "END"], "seed": 0}) == {"stop": ["END"], "seed": 0}


def test_an_http_top_p_of_zero_is_greedy(plain):
    assert tokens(plain, **openai_fields({"top_p": 0})) == tokens(plain, temperature=0)


def test_cached_kv_is_shared_only_under_one_salt(plain):
    prompt = tiny.token_ids(40, seed=5)
    hits = [
        plain.generate(prompt, Sampling(max_tokens=1, cache_salt=salt)).cached_tokens
        for salt in ("a", "b", "", "a", "")
    ]
    assert hits == [0, 0, 0, 32, 32]
