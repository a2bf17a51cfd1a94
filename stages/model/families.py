"""The model families. Each entry says only what differs from Llama.

Settings that a config states, such as sizes, soft caps, experts and RoPE scaling, need no entry.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    name: str  # model_type in config.json
    gguf_name: str | None = None  # general.architecture; None where GGUF uses another family's
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config leaves out
    # Which layers use sliding_window, unless layer_types says. "late" is from max_window_layers
    # on, and "pattern" is all but every sliding_window_pattern-th.
    sliding: Literal["none", "all", "late", "pattern"] = "none"
    # The layer type of all but every full_attention_interval-th layer, unless layer_types says.
    hybrid_with: str | None = None
    # In a layer of its safetensors, the modules that only it has, and their canonical names.
    tensor_names: Mapping[str, str] = field(default_factory=dict)
    ends_with_full_attention: bool = False  # whatever the config says
    has_head_norms: bool = False
    has_post_norms: bool = False
    has_sinks: bool = False
    has_layer_scales: bool = False
    gates_attention: bool = False
    norms_values: bool = False
    scales_scores: bool = True
    renormalises: bool = False  # the shares of its experts, whatever the config says
    shared_mlp: Literal["gated", "normed"] | None = None  # beside the experts
    clamps: bool = False  # its experts' activation
    is_gemma: bool = False  # GELU, and embeddings times sqrt(hidden)
    shifts_norms: bool = False  # safetensors hold their weights less 1
    # In safetensors, gate and up take turns by row, and experts of floats are [inputs, outputs].
    interleaves_experts: bool = False
    gguf_pairs_rope: bool = False  # GGUF keeps a head's rows i and i + half side by side

    def variant(self, name: str, gguf_name: str | None, **changes: Any) -> "Family":
        defaults = {**self.defaults, **changes.pop("defaults", {})}
        return replace(self, name=name, gguf_name=gguf_name, defaults=defaults, **changes)


def _sizes(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv: int | None) -> dict:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
    }


LLAMA = Family(
    "llama",
    "llama",
    _sizes(32000, 4096, 11008, 32, 32, None)
    | {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000},
    gguf_pairs_rope=True,
)
GRANITE = LLAMA.variant("granite", "granite", defaults={"attention_multiplier": 1})
MISTRAL = LLAMA.variant(
    "mistral",
    None,
    defaults=_sizes(32000, 4096, 14336, 32, 32, 8)
    | {"max_position_embeddings": 131072, "sliding_window": 4096},
    sliding="all",
)
MIXTRAL = MISTRAL.variant(
    "mixtral",
    None,
    defaults={"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True},
)
PHI3 = LLAMA.variant(
    "phi3",
    "phi3",
    defaults=_sizes(32064, 3072, 8192, 32, 32, None)
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
    sliding="all",
    gguf_pairs_rope=False,
)
QWEN2 = LLAMA.variant(
    "qwen2",
    "qwen2",
    defaults=_sizes(151936, 4096, 22016, 32, 32, 32)
    | {"max_position_embeddings": 32768}
    | {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28},
    sliding="late",
    gguf_pairs_rope=False,
)
QWEN3 = QWEN2.variant("qwen3", "qwen3", defaults={"head_dim": 128}, has_head_norms=True)
QWEN3_MOE = QWEN2.variant(
    "qwen3_moe",
    "qwen3moe",
    defaults=_sizes(151936, 2048, 6144, 24, 32, 4)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    sliding="all",
    has_head_norms=True,
)
GEMMA = LLAMA.variant(
    "gemma",
    "gemma",
    defaults=_sizes(256000, 3072, 24576, 28, 16, 16)
    | {"head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": True},
    is_gemma=True,
    shifts_norms=True,
    gguf_pairs_rope=False,
)
GEMMA2 = GEMMA.variant(
    "gemma2",
    "gemma2",
    defaults=_sizes(256000, 2304, 9216, 26, 8, 4)
    | {"query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 2}
    | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30},
    sliding="pattern",
    has_post_norms=True,
)
GEMMA3 = GEMMA2.variant(
    "gemma3_text",
    "gemma3",
    defaults={"vocab_size": 262208, "max_position_embeddings": 131072}
    | {"sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 10000}
    | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
    has_head_norms=True,
)
GEMMA4 = GEMMA.variant(
    "gemma4_text",
    "gemma4",
    defaults=_sizes(262144, 2304, 9216, 30, 8, 4)
    | {"max_position_embeddings": 131072, "sliding_window": 512, "sliding_window_pattern": 6}
    | {"global_head_dim": 512, "hidden_size_per_layer_input": 256}
    | {
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 10000},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
            | {"rope_theta": 1e6},
        }
    },
    sliding="pattern",
    ends_with_full_attention=True,
    has_head_norms=True,
    has_post_norms=True,
    has_layer_scales=True,
    norms_values=True,
    scales_scores=False,
    renormalises=True,
    shared_mlp="normed",
    shifts_norms=False,
)
GEMMA4_UNIFIED = GEMMA4.variant(
    "gemma4_unified_text",
    None,
    defaults={"max_position_embeddings": 262144, "sliding_window": 1024}
    | {"hidden_size_per_layer_input": 0},
)
GPT_OSS = LLAMA.variant(
    "gpt_oss",
    "gpt-oss",
    defaults=_sizes(201088, 2880, 2880, 36, 64, 8)
    | {"head_dim": 64, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"sliding_window": 128, "sliding_window_pattern": 2, "rope_theta": 150000}
    | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7, "swiglu_alpha": 1.702}
    | {
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False}
        | {"original_max_position_embeddings": 4096}
    },
    sliding="pattern",
    has_sinks=True,
    renormalises=True,
    clamps=True,
    interleaves_experts=True,
    gguf_pairs_rope=False,
)
QWEN3_5 = LLAMA.variant(
    "qwen3_5_text",
    "qwen35",
    defaults=_sizes(248320, 4096, 12288, 32, 16, 4)
    | {"head_dim": 256, "max_position_embeddings": 32768, "partial_rotary_factor": 0.25}
    | {"full_attention_interval": 4, "linear_conv_kernel_dim": 4}
    | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
    | {"linear_num_value_heads": 32, "linear_value_head_dim": 128},
    hybrid_with="linear_attention",
    has_head_norms=True,
    gates_attention=True,
    shifts_norms=True,
    gguf_pairs_rope=False,
)
QWEN3_5_MOE = QWEN3_5.variant(
    "qwen3_5_moe_text",
    "qwen35moe",
    defaults={"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
    | {"num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    renormalises=True,
    shared_mlp="gated",
)

FAMILIES = (
    *(LLAMA, MISTRAL, MIXTRAL, GRANITE, PHI3, GPT_OSS),
    *(QWEN2, QWEN3, QWEN3_MOE, QWEN3_5, QWEN3_5_MOE),
    *(GEMMA, GEMMA2, GEMMA3, GEMMA4, GEMMA4_UNIFIED),
)
# Models with towers for images or sound: the family of their text part, and whether its head is
# tied unless the config says.
WRAPPERS = {
    "gemma3": (GEMMA3, True),
    "gemma4": (GEMMA4, True),
    "gemma4_unified": (GEMMA4_UNIFIED, True),
    "mistral3": (MISTRAL, True),
    "qwen3_5": (QWEN3_5, False),
    "qwen3_5_moe": (QWEN3_5_MOE, False),
}
