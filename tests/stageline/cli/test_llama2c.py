"""llama2.c's files, and the command that stands in for its `run`."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from stageline import Coordinator, load_tokenizer
from stageline.cli import loading
from stageline.cli.app import app
from tests.support import tiny
from tests.support.checks import cli, close_to, refused, shared_file
from tests.support.llama2c_writer import to_int8, write_checkpoint, write_tokenizer
from tests.support.stand_ins import scripted
from tests.support.tiny import Oracle, token_ids

PROMPT = token_ids(64)
SIZES = {"rms_norm_eps": 1e-5, "intermediate_size": 172, "num_attention_heads": 8}
SPACE_OK = 263


def rounded_oracle(folder, group_size):
    oracle = Oracle(folder)
    for parameter in oracle.model.parameters():
        if parameter.ndim == 2:
            codes, scales = to_int8(parameter.detach().numpy(), group_size)
            parameter.data = torch.from_numpy(codes * scales).reshape(parameter.shape)
    return oracle


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("version", [0, 1, 2])
def test_each_version_gives_what_transformers_gives(tmp_path, version, is_tied):
    folder = tiny.make_model(tmp_path, tie_word_embeddings=is_tied, **SIZES)
    path = write_checkpoint(folder, tmp_path / "m.bin", version, group_size=64)  # it spans rows
    oracle = rounded_oracle(folder, 64) if version == 2 else Oracle(folder)
    for stages in (1, 3):
        with Coordinator(path, stages=stages, runtime="inline") as llm:
            assert llm.score(PROMPT) == close_to(oracle.score(PROMPT))


def test_version_2_stays_at_8_bits_where_its_sizes_allow(tmp_path):
    folder = tiny.make_model(tmp_path, rms_norm_eps=1e-5)
    path = write_checkpoint(folder, tmp_path / "m.bin", 2, group_size=64)
    with Coordinator(path, kernels="reference") as llm:
        assert llm.status().stages[0].weight_bytes < 1.01 * path.stat().st_size
        # The scales and the KV are rounded to float16.
        assert llm.score(PROMPT) == close_to(rounded_oracle(folder, 64).score(PROMPT), 2e-2)


def test_theta_can_be_given(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    folder = tiny.make_model(tmp_path, rope_parameters=rope, **SIZES)
    with Coordinator(write_checkpoint(folder, tmp_path / "m.bin", 0), rope_theta=1e6) as llm:
        assert llm.score(PROMPT) == close_to(Oracle(folder).score(PROMPT))


@pytest.fixture
def checkpoint(model, tmp_path):
    write_tokenizer(tmp_path / "tokenizer.bin", tiny.VOCAB)
    return write_checkpoint(model, tmp_path / "m.bin", 0)


def test_the_tokenizer_beside_a_checkpoint_is_found_and_must_fit(checkpoint, tmp_path):
    tokenizer = load_tokenizer(checkpoint)
    assert tokenizer.encode("ok ok\n") == [SPACE_OK, SPACE_OK, 3 + ord("\n")]
    assert tokenizer.decode(tokenizer.encode("ok\né")) == "ok\né"
    with Coordinator(tmp_path) as llm:
        assert llm.score("ok") == llm.score([1, SPACE_OK])
    with refused("300 tokens", "320", "-z"):
        Coordinator(checkpoint, tokenizer=write_tokenizer(tmp_path / "tok300.bin", 300))
    (tmp_path / "tok300.bin").write_bytes((tmp_path / "tokenizer.bin").read_bytes()[:-1])
    with refused("tok300.bin", "damaged"):
        load_tokenizer(tmp_path / "tok300.bin")


def play(monkeypatch, script, *arguments, stdin=""):
    """The output of the command on a scripted model, and the prompts that it was given."""
    prompts = []

    class Scripted(Coordinator):
        _make_stage = scripted(script)

        def stream(self, prompt, sampling):
            prompts.append(self.tokenizer.decode(prompt, special=True))
            return super().stream(prompt, sampling)

    monkeypatch.setattr(loading, "Coordinator", Scripted)
    result = CliRunner().invoke(
        app, ["llama2c", *map(str, arguments), "--speculate", "off"], stdin, catch_exceptions=False
    )
    return result.stdout, prompts


def test_only_bos_ends_generation_and_other_scripts_are_kept(checkpoint, monkeypatch):
    script = [*(3 + byte for byte in "é\x07\n".encode()), 2, SPACE_OK, 1, SPACE_OK]
    assert play(monkeypatch, script, checkpoint, "-i", "ok")[0] == "oké\n\n</s>\n ok\n"


def test_n_counts_the_prompt(checkpoint, monkeypatch):
    for steps in (2, 3, 5):
        printed, _ = play(monkeypatch, [SPACE_OK] * 9, checkpoint, "-i", "ok ok ok", "-n", steps)
        assert printed == " ".join(["ok"] * steps) + "\n"


def test_chat_uses_the_llama_2_format(checkpoint, monkeypatch):
    flags = ("-m", "chat", "-y", "Be brief.", "-i", "one")
    printed, prompts = play(monkeypatch, [SPACE_OK, 2] * 2, checkpoint, *flags, stdin="two\n")
    first = "<s> [INST] <<SYS>>\nBe brief.\n<</SYS>>\n\none [/INST]"
    assert prompts == [first, f"{first} ok</s><s> [INST] two [/INST]"]
    assert printed == "Assistant:  ok\nUser: Assistant:  ok\nUser: \n"


def test_it_prints_what_llama2c_printed(tmp_path):
    cases = json.loads(shared_file("llama2c/expected.json").read_text())
    for index, case in enumerate(cases):
        path = tmp_path / f"{index}.bin"
        generator = [sys.executable, shared_file("llama2c/make_model.py"), path]
        subprocess.run([*generator, str(case["seed"]), case["classifier"]], check=True)
        split = ("--stages", 1 + index % 3, "--runtime", "inline")
        result = cli(
            "llama2c", path, "-z", shared_file("llama2c/tokenizer.bin"), *case["args"], *split
        )
        assert result.stdout == case["stdout"]
        assert "achieved tok/s: " in result.stderr
    assert cases
