"""Gives a tiny model a multi-token head under its family's published names, and is its oracle.

The head's layer is a transformers model of one layer. What comes before it is written out here.
"""

import json
import re
import shutil
from functools import cached_property, partial
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from coordinator.scheduler.request import Request
from tests.support import tiny
from tests.support.variants import VARIANTS

HIDDEN = tiny.SIZES["hidden_size"]
_JOIN = ("enorm", "hnorm", "eh_proj")
_QWEN_JOIN = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc")


class Layout(NamedTuple):
    settings: dict  # that make a model of one layer like the head's
    layer: str = "model.layers.{}."  # what the names begin with
    outer: str | None = None  # and those of the join and the last norm, if it differs
    join: tuple[str, ...] = _JOIN
    last_norm: str = "shared_head.norm"
    renamed: tuple[tuple[str, str], ...] = ()


_SPARSE, _INDEXED = {"first_k_dense_replace": 0}, {"layer_types": ["indexed_attention"]}
_QWEN = Layout({"layer_types": ["full_attention"]}, "mtp.layers.0.", "mtp.", _QWEN_JOIN, "norm")
LAYOUTS = {
    "llama-tied": Layout({}),
    **dict.fromkeys(("deepseek-v3", "deepseek-v3.2", "glm4-moe"), Layout(_SPARSE)),
    "glm-5-shared-indexer": Layout(_SPARSE | {"index_topk_pattern": "F"}),
    "glm-5.3": Layout(
        _INDEXED | {"mlp_layer_types": ["sparse"]}, "model.language_model.layers.{}."
    ),
    **dict.fromkeys(("qwen3.5", "qwen3.5-moe", "qwen3-next"), _QWEN),
    "mimo-v2": Layout(
        {"layer_types": ["sliding_attention"], "mlp_layer_types": ["dense"]},
        "model.mtp.layers.0.",
        last_norm="final_layernorm",
        renamed=(("post_attention", "pre_mlp"),),
    ),
    "minimax-m3": Layout(
        _INDEXED | {"mlp_layer_types": ["sparse"]},
        "language_model.model.mtp.layers.0.transformer_layer.",
        "language_model.model.mtp.layers.0.",
        last_norm="final_layernorm",
    ),
    "nemotron-3": Layout(
        {"hybrid_override_pattern": "*E", "num_hidden_layers": 2},
        "mtp.layers.0.",
        last_norm="final_layernorm",
        renamed=(("0.layers.1.", "1."), ("0.final", "1.final")),
    ),
    "deepseek-v4": Layout(
        {"layer_types": ["sliding_attention"], "num_hash_layers": 0},
        "mtp.0.",
        join=("enorm", "hnorm", "e_proj", "h_proj"),
        last_norm="norm",
    ),
    "qwen4": _QWEN._replace(
        settings=_INDEXED | {"ple_layer_ids": []},
        join=(*_QWEN_JOIN[:2], "fc_embedding", "fc_hidden"),
    ),
}


