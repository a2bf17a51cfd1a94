"""Penalties, bias and JSON schemas, in the samplers and through the Python API."""

import dataclasses
import json
from collections import Counter
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
import torch
import transformers
from typing_extensions import TypedDict

from coordinator.text.tokenizers.sentencepiece import build_sentencepiece
from stageline import Coordinator, Sampling
from stages.step import LogitsEdit, Pick
from tests.stages.kernels.test_kernels import KERNELS, sample
from tests.support import tiny
from tests.support.checks import assert_idle, bits, close_to, greedy, refused, seeded
from tests.support.logits_edits import assert_same_samples, edited_picks

PROMPT = tiny.token_ids(12)


class Leg(pydantic.BaseModel, extra="forbid"):
    to: str = pydantic.Field(pattern="^[A-Z]{3}$")
    hours: float = pydantic.Field(ge=0, le=20, multiple_of=0.5)


class Trip(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=6)
    kind: Literal["work", "é 🌊"]
    legs: list[Leg] = pydantic.Field(min_length=1, max_length=2)
    placement: int | None = pydantic.Field(default=None, ge=-3, le=40)


@pytest.fixture(scope="module")
def llm(model):
    with Coordinator(model, stages=2, runtime="inline") as llm:
        yield llm


@pytest.mark.parametrize("size", [1, 5, 301, 2000])
def test_the_cpu_sampler_steers_as_the_reference_does(size):
    for seed in range(10):
        logits = np.random.default_rng(seed).normal(0, 3, size).round(seed % 3)
        picks = edited_picks(size, seed)
        assert_same_samples(*(sample(KERNELS[n](), logits, picks) for n in ("cpu", "reference")))


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_logits_edit_that_does_not_fit_the_vocabulary_is_an_error(name):
    one = np.float32(1).tobytes()
    for logits_edit in (LogitsEdit(np.int32(20).tobytes(), one, one), LogitsEdit(mask=b"\xff")):
        with pytest.raises(ValueError, match="logits edit"):
            sample(KERNELS[name](), np.zeros(20), [Pick(0, logits_edit=logits_edit)])


