"""One tiny model for each family and each feature."""

from dataclasses import dataclass, field

ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Variant:
    model_type: str
    settings: dict = field(default_factory=dict)
    # Ways to turn a feature off: changes to config.json, or a pattern of parameters to blank.
    off: tuple = ()
    has_gguf: bool = True
    in_llama_cpp: dict = field(default_factory=dict)  # changes that give what it computes


def rope(kind="default", theta=10000.0, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **more}}


def yarn(**more):
    return rope("yarn", factor=32.0, **{ORIGINAL: 32}, **more)


def longrope(pairs, **more):
    short, long = [1 + i / 10 for i in range(pairs)], [2.0 + i for i in range(pairs)]
    return rope("longrope", short_factor=short, long_factor=long, **more) | {ORIGINAL: 32}


def gemma3_rope(full, local):
    kinds = {"full_attention": full, "sliding_attention": local}
    return {"rope_parameters": {kind: r["rope_parameters"] for kind, r in kinds.items()}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 32})
WIDE = {"num_attention_heads": 8, "head_dim": 16}  # where a wrong order of q and k rows shows
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
NO_WINDOW = {"sliding_window": 1024}
QWEN_WINDOW = {"sliding_window": 8, "max_window_layers": 3}
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
GPT_OSS = {"head_dim": 16, "sliding_window": 8, "num_local_experts": 5, "num_experts_per_tok": 2}
GPT_OSS |= {"intermediate_size": 32} | yarn(truncate=False)
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "layer_types": [f"{'full' if i in (1, 4, 6) else 'sliding'}_attention" for i in range(7)],
    "hidden_size_per_layer_input": 0,
    "initializer_range": 0.1,
}
LAYER_INPUTS = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 32}
QWEN3_5 = {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "full_attention_interval": 3,
    "initializer_range": 0.08,  # recurrent layers magnify rounding
}

