"""speculate="mtp": when a head is loaded, and that nothing disturbs its guesses or the output."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.mtp import count_guesses
from coordinator.deployment.deployment import Deployment, Move
from coordinator.deployment.preview import preview_plans
from coordinator.deployment.wanted import Wanted
from coordinator.planning.needs import Needs
from coordinator.planning.planner import DoesNotFitError
from coordinator.scheduler.speculation.policy import Speculation
from stageline import Coordinator, Settings
from stages.checkpoints.formats import open_model
from tests.coordinator.planning.test_planner import GIB, SHAPES, node, plan
from tests.coordinator.test_promises import batched, losing
from tests.support import tiny
from tests.support.checks import assert_idle, bits, greedy, refused, seeded
from tests.support.mtp import record_guesses
from tests.support.quantised_writer import fp8, write_model
from tests.support.stand_ins import NanFilled, draft_from, start_with
from tests.support.tiny import token_ids

INLINE = {"runtime": "inline", "kv_tokens": 8192, "threads": 1}
LONG = (token_ids(75), seeded(24, 1, top_p=0.9))
REQUESTS = [LONG, (token_ids(1, 1), greedy(20)), (token_ids(41, 2), seeded(12, 2))]


def has_head(llm):
    return llm._started.runner.deployment.plan.has_mtp


@pytest.mark.parametrize("name", ["deepseek-v3.2", "mimo-v2", "qwen4"])
def test_neither_the_output_nor_the_guesses_depend_on_how_it_is_run(
    headed, monkeypatch, tmp_path, name
):
    model, path, replies, countdown = headed(name).folder, tmp_path / "saved", {}, []
    usual, store = INLINE | {"speculate": "mtp"}, {"kv_store": tmp_path / "store"}
    with Coordinator(headed(name).plain, speculate="off", **INLINE) as llm:
        expected = batched(llm, REQUESTS)
    seen = record_guesses(monkeypatch)
    draft_from(monkeypatch, replies)
    fork = (LONG[0][:64] + token_ids(9, 5), greedy(6))  # another token follows its cached blocks
    with Coordinator(model, prefix_cache=False, **usual) as llm:
        *answers, forked = [bits(llm.generate(*request)) for request in (*REQUESTS, fork)]
    assert answers == expected
    undisturbed = dict(seen)

    def check(llm, requests, answers, how, num_cached=None):
        seen.clear()
        done = llm.generate_batch(*zip(*requests))
        assert [*map(bits, done)] == answers and num_cached in (None, done[0].cached_tokens), how
        assert seen and all(undisturbed[ids] == guesses for ids, guesses in seen), how
        assert_idle(llm)

    with start_with(losing(countdown), model, stages=3, chunk=7, **usual, **store) as llm:
        check(llm, REQUESTS, expected, "split, in chunks and in a batch")
        check(llm, [fork], [forked], "after a prefix hit", num_cached=64)
        replies.update({tuple(prompt): ids for (prompt, _), (ids, _) in zip(REQUESTS, expected)})
        for request, answer in zip(REQUESTS[:2], expected):
            check(llm, [request], [answer], "with wrong drafts")
        assert 0 < llm.status().accepted_tokens < llm.status().drafted_tokens
        assert llm.save_prefix(LONG[0], path) == 64
        replies.clear()
        countdown.append(12)
        check(llm, REQUESTS, expected, "through a recovery")
        assert llm.status().recoveries == 1
    with start_with(NanFilled, model, stages=2, **usual, **store) as llm:
        check(llm, [LONG], expected[:1], "from the store", num_cached=64)
    sides = {"prefill_stages": 2, "prefill_shape": 20, "handoff_tokens": 20}
    with start_with(NanFilled, model, **sides, **usual) as llm:
        check(llm, REQUESTS[2:], expected[2:], "with a prefill side")
        assert llm.load_prefix(path) == 64
        check(llm, [LONG], expected[:1], "from a saved prefix", num_cached=64)
        assert llm.status().handoffs == 1
    if name == "deepseek-v3.2":
        with start_with(NanFilled, model, prefix_cache=False, **usual | {"kv_tokens": 192}) as llm:
            check(llm, [LONG] * 2, expected[:1] * 2, "through a preemption")
            assert llm.status().preemptions


@pytest.fixture(scope="module")
def knowing(headed, tmp_path_factory):
    """Its layers add nothing, so a head that passes the token on knows the next one's logits."""
    folder = shutil.copytree(headed("glm4-moe").folder, tmp_path_factory.mktemp("knowing") / "m")
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        tensor *= not ("o_proj" in name or "down_proj" in name)
    tensors["model.embed_tokens.weight"] *= 1000  # so that no norm's epsilon shows
    tensors["lm_head.weight"] *= 3
    tensors["model.layers.7.enorm.weight"] = torch.ones(64)
    tensors["model.layers.7.eh_proj.weight"] = 1000 * torch.eye(64, 128)
    tensors["model.layers.7.shared_head.norm.weight"] = tensors["model.norm.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    return folder


def test_a_heads_guesses_are_the_default_drafts_on_ray_at_any_temperature(shared_ray, knowing):
    requests = [(token_ids(20), greedy(40)), (token_ids(20, 1), seeded(40, 3))]
    with Coordinator(knowing, speculate="off", kv_dtype="q8_0", **INLINE) as llm:
        expected = batched(llm, requests)
    with Coordinator(knowing, stages=2, threads=1, kv_dtype="q8_0", kv_tokens=512) as llm:
        for request, answer in zip(requests, expected):
            before = llm.status().accepted_tokens
            assert bits(llm.generate(*request)) == answer
            assert llm.status().drafted_tokens == llm.status().accepted_tokens > before


def test_only_the_default_and_mtp_load_a_head(headed):
    own = headed("qwen3.5")
    for speculate in (None, "MTP", "off", "ngram", str(own.plain)):
        with Coordinator(own.folder, speculate=speculate, **INLINE) as llm:
            assert has_head(llm) == (speculate in (None, "MTP"))


def without(name):
    return lambda tensors: [tensors.pop(n) for n in [*tensors] if name in n]


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (without("layers.7."), "no multi-token head"),
        (without("hnorm"), "lacks the tensor 'hidden_norm'"),
        (lambda t: t.update({"model.layers.7.enorm.weight": torch.ones(3)}), "layers.7.enorm"),
        (lambda t: t.update({"model.layers.7.markov.weight": torch.ones(3)}), "markov"),
    ],
)
def test_a_head_that_is_missing_or_unknown_is_refused_only_if_asked_for(
    headed, tmp_path, edit, reason
):
    folder = shutil.copytree(headed("llama-tied").folder, tmp_path / "m")
    edit(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    with Coordinator(folder, **INLINE) as llm:
        assert not has_head(llm)
    with refused("speculate='mtp'", reason, "speculate='ngram'"):
        Coordinator(folder, speculate="mtp", **INLINE)


def test_a_family_without_a_known_head_is_refused_by_name(variant_folder):
    with refused("speculate='mtp'", "minimax_m2"):
        Coordinator(variant_folder("minimax-m2"), speculate="mtp")


def test_a_saved_prefix_opens_whole_with_the_head_and_without(headed, tmp_path):
    """The head has a file of its own here, which says nothing of whose the KV is."""
    folder = shutil.copytree(headed("llama-tied").folder, tmp_path / "m")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {n: f"model-{'mtp' if 'layers.7' in n else 'own'}.safetensors" for n in tensors}
    for file in set(files.values()):
        save_file({n: t for n, t in tensors.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with (
        Coordinator(folder, **INLINE) as headed_llm,
        Coordinator(folder, speculate="off", **INLINE) as plain,
    ):
        for seed, (writer, reader) in enumerate([(plain, headed_llm), (headed_llm, plain)]):
            prompt, path = token_ids(40, seed), tmp_path / str(seed)
            assert writer.save_prefix(prompt, path) == reader.load_prefix(path) == 32
            done = reader.generate(prompt, greedy(4))
            assert (done.cached_tokens, bits(done)) == (
                32,
                bits(writer.generate(prompt, greedy(4))),
            )


@pytest.mark.parametrize("name", ["llama-tied", "glm4-moe"])
def test_the_last_stage_alone_reads_the_head_and_holds_one_embedding(headed, name):
    source = open_model(str(headed(name).folder))
    plain, whole = source.checkpoint, source.mtp.checkpoint
    assert whole.tensors_of(range(4)) == plain.tensors_of(range(4))
    assert plain.tensors["embedding"] in whole.tensors_of(range(4, 7)).values()
    stored = load_file(headed(name).folder / "model.safetensors")
    head_bytes = sum(t.nbytes for n, t in stored.items() if "layers.7" in n)
    table_bytes = plain.tensors["embedding"].num_bytes * (name != "llama-tied")
    with_head, alone = Needs(whole), Needs(plain)
    added = with_head.weight_bytes - alone.weight_bytes
    assert (added[0, 4], added[0, 7], added[4, 7]) == (0, head_bytes, head_bytes + table_bytes)
    layer_bytes, row_bytes = alone.kv_bytes_per_token[6, 7], 4 * (64 + 1) / 16
    assert with_head.kv_bytes_per_token[6, 7] == 2 * layer_bytes + row_bytes


@pytest.fixture(scope="module")
def moe_shape(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shape") / "m"
    return tiny.copy_with(
        SHAPES / "glm-4.5", folder, num_hidden_layers=5, num_nextn_predict_layers=1
    )


def test_a_head_gives_way_unless_it_was_asked_for(moe_shape):
    whole = open_model(str(moe_shape), random_weights="auto").mtp.checkpoint
    with_head, alone = (Needs(c).weight_bytes[0, -1] / GIB for c in (whole, whole.without_mtp()))
    between = round((with_head + alone) / 2)
    assert plan(whole, [node("a", gib=4 * between)]).has_mtp
    for machine in (node("a", gib=between), node("a", gpus=[between])):
        made = plan(whole, [machine], context=4096)
        assert not made.has_mtp and "head is left out" in made.notes[-1]
        assert not made.slots[0].host
    assert plan(whole, [machine], context=4096, speculate="mtp").slots[0].host
    with refused("needs", "fits with speculate='ngram'"):
        plan(whole, [node("a", gib=between)], speculate="mtp")


def test_the_decode_side_has_a_head_only_if_the_prefill_side_has(moe_shape):
    for size, is_kept in (("80GiB", True), ("24GiB", False)):
        settings = Settings(memory="80GiB", device="cpu", prefill_stages=1, prefill_memory=size)
        assert [own.has_mtp for own in preview_plans(str(moe_shape), settings)[:2]] == [is_kept] * 2


def test_the_default_starts_again_without_a_head_that_a_loaded_stage_has_no_room_for(
    headed, monkeypatch
):
    load = Deployment.load

    def crowded(deployment, progress):
        if deployment.plan.has_mtp:
            raise DoesNotFitError("context=1024 does not fit on stage 0.")
        load(deployment, progress)

    monkeypatch.setattr(Deployment, "load", crowded)
    with Coordinator(headed("llama-tied").folder, **INLINE) as llm:
        assert not has_head(llm) and len(llm.generate(*LONG).token_ids) == 24
    with refused("does not fit"):
        Coordinator(headed("llama-tied").folder, speculate="mtp", **INLINE)


def test_the_default_starts_again_without_a_head_that_cannot_be_loaded(headed, tmp_path, caplog):
    folder, _ = write_model(headed("qwen3.5").folder, tmp_path, fp8([32, 32]), r"mtp\.fc\.weight")
    for path in folder.glob("*.safetensors"):
        tensors = load_file(path)
        save_file({n: t * torch.nan if "_scale" in n else t for n, t in tensors.items()}, path)
    with Coordinator(folder, **INLINE) as llm:
        assert not has_head(llm) and len(llm.generate(*LONG).token_ids) == 24
    assert "head is left out, as the start failed with it" in caplog.text
    with refused("scale"):
        Coordinator(folder, speculate="mtp", **INLINE)


def test_a_head_that_computes_nothing_finite_changes_no_bit(headed, tmp_path, monkeypatch):
    own, seen = headed("glm4-moe"), record_guesses(monkeypatch)
    path = shutil.copytree(own.folder, tmp_path / "m") / "model.safetensors"
    tensors = load_file(path)
    save_file({n: t * torch.nan if "layers.7" in n else t for n, t in tensors.items()}, path)
    with Coordinator(path.parent, **INLINE) as llm, Coordinator(own.plain, **INLINE) as plain:
        assert has_head(llm) and batched(llm, REQUESTS) == batched(plain, REQUESTS) and not seen


def test_a_move_that_drops_the_head_keeps_the_output_and_saved_prefixes(
    shared_ray, headed, tmp_path
):
    model, before, after = headed("glm4-moe").folder, tmp_path / "before", tmp_path / "after"
    with Coordinator(model, stages=2, threads=1, kv_tokens=512) as llm:
        expected, runner = bits(llm.generate(*LONG)), llm._started.runner
        llm.save_prefix(LONG[0], before)
        old = runner.deployment.plan
        runner.deployment.move = Move(old, replace(old, needs=old.needs.without_mtp()))
        runner.renew()
        assert not has_head(llm) and bits(llm.generate(*LONG)) == expected
        assert llm.load_prefix(before) == llm.save_prefix(LONG[0], after) == 64
    with Coordinator(model, speculate="off", **INLINE) as llm:
        assert llm.load_prefix(after) == 64 and bits(llm.generate(*LONG)) == expected


def test_a_decode_side_without_the_head_takes_kv_from_a_prefill_side_with_it(headed, monkeypatch):
    def after(wanted, plan):
        is_prefill = wanted.settings.speculate == "off"
        return wanted if is_prefill else wanted._replace(checkpoint=wanted.checkpoint.without_mtp())

    own = headed("qwen3.5")
    with Coordinator(own.plain, **INLINE) as llm:
        expected = bits(llm.generate(*LONG))
    monkeypatch.setattr(Wanted, "after", after)
    with Coordinator(own.folder, prefill_stages=2, handoff_tokens=20, **INLINE) as llm:
        assert bits(llm.generate(*LONG)) == expected
        assert not has_head(llm) and llm.status().handoffs == 1


def test_the_benchmark_gets_its_three_guesses_whatever_the_policy_asks(headed, monkeypatch, model):
    monkeypatch.setattr("benchmarks.mtp.PROMPTS", {"chat": ["Hello"]})
    monkeypatch.setattr("stages.model.mtp.chain._LEAST_CHANCE", 0)
    monkeypatch.setattr(Speculation, "_depth", lambda *_: 0)
    with Coordinator(headed("llama-tied").folder, tokenizer=str(model), **INLINE) as llm:
        made, _ = count_guesses(llm, greedy(12))
    assert made[0] >= 8


def test_scores_and_penalties_are_the_same_with_a_head(knowing):
    requests = [(token_ids(40), greedy(20, frequency_penalty=0.5, prompt_logprobs=1))]
    requests.append((token_ids(9), seeded(20, 1, logit_bias={7: 3})))
    answers = []
    for speculate in ("off", "mtp"):
        with Coordinator(knowing, speculate=speculate, **INLINE) as llm:
            done = [llm.generate(*request) for request in requests]
            answers.append([(bits(own), own.prompt_logprobs) for own in done])
    assert answers[0] == answers[1]
