"""Each layer's parts, from settings in the terms of a Hugging Face config.json."""

from stages.checkpoints.config.fields import MAX_EXPERTS, Fields
from stages.checkpoints.config.mixers import ACTIVATIONS, FULL, MIXERS, SLIDING, sharing_kv
from stages.model.families import Family
from stages.model.mixers.mixer import Mixer
from stages.model.mlp import Clamp, Experts, Mlp, Shared
from stages.model.part import Activation

_PER_LAYER_KEYS = ("head_dim", "num_key_value_heads", "intermediate_size")


def read_layers(
    family: Family, config: Fields, count: int
) -> tuple[tuple[Mixer, ...], tuple[Mlp, ...]]:
    kinds = _layer_kinds(family, config, range(count))
    first_sharing = count - config.count("num_kv_shared_layers", 0, count - 1, least=0)
    mixers: list[Mixer] = []
    mlps = []
    for layer, (kind, own) in enumerate(zip(kinds, _layer_settings(config, kinds))):
        mixer = MIXERS[kind](family, own)
        if layer >= first_sharing:
            mixer = sharing_kv(config, mixer, mixers[:first_sharing])
        mixers.append(next((known for known in mixers if known == mixer), mixer))  # one copy
        mlps.append(_read_mlp(family, own, layer, shares_kv=layer >= first_sharing))
    return tuple(mixers), tuple(mlps)


def _layer_kinds(family: Family, config: Fields, layers: range) -> list[str]:
    has_window = config.get("sliding_window") and config.get("use_sliding_window", True)
    if not family.hybrid_with and (family.sliding == "none" or not has_window):
        return [FULL] * len(layers)
    other = family.hybrid_with or SLIDING
    if kinds := list(config.items("layer_types", str, len(layers))):
        for kind in set(kinds).difference((FULL, other)):
            raise config.unsupported("layer type", kind, (FULL, other))
    elif family.hybrid_with or family.sliding == "pattern":
        key = "full_attention_interval" if family.hybrid_with else "sliding_window_pattern"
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
    if name not in ACTIVATIONS:
        raise config.unsupported("activation", name, ACTIVATIONS)
    return ACTIVATIONS[name]