VARIANTS = {
    "llama": Variant("llama", WIDE | rope(theta=500000.0), (rope(),)),
    "llama-tied": Variant("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-odd-sizes": Variant(
        "llama",
        {"hidden_size": 60, "intermediate_size": 172, "num_attention_heads": 5, "head_dim": 12}
        | {"num_key_value_heads": 1, "vocab_size": 301},
    ),
    "llama-biases": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True}, (r"attn.*bias", r"mlp.*bias")
    ),
    "llama-linear": Variant("llama", rope("linear", factor=4.0), (rope(),)),
    "llama-llama3": Variant("llama", LLAMA3, (rope(),)),
    "llama-yarn": Variant("llama", yarn(), (rope(), yarn(attention_factor=1.0))),
    "llama-yarn-betas": Variant(
        "llama",
        yarn(beta_fast=2.0, beta_slow=0.3, truncate=False, attention_factor=1.2),
        (
            yarn(beta_slow=0.3, truncate=False, attention_factor=1.2),
            yarn(beta_fast=2.0, truncate=False, attention_factor=1.2),
            yarn(beta_fast=2.0, beta_slow=0.3, attention_factor=1.2),
        ),
        has_gguf=False,
    ),
    "llama-yarn-mscale": Variant(
        "llama", yarn(mscale=1.0, mscale_all_dim=0.5), (yarn(),), has_gguf=False
    ),
    "mistral": Variant("mistral", {"sliding_window": None}),
    "mistral-window": Variant("mistral", {"sliding_window": 8}, (NO_WINDOW,), has_gguf=False),
    "granite": Variant("granite", GRANITE, tuple({key: 1.0} for key in GRANITE)),
    "phi3": Variant("phi3"),
    "phi3-window": Variant("phi3", {"sliding_window": 8}, (NO_WINDOW,)),
    "phi3-longrope": Variant("phi3", longrope(8), (rope(), longrope(8, attention_factor=1.0))),
    "phi4-mini": Variant(
        "phi3",
        longrope(6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True},
        (longrope(8, partial_rotary_factor=1.0),),
    ),
    "qwen2": Variant(  # its window is not switched on
        "qwen2", WIDE | QWEN_WINDOW | {"hidden_size": 128, "initializer_range": 0.1}, ("bias",)
    ),
    "qwen2-window": Variant(
        "qwen2", QWEN_WINDOW | {"use_sliding_window": True}, (NO_WINDOW,), has_gguf=False
    ),
    "qwen3": Variant("qwen3", WIDE, ("q_norm", "k_norm")),
    "qwen3-wide-heads": Variant("qwen3", {"head_dim": 32}),
    "gemma": Variant("gemma", {"head_dim": 32}, ({"hidden_act": "silu"}, "norm")),
    "gemma2": Variant(
        "gemma2",
        GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0},
        (
            NO_WINDOW,
            {"attn_logit_softcapping": None},
            {"final_logit_softcapping": None},
            {"query_pre_attn_scalar": 64},
            {"layer_types": ["sliding_attention"] * 7},
            "post_attention_layernorm",
            "post_feedforward_layernorm",
        ),
    ),
    "gemma2-query-scale": Variant(
        "gemma2", GEMMA | {"query_pre_attn_scalar": 50}, (GEMMA,), has_gguf=False
    ),
    "gemma3": Variant(
        "gemma3_text",
        GEMMA | gemma3_rope(rope("linear", 1e6, factor=8.0), rope()),
        (
            NO_WINDOW,
            gemma3_rope(rope(theta=1e6), rope()),
            gemma3_rope(rope("linear", 1e6, factor=8.0), rope(theta=1e6)),
            "q_norm",
        ),
    ),
    "mixtral": Variant(
        "mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, ({"num_experts_per_tok": 4},)
    ),
    "qwen3-moe": Variant(
        "qwen3_moe", EXPERTS | {"norm_topk_prob": True}, ({"norm_topk_prob": False},)
    ),
    "qwen3-moe-some-dense": Variant(
        "qwen3_moe", EXPERTS | {"decoder_sparse_step": 2, "mlp_only_layers": [3]}, has_gguf=False
    ),
    "gpt-oss": Variant(
        "gpt_oss",
        GPT_OSS,
        (NO_WINDOW, yarn(), "sinks", "router.bias", "gate_up_proj_bias", "down_proj_bias"),
        in_llama_cpp=yarn(),
    ),
    "gpt-oss-clamp": Variant(  # which GGUF does not store
        "gpt_oss",
        GPT_OSS | {"swiglu_limit": 0.8, "swiglu_alpha": 1.2, "intermediate_size": 20},
        ({"swiglu_limit": 7.0}, {"swiglu_alpha": 1.702}),
        has_gguf=False,
    ),
    "gemma4": Variant(
        "gemma4_text",
        GEMMA4
        | LAYER_INPUTS
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 4.0},
        (
            NO_WINDOW,
            gemma3_rope(rope(theta=1e6), rope()),
            "layer_scalar",
            "embed_tokens_per_layer",
            "per_layer_model_projection",
            "per_layer_projection_norm",
        ),
    ),
    "gemma4-moe": Variant(
        "gemma4_text",
        GEMMA4 | GEMMA4_EXPERTS | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        ("router.scale", "per_expert_scale", "layernorm_1", "pre_feedforward_layernorm_2"),
    ),
    "qwen3.5": Variant(
        "qwen3_5_text",
        QWEN3_5,
        (rope(partial_rotary_factor=1.0), "A_log", "dt_bias", "in_proj_b", "linear_attn.norm"),
    ),
    "qwen3.5-moe": Variant(
        "qwen3_5_moe_text",
        QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 64},
        ("shared_expert_gate", "shared_expert.up"),
    ),
    "qwen3.5-odd-sizes": Variant(
        "qwen3_5_text",
        QWEN3_5
        | {"linear_key_head_dim": 12, "linear_value_head_dim": 37, "linear_conv_kernel_dim": 3}
        | {"head_dim": 24, "attention_bias": True},
        has_gguf=False,
    ),
}
