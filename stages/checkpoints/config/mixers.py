"""The registry of mixers: how each type of layer is read from a config."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from stages.checkpoints.config.dialects import SPARSE
from stages.checkpoints.config.fields import MAX_HEAD_SIZE, Fields
from stages.checkpoints.config.indexers import MAX_RATE, read_indexer
from stages.checkpoints.config.recurrences import read_delta_net, read_kimi_delta, read_mamba
from stages.checkpoints.config.rope import read_rope, rope_settings
from stages.exact_math import power
from stages.model.families import Family
from stages.model.mixers.attention.mixer import (
    Attention,
    FullAttention,
    QueryGrowth,
    SlidingAttention,
)
from stages.model.mixers.keys.compressor import Compressor
from stages.model.mixers.latent.compressed import CompressedAttention
from stages.model.mixers.latent.mixer import LatentAttention
from stages.model.mixers.mixer import Mixer, NoMixer
from stages.model.rope import NO_ROPE, Rope, yarn_scale
from stages.model.spec import ModelSpec

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
LATENT, INDEXED = "latent_attention", "indexed_attention"
_MAX_RANK = 1024


def _read_full(family: Family, config: Fields) -> Mixer:
    settings = _attention_settings(family, config, slides=False)
    return FullAttention(**settings, values_are_keys=bool(config.get("attention_k_eq_v")))


def _read_sliding(family: Family, config: Fields) -> Mixer:
    settings = _attention_settings(family, config, slides=True)
    return SlidingAttention(**settings, window=config.count("sliding_window"))


def _read_indexed(family: Family, config: Fields) -> Mixer:
    settings = _attention_settings(family, config, slides=False)
    return FullAttention(**settings, indexer=read_indexer(family, config, settings["rope"].width))


def _read_latent(family: Family, config: Fields) -> Mixer:
    key_size = config.count("qk_nope_head_dim", most=MAX_HEAD_SIZE)
    width = config.count("qk_rope_head_dim", most=MAX_HEAD_SIZE, least=0)
    rope = rope_settings(config, False)
    scale = power(key_size + width, -0.5)
    if width and rope.get("rope_type", rope.get("type", "default")) != "default":
        own = yarn_scale(rope.number("factor", 1), rope.number_if_set("mscale_all_dim") or 0)
        scale *= own * own
    return LatentAttention(
        num_heads=config.count("num_attention_heads"),
        q_rank=config.count("q_lora_rank", 0, least=0),
        rank=config.count("kv_lora_rank", most=_MAX_RANK),
        key_size=key_size,
        value_size=config.count("v_head_dim", most=MAX_HEAD_SIZE),
        rope=read_rope(rope, config, width) if width else Rope(((),)),
        scale=config.number("attention_multiplier", scale),
        turns_neighbours=bool(config.get("rope_interleave")),
        indexer=read_indexer(family, config, width) if family.indexer else None,
        is_split=bool(config.get("splits_kv_b")),  # as GGUF does
        norm_eps=config.number("latent_norm_eps", LatentAttention.norm_eps),
    )


def _read_compressed(family: Family, config: Fields) -> Mixer:
    heads, size = config.count("num_attention_heads"), config.count("head_dim", most=_MAX_RANK)
    if heads * size % (groups := config.count("o_groups")):
        raise config.invalid("o_groups", f"a divisor of the heads' {heads * size} columns", groups)
    kind, compressor, indexer = config.text("layer_type"), None, None
    rope = read_rope(rope_settings(config, kind == SLIDING), config, size)
    if kind != SLIDING:
        rate = config.section("compress_rates").count(kind, most=MAX_RATE)
        compressor = Compressor(rate, size, overlaps=kind == SPARSE)
        if kind == SPARSE:
            indexer = read_indexer(family, config.with_values({"compress_rate": rate}), rope.width)
    return CompressedAttention(
        num_heads=heads,
        head_size=size,
        q_rank=config.count("q_lora_rank"),
        num_groups=groups,
        output_rank=config.count("o_lora_rank"),
        window=config.count("sliding_window"),
        rope=rope,
        scale=power(size, -0.5),
        compressor=compressor,
        indexer=indexer,
    )


# By the name that a config's layer_types has for it. A reader gets that layer's own settings.
MIXERS: dict[str, Callable[[Family, Fields], Mixer]] = {
    FULL: _read_full,
    SLIDING: _read_sliding,
    INDEXED: _read_indexed,
    LATENT: _read_latent,
    "compressed_attention": _read_compressed,
    RECURRENT: read_delta_net,
    "kimi_delta_attention": read_kimi_delta,
    "mamba": read_mamba,
    "none": lambda family, config: NoMixer(),
}


def sharing_kv(config: Fields, own: Mixer, earlier: Sequence[Mixer]) -> Mixer:
    """Attention that reads the KV of the last layer of its kind that has any."""
    if not isinstance(own, Attention) or own.indexer:
        return own
    for source, other in reversed([*enumerate(earlier)]):
        if other == own:
            return replace(own, kv_source=source)
    key = "num_kv_shared_layers"
    raise config.invalid(key, "small enough to leave a layer of each kind", config.get(key))


def head_size_of(spec: ModelSpec) -> int:
    """For formats that reorder the rows of each head, which all have one size there."""
    return next(mixer.head_size for mixer in spec.mixers if isinstance(mixer, Attention))


def _attention_settings(family: Family, config: Fields, slides: bool) -> dict[str, Any]:
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
    size = config.count("head_dim", config.count("hidden_size") // heads, MAX_HEAD_SIZE)
    scale = power(config.number("query_pre_attn_scalar", size), -0.5)
    value_size = config.count("v_head_dim", size, size)
    if family.gates_attention and value_size != size:
        raise config.invalid("v_head_dim", f"{size}, the size of a head's gate", value_size)
    rope, growth = rope_settings(config, slides), None
    if rate := rope.number_if_set("llama_4_scaling_beta"):
        growth = QueryGrowth(rate, rope.count("original_max_position_embeddings"))
    sinks_key = f"add_{'swa' if slides else 'full'}_attention_sink_bias"
    return {
        "num_heads": heads,
        "num_kv_heads": kv_heads,
        "head_size": size,
        "rope": NO_ROPE if config.get("skips_rope") else read_rope(rope, config, size),
        "scale": config.number("attention_multiplier", scale) if family.scales_scores else 1.0,
        "cap": config.number_if_set("attn_logit_softcapping"),
        "has_sinks": family.has_sinks or bool(config.get(sinks_key)),
        "is_gated": family.gates_attention,
        "norms_values": family.norms_values,
        "own_value_size": None if value_size == size else value_size,
        "value_scale": config.number("attention_value_scale", 1),
        "norms_across_heads": family.norms_across_heads,
        "query_growth": growth,
    }
