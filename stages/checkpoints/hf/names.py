"""What Hugging Face checkpoints call their tensors."""

from dataclasses import replace

from stages.checkpoints.hf.own_names import OWN_INNER, OWN_OUTER, OWN_SKIPPED
from stages.checkpoints.names import Naming
from stages.model.families import Family

_PARTS = ("gate", "up", "gate_up", "down")
_TOWERS = (  # for images and sound, and the heads that predict several tokens
    *("vision_tower", "multi_modal_projector", "visual", "vision_embedder", "embed_vision"),
    *("audio_tower", "embed_audio", "mm_projector", "patch_merge_mlp", "mtp"),
)
_NAMING = Naming(
    # transformers saves Kimi K2.5's layers as "blocks".
    pattern=r"(?:model\.|language_model\.|backbone\.)*(?:(?:layers|blocks)\.(\d{1,9})\.)?"
    r"(.+?)(?:\.weight|([._]bias))?",
    outer={
        "embed_tokens": "embedding",
        "norm": "final_norm",
        "lm_head": "head",
        "embed_tokens_per_layer": "input_table",
        "per_layer_model_projection": "input_projection",
        "per_layer_projection_norm": "input_norm",
    },
    inner={
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "mlp_norm",
        **{f"self_attn.{name}": name for name in ("q_norm", "k_norm", "sinks")},
        **{f"self_attn.{name}_proj": name for name in ("q", "k", "v", "qkv", "o")},
        "self_attn.attention_sink_bias": "sinks",
        "self_attn.q_a_proj": "q_a",
        "self_attn.q_a_layernorm": "q_a_norm",
        "self_attn.q_b_proj": "q",
        "self_attn.kv_a_proj_with_mqa": "kv_a",
        "self_attn.kv_a_layernorm": "kv_a_norm",
        "self_attn.kv_b_proj": "kv_b",
        "self_attn.indexer.wq_b": "index_q",
        "self_attn.indexer.wk": "index_k",
        "self_attn.indexer.k_norm": "index_k_norm",
        "self_attn.indexer.weights_proj": "index_weights",
        "linear_attn.in_proj_qkvz": "qkvz",
        "linear_attn.in_proj_ba": "strength_decay",
        "linear_attn.in_proj_qkv": "qkv",
        "linear_attn.in_proj_z": "output_gate",
        "linear_attn.in_proj_b": "strength",
        "linear_attn.in_proj_a": "decay",
        "linear_attn.dt": "decay",  # as dt_bias
        "linear_attn.A_log": "log_rates",
        "linear_attn.conv1d": "conv",
        "linear_attn.norm": "output_norm",
        "linear_attn.out_proj": "o",
        **dict.fromkeys(("mlp.gate", "mlp.router", "router.proj"), "router"),
        **{f"block_sparse_moe.{name}": "router" for name in ("gate", "router", "router.layer")},
        **{f"{m}.e_score_correction": "choice" for m in ("mlp", "mlp.gate", "block_sparse_moe")},
        "block_sparse_moe.input_linear": "experts.gate_up",
        "block_sparse_moe.output_linear": "experts.down",
        "block_sparse_moe.experts.{}.w1": "experts.{}.gate",
        "block_sparse_moe.experts.{}.w2": "experts.{}.down",
        "block_sparse_moe.experts.{}.w3": "experts.{}.up",
        **{
            f"mlp.{owner}{name}_proj": name
            for owner in ("", "shared_expert.", "shared_experts.")
            for name in _PARTS
        },
        **{
            f"{module}{owner}{name}_proj": owner + name
            for module in ("", "mlp.", "moe.", "block_sparse_moe.")
            for owner in ("experts.", "experts.{}.")
            for name in _PARTS
        },
        "mlp.shared_expert_gate": "shared_router",
        "router.scale": "router_norm",
        "router.per_expert_scale": "expert_scales",
        "pre_feedforward_layernorm_2": "experts_norm",
        "post_feedforward_layernorm_1": "shared_post_norm",
        "post_feedforward_layernorm_2": "experts_post_norm",
        "per_layer_input_gate": "input_gate",
        "per_layer_projection": "input_down",
        "post_per_layer_input_norm": "input_post_norm",
        "layer_scalar": "scale",
    },
    skipped=rf".*\.rotary_emb\.\w*inv_freq$|(model\.|language_model\.)*({'|'.join(_TOWERS)})\.",
)
_POST_NORMS = {  # where a branch has a norm at both ends, the names shift
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_post_norm",
}


def naming_of(family: Family, mtp_layers: range = range(0)) -> Naming:
    """Those layers come after the model's own, and predict several tokens."""
    inner = {**_NAMING.inner, **(_POST_NORMS if family.has_post_norms else {})}
    inner |= OWN_INNER.get(family.name, {})
    heads = [rf"(model\.|language_model\.)*layers\.{layer}\." for layer in mtp_layers]
    return replace(
        _NAMING,
        outer={**_NAMING.outer, **OWN_OUTER.get(family.name, {})},
        inner=inner,
        skipped="|".join([_NAMING.skipped, *heads, *OWN_SKIPPED.get(family.name, ())]),
        interleaves_experts=family.interleaves_experts,
        transposes_experts=family.transposes_experts,
    )