def test_penalties_and_bias_choose_as_defined_and_leave_the_logprobs_alone(model, llm):
    oracle, ids, logprobs = tiny.Oracle(model), list(PROMPT), []
    plain = llm.generate(PROMPT, greedy(40)).token_ids
    bias = {plain[0]: -100.0, 77: 2.5}
    repeat = transformers.RepetitionPenaltyLogitsProcessor(1.1)
    for _ in range(40):
        logits = oracle.model(torch.tensor([ids])).logits[:, -1].detach()
        edited = repeat(torch.tensor([ids]), logits.clone())[0]
        for token_id, count in Counter(ids[len(PROMPT) :]).items():
            edited[token_id] -= -0.9 + 0.3 * count
        edited[[*bias]] += torch.tensor([*bias.values()])
        ids.append(int(edited.argmax()))
        logprobs.append(logits[0].log_softmax(0)[ids[-1]].item())
    options = {"presence_penalty": -0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    done = llm.generate(PROMPT, greedy(40, logit_bias=json.dumps(bias), **options))
    assert done.token_ids == ids[len(PROMPT) :] != plain
    assert done.logprobs == close_to(logprobs)


def test_edited_replies_are_the_same_after_preemption(model, llm):
    samplings = [
        seeded(90, seed, frequency_penalty=0.5, ignore_eos=False, json_schema=Trip)
        for seed in range(6)
    ]
    with Coordinator(model, kv_tokens=160, chunk=8) as tight:
        squeezed = tight.generate_batch([PROMPT] * 6, samplings)
        assert tight.status().preemptions
    assert [*map(bits, squeezed)] == [bits(llm.generate(PROMPT, s)) for s in samplings]


def test_200_sampled_replies_fit_their_schema(llm):
    samplings = Sampling(max_tokens=900, seed=0, temperature=2, json_schema=Trip).choices(200)
    replies = llm.generate_batch([PROMPT] * 200, samplings)
    for done in replies:
        assert done.finish_reason == "stop"
        jsonschema.validate(json.loads(done.text), Trip.model_json_schema())
    assert len({done.text for done in replies}) > 190


@dataclasses.dataclass
class River:
    is_wide: bool


class Mayor(TypedDict):
    is_new: bool


class City(pydantic.BaseModel):
    river: River
    mayor: Mayor


def test_a_pydantic_class_gives_its_own_fields_and_ends(llm):
    commas = {llm.tokenizer.encode(",")[0]: 100}  # it goes on wherever it may
    reply = llm.generate("ok", Sampling(max_tokens=900, json_schema=City, logit_bias=commas))
    assert json.loads(reply.text) == City.model_validate_json(reply.text).model_dump()


def test_a_class_that_allows_extras_a_map_and_a_written_schema_stay_open():
    class Open(pydantic.BaseModel, extra="allow"):
        counts: dict[str, int]

    assert Sampling(json_schema=Open).reply_schema == Open.model_json_schema()
    assert Sampling(json_schema=City.model_json_schema()).reply_schema == City.model_json_schema()


def test_a_json_object_is_an_object(llm):
    closers = dict.fromkeys(llm.tokenizer.encode('"}]'), 5)
    samplings = Sampling(max_tokens=200, seed=0, json_object=True, logit_bias=closers).choices(20)
    replies = llm.generate_batch(["ok"] * 20, samplings)
    whole = [json.loads(done.text) for done in replies if done.finish_reason == "stop"]
    assert len(whole) > 10 and all(isinstance(value, dict) for value in whole)


@pytest.mark.parametrize(
    ("schema", "length"),
    [
        ({"type": "integer"}, 24),
        ({"type": "string", "maxLength": 40}, 40),
        ({"type": "string", "pattern": "^[0-9]{30}$"}, 30),
    ],
)
def test_a_number_cannot_go_on_for_ever_but_digits_in_text_can(llm, schema, length):
    bias = {llm.tokenizer.encode("7")[0]: 100}
    done = llm.generate("ok", Sampling(max_tokens=99, json_schema=schema, logit_bias=bias))
    assert str(json.loads(done.text)) == "7" * length


def test_a_schema_holds_with_sentencepiece_spaces_and_bytes(model, tmp_path):
    folder = tiny.copy_with(model, tmp_path / "m")
    pieces = [*tiny.MARKERS, *(f"<0x{b:02X}>" for b in range(256)), *'▁"{name', '▁"', "▁{", "na"]
    backend = build_sentencepiece(pieces, [0.0] * len(pieces), "▁", adds_space=True)
    backend.add_special_tokens([tokenizers.AddedToken(m, normalized=False) for m in tiny.MARKERS])
    backend.save(str(folder / "tokenizer.json"))
    with Coordinator(folder) as llm:
        for sampling in Sampling(max_tokens=900, seed=0, json_schema=Trip).choices(10):
            Trip.model_validate_json(llm.chat([{"role": "user", "content": "a"}], sampling).text)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"json_schema": {"type": "strung"}}, "strung"),
        ({"json_schema": {"type": "array", "contains": {}}}, "contains"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"description": "x" * (1 << 20)}}, "1,048,576"),
        ({"json_schema": nested(101)}, "100 deep"),
        ({"json_schema": [1]}, "[1]"),
        ({"json_object": True, "ignore_eos": True}, "ignore_eos"),
        ({"logit_bias": {tiny.VOCAB: 1}}, "vocabulary"),
        ({"logit_bias": {5: 101}}, "100"),
        ({"presence_penalty": 3}, "presence_penalty=3"),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, options, fragment):
    with refused(fragment):
        llm.generate(PROMPT, Sampling(**options))


def test_a_grammar_that_breaks_down_fails_its_own_request_only(llm):
    broken = llm._inputs.process(PROMPT, Sampling(json_object=True))
    broken.request.token_ids += llm.tokenizer.encode("]")
    good = llm.submit(PROMPT, greedy(20))
    with refused("grammar cannot go on"):
        llm._run([broken])
    assert bits(good.result()) == bits(llm.generate(PROMPT, greedy(20)))
    assert_idle(llm)


def test_a_plain_request_is_not_edited(llm):
    assert llm._inputs.process(PROMPT, Sampling(logit_bias={})).logits_processor is None


def test_more_edited_requests_than_may_run_all_end_as_they_would_alone(model):
    samplings = [greedy(6, repetition_penalty=1 + i / 10) for i in range(1, 8)]
    with Coordinator(model, max_running=2, device="cpu") as llm:
        together = llm.generate_batch([PROMPT] * 7, samplings)
        assert [*map(bits, together)] == [bits(llm.generate(PROMPT, own)) for own in samplings]
