"""A new kind of layer is new files and a line in each registry: mixers, families and names."""

import re
from types import SimpleNamespace

import pytest
import torch
import transformers

from stageline import Coordinator
from stages.checkpoints.config import mixers, spec
from stages.checkpoints.formats import open_model
from stages.checkpoints.hf.own_names import OWN_INNER
from tests.support import tiny
from tests.support.checks import CHECKOUT, assert_idle, bits, close_to, greedy, refused, seeded
from tests.support.stand_ins import NanFilled, draft_from, start_with
from tests.support.tiny import token_ids
from tests.support.toy_mixer.mixer import FADE, FAMILY, RATE, TENSOR_NAMES, read_pooling

WIDTH, TOY_LAYERS, NUM_LAYERS = 5, (0, 1, 3), 4
PROMPT = token_ids(70)
REQUESTS = [PROMPT, token_ids(9, 1), PROMPT[:37] * 2], [seeded(25, 1), greedy(25), greedy(25)]
INLINE = {"runtime": "inline", "threads": 1, "kv_tokens": 1024}


class WholeSequence(torch.nn.Module):
    """The toy mixer with no state at all, in place of a Llama layer's attention."""

    def __init__(self, hidden, fades):
        super().__init__()
        self.inward = torch.nn.Linear(hidden, WIDTH, bias=False)
        self.o_proj, self.fades = torch.nn.Linear(WIDTH, hidden, bias=False), fades

    def forward(self, hidden_states, **_):
        at = torch.arange(hidden_states.shape[1])
        age = at[:, None] - at

        def mean(is_seen, values):
            return is_seen / is_seen.sum(1, keepdim=True).clamp(min=1) @ values

        x = self.inward(hidden_states)
        recent = mean((age >= 0) & (age < RATE), x)
        pooled = mean((age >= 0) & (at % RATE == RATE - 1), recent.tanh())
        fading = self.fades * ((FADE ** age.clamp(min=0)).tril() @ x)
        return self.o_proj(recent + pooled + fading), None


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(mixers.MIXERS, "pooling", read_pooling)
    monkeypatch.setattr(spec, "FAMILIES", (*spec.FAMILIES, FAMILY))
    monkeypatch.setitem(OWN_INNER, FAMILY.name, TENSOR_NAMES)


@pytest.fixture(scope="module", params=[False, True], ids=["blocks", "slot"])
def toy(request, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**tiny.SIZES | {"num_hidden_layers": NUM_LAYERS})
    model, folder = transformers.LlamaForCausalLM(config), tmp_path_factory.mktemp("toy")
    for layer in TOY_LAYERS:
        model.model.layers[layer].self_attn = WholeSequence(config.hidden_size, request.param)
    model.save_pretrained(folder)
    own = {"full_attention_interval": 3, "pool_width": WIDTH, "fades": request.param}
    tiny.edit_json(folder / "config.json", model_type="toy", **own)
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT]), use_cache=False).logits[0].log_softmax(-1)
    scores = logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    return SimpleNamespace(folder=folder, has_slots=request.param, scores=scores)


@pytest.fixture
def expected(toy):
    with Coordinator(toy.folder, prefix_cache=False, speculate="off", **INLINE) as llm:
        return [bits(llm.generate(*request)) for request in zip(*REQUESTS)]


def replies(llm):
    return [*map(bits, llm.generate_batch(*REQUESTS))]


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_it_computes_what_its_definition_says(toy, kernels):
    with start_with(NanFilled, toy.folder, kernels=kernels, stages=2, chunk=7, **INLINE) as llm:
        assert llm.score(PROMPT) == close_to(toy.scores)


def test_it_is_split_and_drafted_for_with_the_same_bits(toy, expected, monkeypatch):
    draft_from(monkeypatch, {tuple(p): ids for p, (ids, _) in zip(REQUESTS[0], expected)})
    for stages, chunk in ((2, 7), (4, 33)):
        settings = {"stages": stages, "chunk": chunk, "speculate": None} | INLINE
        with start_with(NanFilled, toy.folder, **settings) as llm:
            assert replies(llm) == expected
            assert [bits(llm.generate(*request)) for request in zip(*REQUESTS)] == expected
            assert 0 < llm.status().accepted_tokens < llm.status().drafted_tokens
            assert_idle(llm)


def test_the_plan_counts_each_of_its_states(toy):
    shards = []

    class Noting(NanFilled):
        def __init__(self, *args):
            super().__init__(*args)
            shards.append(self.decoder.shard.pages.values())

    with start_with(Noting, toy.folder, layers=[1, 3], **INLINE) as llm:
        held = [sum(pages.array.nbytes for pages in shard) for shard in shards]
        assert [stage.kv_bytes for stage in llm.status().stages] == held
    assert [*map(len, shards)] == ([3, 7] if toy.has_slots else [2, 5])


def test_it_has_prefix_hits(toy, expected):
    with start_with(NanFilled, toy.folder, stages=2, **INLINE) as llm:
        llm.generate(PROMPT, greedy(1))
        again = llm.generate(PROMPT, REQUESTS[1][0])
    assert (again.cached_tokens, bits(again)) == (48 if toy.has_slots else 64, expected[0])


def test_it_recovers_from_a_stage_that_loses_all_its_state(toy, expected):
    class Losing(NanFilled):
        def compute(self, step):
            if (self.index, step.epoch, step.sequence) == (1, 0, 20):
                for pages in self.decoder.shard.pages.values():
                    pages.array[:] = float("nan")
                raise RuntimeError("the device was reset")
            return super().compute(step)

    with start_with(Losing, toy.folder, stages=2, chunk=16, **INLINE) as llm:
        assert replies(llm) == expected
        assert llm.status().recoveries == 1


def test_it_is_handed_over_and_saved(toy, expected, tmp_path):
    sides = {"stages": 2, "prefill_stages": 3, "handoff_tokens": 20} | INLINE
    with start_with(NanFilled, toy.folder, **sides) as llm:
        assert replies(llm) == expected
        assert llm.status().handoffs == 2
        llm.save_prefix(PROMPT, tmp_path / "saved")
    steps = []
    with start_with(NanFilled, toy.folder, stages=3, **INLINE) as llm:
        llm.watch_steps(steps.append)
        assert llm.load_prefix(tmp_path / "saved") == 64
        assert bits(llm.generate(PROMPT, REQUESTS[1][0])) == expected[0]
    assert sum(step.prompt_tokens for step in steps) == len(PROMPT) - 64


def test_kernels_that_it_lacks_are_refused_by_name(toy):
    mixer = open_model(str(toy.folder)).checkpoint.spec.mixers[0]
    with refused("Pooling layers have no cuda kernels", "reference"):
        mixer.operations(SimpleNamespace(name="cuda"))


def test_the_coordinator_and_the_cluster_name_no_kind_of_layer():
    kinds = re.compile(
        r"attention|attend|sliding|recurren|delta.?net|mamba|latent|indexer|\bmixers?\b"
        r"|(window|full)[ _]layer|kv[ _]head|head[ _]size",
        re.IGNORECASE,
    )
    paths = [path for top in ("coordinator", "cluster") for path in (CHECKOUT / top).rglob("*.py")]
    named = {str(path): found for path in paths if (found := kinds.findall(path.read_text()))}
    assert paths and not named
