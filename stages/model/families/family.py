"""What can differ between families."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    name: str  # model_type in config.json
    gguf_name: str | None = None  # general.architecture; None where GGUF uses another family's
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for what a config leaves out
    # Which layers use sliding_window, unless layer_types says. "late" is from max_window_layers
    # on, "pattern" is all but every sliding_window_pattern-th, and "listed" needs a list.
    sliding: Literal["none", "all", "late", "pattern", "listed"] = "none"
    full_type: str = "full_attention"  # the layer type of those that see every token
    # The layer type of all but every full_attention_interval-th layer, unless layer_types says.
    hybrid_with: str | None = None
    # In place of those three: the mixer for each name that layer_types may have.
    layer_kinds: Mapping[str, str] = field(default_factory=dict)
    ends_with_full_attention: bool = False  # whatever the config says
    has_head_norms: bool = False  # unless use_qk_norm is false
    norms_across_heads: bool = False
    has_post_norms: bool = False
    has_sinks: bool = False
    differs_when_sliding: bool = False  # those layers have the settings that begin with "swa_"
    skips_rope: bool = False  # in the layers that no_rope_layers or its interval names
    indexer: str | None = None  # its kind, in the layers that can have one
    streams: Literal["sinkhorn", "sinkhorn with a mean", "gated"] | None = None
    has_layer_scales: bool = False
    gates_attention: bool = False
    norms_values: bool = False
    scales_scores: bool = True
    renormalises: bool = False  # the shares of its experts, whatever the config says
    has_biased_router: bool = False
    shared_mlp: Literal["plain", "gated", "normed"] | None = None  # beside the experts
    router_scoring: Literal["sigmoid", "sqrtsoftplus"] = "sigmoid"  # if it is biased
    clamp_offset: float | None = None  # if its MLPs' activation is clamped
    gates_mlps: bool = True
    is_gemma: bool = False  # GELU, and embeddings times sqrt(hidden)
    shifts_norms: bool = False  # safetensors hold their weights less 1
    # In safetensors, gate and up take turns by row, and experts of floats are [inputs, outputs].
    interleaves_experts: bool = False
    transposes_experts: bool = False  # safetensors may stack them as [inputs, outputs]
    gguf_pairs_rope: bool = False  # GGUF keeps a head's rows i and i + half side by side

    def variant(self, name: str, gguf_name: str | None, **changes: Any) -> "Family":
        defaults = {**self.defaults, **changes.pop("defaults", {})}
        return replace(self, name=name, gguf_name=gguf_name, defaults=defaults, **changes)


def sizes(vocab: int, hidden: int, mlp: int, layers: int, heads: int, kv: int | None) -> dict:
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
    }