class Headed:
    """`folder` has the variant's model with a random head."""

    def __init__(self, name, plain, folder):
        variant, layout = VARIANTS[name], LAYOUTS[name]
        self.plain, self.folder = plain, shutil.copytree(plain, folder / "model")
        self.name = name
        settings = variant.settings | {"num_hidden_layers": 1} | layout.settings
        self.own = tiny.make_model(folder / "layer", variant.model_type, **settings)
        config = json.loads((plain / "config.json").read_text())
        text = config.get("text_config", config)
        layout = layout._replace(layer=layout.layer.format(text.get("num_hidden_layers")))
        torch.manual_seed(1)
        self._has_streams = len(layout.join) == 4
        self._shift = 1 - tiny.neutral(variant.model_type, "norm.weight")
        widths = (HIDDEN, HIDDEN * config.get("hc_count", 1))
        self.join = [torch.rand(width) + 0.5 - self._shift for width in widths]
        shapes = [(HIDDEN, HIDDEN)] * 2 if self._has_streams else [(HIDDEN, 2 * HIDDEN)]
        self.join += [0.1 * torch.randn(shape) for shape in shapes]
        tensors = load_file(plain / "model.safetensors") | self._tensors(layout)
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        text.update(num_nextn_predict_layers=1, num_mtp_layers=1)
        (self.folder / "config.json").write_text(json.dumps(config))

    @cached_property
    def model(self):
        return tiny.Oracle(self.folder).model

    @cached_property
    def _inner(self):
        decoder = tiny.Oracle(self.own).model.get_decoder()
        if self.name == "glm-5.3":  # its head has one residual stream
            decoder.layers[0].forward = partial(_without_streams, decoder.layers[0])
        return decoder

    def _tensors(self, layout):
        outer, tensors = layout.outer or layout.layer, {}
        for name, tensor in load_file(self.own / "model.safetensors").items():
            name = re.sub(r"^(model\.|language_model\.|backbone\.)+", "", name)
            if not self._has_streams and re.search(r"hc_|_hc", name):
                continue
            if name.startswith("layers."):
                tensors[layout.layer + name.removeprefix("layers.0.")] = tensor
            elif name.startswith("norm"):
                tensors[f"{outer}{layout.last_norm}.weight"] = tensor
            elif name.startswith(("hc_head", "hyper_connection")):
                tensors[outer + name] = tensor
        tensors |= {f"{outer}{name}.weight": own for name, own in zip(layout.join, self.join)}
        for old, new in layout.renamed:
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        return tensors

    @torch.no_grad()
    def chain(self, ids, count, run_head=None):
        """The greedy guesses at what follows `ids`, with their probabilities."""
        decoder, guesses = self.model.get_decoder(), []
        _, hidden = self._run(decoder, input_ids=torch.tensor([ids[:-1]]))
        hidden = torch.cat([torch.zeros_like(hidden[:, :1]), hidden], 1)
        for _ in range(count):
            final, following = (run_head or self._run_head)(torch.tensor([ids]), hidden)
            best = self.model.lm_head(final[0, -1]).softmax(-1).max(-1)
            guesses.append((best.indices.item(), best.values.item()))
            ids, hidden = [*ids, guesses[-1][0]], torch.cat([hidden, following[:, -1:]], 1)
        return guesses

    def _run(self, decoder, **inputs):
        """The final rows, and those that the head takes."""
        outputs = []
        with decoder.layers[-1].register_forward_hook(lambda *call: outputs.append(call[-1])):
            final = decoder(**inputs, use_cache=False).last_hidden_state
        return final, outputs[0] if self._has_streams else final

    def _run_head(self, ids, hidden):
        token = self._norm(self.model.get_input_embeddings()(ids), self.join[0])
        rows = self._norm(hidden, self.join[1])
        if not self._has_streams:
            joined = torch.cat([token, rows[..., 0, :]], -1) @ self.join[2].T
            return self._run(self._inner, inputs_embeds=joined)
        joined = (rows @ self.join[3].T + token[:, :, None] @ self.join[2].T).view(hidden.shape)
        layer = self._inner.layers[0]
        with layer.register_forward_pre_hook(lambda _, inputs: (joined, *inputs[1:])):
            return self._run(self._inner, input_ids=ids)

    def _norm(self, x, weight):
        """[1, tokens, streams, hidden], without the streams for an embedding."""
        config = self.model.config.get_text_config()
        eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_epsilon
        rows = x.reshape(*x.shape[:2], -1, HIDDEN)
        rows = torch.rms_norm(rows, [HIDDEN], eps=eps) * (weight.view(-1, HIDDEN) + self._shift)
        return rows[..., 0, :] if weight is self.join[0] else rows


def _without_streams(layer, streams, **options):
    x = streams[..., 0, :]
    x = x + layer.self_attn(hidden_states=layer.input_layernorm(x), **options)[0]
    x = x + layer.mlp(layer.post_attention_layernorm(x))
    return x[..., None, :].expand_as(streams), None


def record_guesses(monkeypatch):
    """Returns a list that gets the tokens so far and the head's guesses, from every engine.

    A random head is never sure, so chains are let go on, and asked for whether they pay or not.
    """
    seen, accept = [], Request.accept

    def spy(request, sample):
        accept(request, sample)
        if sample.guesses:
            seen.append((tuple(request.token_ids), [*map(tuple, sample.guesses)]))

    monkeypatch.setattr(Request, "accept", spy)
    monkeypatch.setattr(Request, "num_guesses", property(lambda _: 3, lambda *_: None))
    monkeypatch.setattr("stages.model.mtp.chain._LEAST_CHANCE", 0)
    return seen
