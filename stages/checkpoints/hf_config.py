"""A spec from settings in the terms of a Hugging Face config.json.

The other formats translate their headers into these terms, so there is one reading of them.
"""

import math
from typing import Literal

from stages.checkpoints.fields import MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LAYERS, Fields
from stages.checkpoints.rope_config import read_rope
from stages.model.families import FAMILIES, WRAPPERS, Family
from stages.model.spec import Attention, Experts, Mlp, ModelSpec

_ACTIVATIONS: dict[str, Literal["silu", "gelu_tanh"]] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def find_family(config: Fields) -> tuple[Family, Fields]:
    """The family, and the text model's settings with that family's defaults filled in."""
    name = config.text("model_type")
    if name in WRAPPERS:
        is_tied = config.get("tie_word_embeddings", True)
        config = config.section("text_config").with_defaults({"tie_word_embeddings": is_tied})
        name = config.text("model_type", WRAPPERS[name].name)
    families = {family.name: family for family in FAMILIES}
    if name not in families:
        raise config.unsupported("architecture", name, families)
    return families[name], config.with_defaults(families[name].defaults)


def read_spec(family: Family, config: Fields) -> ModelSpec:
    if config.get("use_bidirectional_attention"):
        raise config.unsupported("attention", "bidirectional", ["causal"])
    hidden = config.count("hidden_size")
    layers = range(config.count("num_hidden_layers", most=MAX_LAYERS))
    is_sliding = _sliding_layers(family, config, layers)
    kinds = {slides: _read_attention(config, slides) for slides in set(is_sliding)}
    return ModelSpec(
        family=family.name,
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        context=_read_context(config),
        norm_eps=config.number("rms_norm_eps"),
        attention=tuple(kinds[slides] for slides in is_sliding),
        mlps=tuple(_read_mlp(family, config, layer) for layer in layers),
        has_head_norms=family.has_head_norms,
        has_post_norms=family.has_post_norms,
        embedding_scale=config.number(
            "embedding_multiplier", math.sqrt(hidden) if family.is_gemma else 1
        ),
        residual_scale=config.number("residual_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
        logit_cap=config.number_if_set("final_logit_softcapping"),
    )


def _read_context(config: Fields) -> int:
    """Qwen's users add YaRN to a config without raising max_position_embeddings."""
    context, rope = config.count("max_position_embeddings"), _rope_settings(config, False)
    if rope.get("rope_type", rope.get("type")) == "yarn" and rope.get("factor"):
        original = rope.count("original_max_position_embeddings", context)
        return max(context, int(original * rope.number("factor")))
    return context


def _sliding_layers(family: Family, config: Fields, layers: range) -> list[bool]:
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if family.sliding == "none" or not has_window:
        return [False] * len(layers)
    if kinds := config.items("layer_types", str, len(layers)):
        known = ("full_attention", "sliding_attention")
        for kind in set(kinds).difference(known):
            raise config.unsupported("layer type", kind, known)
        return [kind == "sliding_attention" for kind in kinds]
    if family.sliding == "pattern":
        return [(layer + 1) % config.count("sliding_window_pattern") != 0 for layer in layers]
    first = config.count("max_window_layers", least=0) if family.sliding == "late" else 0
    return [layer >= first for layer in layers]


def _read_attention(config: Fields, slides: bool) -> Attention:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
    size = config.count("head_dim", config.count("hidden_size") // heads, MAX_HEAD_SIZE)
    scale = config.number("query_pre_attn_scalar", size) ** -0.5
    return Attention(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=size,
        rope=read_rope(_rope_settings(config, slides), config, size),
        scale=config.number("attention_multiplier", scale),
        window=config.count("sliding_window") if slides else None,
        cap=config.number_if_set("attn_logit_softcapping"),
    )


def _rope_settings(config: Fields, slides: bool) -> Fields:
    """transformers 5 keeps them in rope_parameters, perhaps by kind of layer. 4 scatters them."""
    new, kind = (
        config.section("rope_parameters"),
        "sliding_attention" if slides else "full_attention",
    )
    is_by_kind = new.get("full_attention") or new.get("sliding_attention")
    if slides and config.get("rope_local_base_freq"):
        return new.section(kind).with_defaults({"rope_theta": config.get("rope_local_base_freq")})
    new = new.section(kind) if is_by_kind else new
    shared = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    shared = {key: new.get(key, value) for key, value in shared.items()}
    return (config.section("rope_scaling") if config.get("rope_scaling") else new).with_defaults(
        shared
    )


def _read_mlp(family: Family, config: Fields, layer: int) -> Mlp:
    if family.is_gemma:  # whose "gelu" means the tanh form
        name = config.text("hidden_activation", config.get("hidden_act", "gelu"))
        name = "gelu_pytorch_tanh" if name == "gelu" else name
    else:
        name = config.text("hidden_act", "silu")
    if name not in _ACTIVATIONS:
        raise config.unsupported("activation", name, _ACTIVATIONS)
    count = config.count("num_local_experts", config.get("num_experts", 0), MAX_EXPERTS, least=0)
    is_dense = layer in config.items("mlp_only_layers", int)
    if not count or is_dense or (layer + 1) % config.count("decoder_sparse_step", 1):
        return Mlp(config.count("intermediate_size"), _ACTIVATIONS[name])
    num_chosen = config.count("num_experts_per_tok", most=count)
    experts = Experts(count, num_chosen, bool(config.get("norm_topk_prob")))
    size = config.count("moe_intermediate_size", config.get("intermediate_size"))
    return Mlp(size, _ACTIVATIONS[name], experts)
