"""Each layer's parts, from settings in the terms of a Hugging Face config.json."""

from dataclasses import replace

from stages.checkpoints.config.fields import MAX_EXPERTS, MAX_HEAD_SIZE, Fields
from stages.checkpoints.config.rope import read_rope, rope_settings
from stages.model.families import Family
from stages.model.layers import Activation, Attention, Clamp, Experts, Mlp, Recurrence, Shared

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads", "intermediate_size")
_MAX_CONV_SIZE = 16


def read_layers(
    family: Family, config: Fields, count: int
) -> tuple[tuple[Attention | Recurrence, ...], tuple[Mlp, ...]]:
    kinds = _layer_kinds(family, config, range(count))
    first_sharing = count - config.count("num_kv_shared_layers", 0, count - 1, least=0)
    mixers: list[Attention | Recurrence] = []
    mlps = []
    for layer, (kind, own) in enumerate(zip(kinds, _layer_settings(config, kinds))):
        mixer: Attention | Recurrence
        if kind == RECURRENT:
            mixer = _read_recurrence(own)
        else:
            mixer = _read_attention(family, own, kind == SLIDING)
            if layer >= first_sharing:
                mixer = _sharing(config, mixer, mixers[:first_sharing])
        mixers.append(next((known for known in mixers if known == mixer), mixer))  # one copy
        mlps.append(_read_mlp(family, own, layer, shares_kv=layer >= first_sharing))
    return tuple(mixers), tuple(mlps)


def _layer_kinds(family: Family, config: Fields, layers: range) -> list[str]:
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if not family.is_recurrent and (family.sliding == "none" or not has_window):
        return [FULL] * len(layers)
    other = RECURRENT if family.is_recurrent else SLIDING
    if kinds := list(config.items("layer_types", str, len(layers))):
        for kind in set(kinds).difference((FULL, other)):
            raise config.unsupported("layer type", kind, (FULL, other))
    elif family.is_recurrent or family.sliding == "pattern":
        key = "full_attention_interval" if family.is_recurrent else "sliding_window_pattern"
        every = config.count(key)
        kinds = [other if (layer + 1) % every else FULL for layer in layers]
    else:
        first = config.count("max_window_layers", least=0) if family.sliding == "late" else 0
        kinds = [SLIDING if layer >= first else FULL for layer in layers]
    return [*kinds[:-1], FULL] if family.ends_with_full_attention else kinds


def _layer_settings(config: Fields, kinds: list[str]) -> list[Fields]:
    """Newer configs list what differs by layer. Older ones give the full layers' sizes."""
    if config.get("per_layer_config") is None:
        full = {"head_dim": config.get("global_head_dim")}
        if config.get("attention_k_eq_v"):
            full["num_key_value_heads"] = config.get("num_global_key_value_heads")
        return [config.with_values(full) if kind == FULL else config for kind in kinds]
    listed, settings = config.section("per_layer_config"), [config] * len(kinds)
    for key in config.get("per_layer_config"):
        if not (key.isdecimal() and len(key) < 9 and int(key) < len(kinds)):
            raise config.invalid("a key of per_layer_config", "the number of a layer", key)
        changes = listed.section(key)
        for name in set(listed.get(key, ())).difference(_PER_LAYER_KEYS):
            raise config.unsupported("setting for one layer", name, _PER_LAYER_KEYS)
        settings[int(key)] = config.with_values({k: changes.get(k) for k in _PER_LAYER_KEYS})
    return settings


def _read_attention(family: Family, config: Fields, slides: bool) -> Attention:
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
        rope=read_rope(rope_settings(config, slides), config, size),
        scale=config.number("attention_multiplier", scale) if family.scales_scores else 1.0,
        window=config.count("sliding_window") if slides else None,
        cap=config.number_if_set("attn_logit_softcapping"),
        has_sinks=family.has_sinks,
        is_gated=family.gates_attention,
        norms_values=family.norms_values,
        values_are_keys=bool(config.get("attention_k_eq_v")) and not slides,
    )


def _sharing(config: Fields, own: Attention, earlier: list[Attention | Recurrence]) -> Attention:
    """It reads the KV of the last layer of its kind that has any."""
    for source, other in reversed([*enumerate(earlier)]):
        if other == own:
            return replace(own, kv_source=source)
    key = "num_kv_shared_layers"
    raise config.invalid(key, "small enough to leave a layer of each kind", config.get(key))


def _read_recurrence(config: Fields) -> Recurrence:
    heads, key_heads = config.count("linear_num_value_heads"), config.count("linear_num_key_heads")
    if heads % key_heads:
        raise config.invalid("linear_num_key_heads", f"a divisor of the {heads} heads", key_heads)
    if _ACTIVATIONS.get(name := config.text("hidden_act", "silu")) != "silu":
        raise config.unsupported("recurrent layers' activation", name, ["silu"])
    return Recurrence(
        num_heads=heads,
        num_key_heads=key_heads,
        head_size=config.count("linear_key_head_dim", most=MAX_HEAD_SIZE),
        value_size=config.count("linear_value_head_dim", most=MAX_HEAD_SIZE),
        conv_size=config.count("linear_conv_kernel_dim", most=_MAX_CONV_SIZE),
        is_tiled=bool(config.get("tiles_value_heads")),  # as GGUF does
    )


def _read_mlp(family: Family, config: Fields, layer: int, shares_kv: bool) -> Mlp:
    activation = _read_activation(family, config)
    widening = 2 if shares_kv and config.get("use_double_wide_mlp") else 1
    count = config.count("num_local_experts", config.get("num_experts", 0), MAX_EXPERTS, least=0)
    is_dense = layer in config.items("mlp_only_layers", int)
    is_dense |= family.shared_mlp == "normed" and not config.get("enable_moe_block")
    if not count or is_dense or (layer + 1) % config.count("decoder_sparse_step", 1):
        return Mlp(widening * config.count("intermediate_size"), activation)
    num_chosen = config.count("top_k_experts", config.get("num_experts_per_tok"), count)
    experts = Experts(count, num_chosen, family.renormalises or bool(config.get("norm_topk_prob")))
    size = config.count("moe_intermediate_size", config.get("intermediate_size"))
    shared = clamp = None
    if family.shared_mlp == "gated":
        shared = Shared(config.count("shared_expert_intermediate_size"), "gated")
    elif family.shared_mlp == "normed":
        shared = Shared(widening * config.count("intermediate_size"), "normed")
    if family.clamps:
        clamp = Clamp(config.number("swiglu_limit"), config.number("swiglu_alpha"))
    return Mlp(size, activation, experts, shared, clamp)


def _read_activation(family: Family, config: Fields) -> Activation:
    if family.is_gemma:  # whose "gelu" means the tanh form
        name = config.text("hidden_activation", config.get("hidden_act", "gelu"))
        name = "gelu_pytorch_tanh" if name == "gelu" else name
    else:
        name = config.text("hidden_act", "silu")
    if name not in _ACTIVATIONS:
        raise config.unsupported("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]
