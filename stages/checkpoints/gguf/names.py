"""What GGUF files call their tensors."""

import re
from collections.abc import Container, Mapping
from dataclasses import replace

from stages.checkpoints.gguf.rope import ROPE_TENSORS
from stages.checkpoints.names import Naming
from stages.model.families.deepseek import NEMOTRON_H
from stages.model.spec import ModelSpec
from stages.tensors.tensor import Tensor

_STREAMS = {"_fn": "_hc", "_base": "_hc_base", "_scale": "_hc_scale"}
_STREAMS |= {f"_{name}": f"_hc_{name}" for name in ("norm", "down", "up", "inject", "down_inject")}
_NAMING = Naming(
    # ssm_dt is a bias with or without that suffix, which Ollama's files leave out.
    pattern=r"(?:blk\.(\d{1,9})\.)?(.+?)(?:\.weight|(?<=ssm_dt)\.bias|(\.bias))?",
    outer={
        "token_embd": "embedding",
        "output_norm": "final_norm",
        "output": "head",
        "per_layer_token_embd": "input_table",
        "per_layer_model_proj": "input_projection",
        "per_layer_proj_norm": "input_norm",
        **{f"output_hc{own}": f"head{name}" for own, name in _STREAMS.items()},
    },
    inner={
        "attn_norm": "attn_norm",
        **{f"attn_{name}": name for name in ("q", "k", "v", "qkv", "q_norm", "k_norm", "sinks")},
        "attn_output": "o",
        "attn_gate": "output_gate",
        **{f"attn_{name}": name for name in ("q_a", "q_a_norm", "kv_a_norm", "kv_b", "k_b", "v_b")},
        "attn_q_b": "q",
        "attn_kv_a_mqa": "kv_a",
        "attn_kv": "kv_a",
        "attn_output_a": "o_a",
        "attn_output_b": "o",
        "attn_compressor_kv": "entry_kv",
        "attn_compressor_gate": "entry_gate",
        "attn_compressor_ape": "entry_places",
        "attn_compressor_norm": "entry_norm",
        "indexer_compressor_kv": "index_k",
        "indexer_compressor_gate": "index_gate",
        "indexer_compressor_ape": "index_places",
        "indexer_compressor_norm": "index_k_norm",
        "indexer.attn_q_b": "index_q",
        "indexer.attn_k": "index_k",
        "indexer.k_norm": "index_k_norm",
        "indexer.proj": "index_weights",
        **{f"indexer.{name}_proj": f"index_{name}" for name in "qk"},
        "indexer.q_norm": "index_q_norm",
        "attn_qkv_gate": "qkv_gate",
        "ssm_beta_alpha": "strength_then_decay",
        "ssm_in": "qkvz",
        "ssm_ba": "strength_decay",
        "ssm_beta": "strength",
        "ssm_alpha": "decay",
        "ssm_dt": "decay.bias",
        "ssm_a": "log_rates",
        "ssm_conv1d": "conv",
        **{f"ssm_conv1d_{name}": f"{name}_conv" for name in "qkv"},
        "ssm_f_a": "decay_a",
        "ssm_f_b": "decay",
        "ssm_g_a": "output_gate_a",
        "ssm_g_b": "output_gate_b",
        "ssm_d": "skips",
        "ssm_norm": "output_norm",
        "ssm_out": "o",
        "post_attention_norm": "attn_post_norm",
        "ffn_norm": "mlp_norm",
        "post_ffw_norm": "mlp_post_norm",
        "ffn_gate_inp": "router",
        "exp_probs_b": "choice",
        "ffn_gate_tid2eid": "expert_ids",
        **{
            f"ffn_{name}{suffix}": owner + name
            for suffix, owner in {
                "": "",
                "_shexp": "",
                "_exps": "experts.",
                ".{}": "experts.{}.",
            }.items()
            for name in ("gate", "up", "gate_up", "down")
        },
        **dict.fromkeys(("ffn_latent_down", "ffn_latent_in"), "latent_in"),  # the last is Ollama's
        **dict.fromkeys(("ffn_latent_up", "ffn_latent_out"), "latent_out"),
        "ffn_gate_inp_shexp": "shared_router",
        "ffn_gate_inp.scale": "router_norm",
        "ffn_down_exps.scale": "expert_scales",
        "pre_ffw_norm_2": "experts_norm",
        "post_ffw_norm_1": "shared_post_norm",
        "post_ffw_norm_2": "experts_post_norm",
        **{f"ple_{name}": f"ngram_{name}" for name in ("key", "value")},
        **{f"ple_norm_{name}": f"ngram_{name}_norm" for name in ("key", "query", "conv")},
        "ple_conv1d": "ngram_conv",
        "inp_gate": "input_gate",
        "proj": "input_down",
        "post_norm": "input_post_norm",
        "layer_output_scale": "scale",
        **{f"hc_attn{own}": f"attn{name}" for own, name in _STREAMS.items()},
        **{f"hc_ffn{own}": f"mlp{name}" for own, name in _STREAMS.items()},
    },
    skipped="|".join(
        [
            r"(v|a|mm|mtp)\.",
            r"blk\.\d+\.(nextn\.|attn_rot_embd)",
            r"blk\.\d+\.exp_probs_b_vl\.",  # the router's bias for tokens of images
            r".*\.(input|k|v)_scale$",  # for rounding activations and KV to 4 or 8 bits
            *map(re.escape, ROPE_TENSORS),
        ]
    ),
)
_MTP = {"enorm": "embedding_norm", "hnorm": "hidden_norm", "eh_proj": "join"}
_MTP_LAST_NORMS = ("nextn.shared_head_norm.weight", "layer_output_norm.weight")  # or MiMo's
_MTP_COPIES = ("nextn.embed_tokens.", "nextn.shared_head_head.")  # of the model's own


def naming_of(spec: ModelSpec, names: Container[str], num_blocks: int) -> Naming:
    """Blocks after the model's layers are heads that predict several tokens."""
    outer, inner = dict(_NAMING.outer), dict(_NAMING.inner)
    if spec.ngrams:
        outer["per_layer_token_embd"] = f"{spec.ngrams[0].layer}.ngram_table"
    if spec.family == NEMOTRON_H.name:
        inner |= {"ssm_in": "gate_vkq", "ssm_dt": "strength.bias"}
    elif not any(f"blk.{layer}.ffn_gate.weight" in names for layer in range(spec.num_layers)):
        inner["ffn_up"] = "gate_up"  # Phi-3 keeps both there
    if not spec.has_post_norms and "blk.0.ffn_norm.weight" not in names:
        inner["post_attention_norm"] = "mlp_norm"
    heads = [rf"blk\.{block}\." for block in range(spec.num_layers, num_blocks)]
    return replace(_NAMING, outer=outer, inner=inner, skipped="|".join([_NAMING.skipped, *heads]))


def mtp_tensors(tensors: Mapping[str, Tensor], num_layers: int) -> dict[str, Tensor]:
    """Those of the first block after the model's layers, as if that were a model of its own."""
    own, start = {}, f"blk.{num_layers}."
    for name, tensor in tensors.items():
        if name.startswith(start) and not (rest := name[len(start) :]).startswith(_MTP_COPIES):
            in_layer = f"blk.0.{rest.removeprefix('nextn.')}"
            own["output_norm.weight" if rest in _MTP_LAST_NORMS else in_layer] = tensor
    return own


def mtp_naming(model: Naming, names: Container[str]) -> Naming:
    """For the names that `mtp_tensors` gives."""
    inner = {**model.inner, **_MTP}
    if "blk.0.ffn_gate.weight" in names:
        inner["ffn_up"] = "up"
    return replace(model, inner=inner, skipped=_NAMING.skipped)


def expert_scale_names(spec: ModelSpec) -> set[str]:
    """Gemma 4 scales each expert's output, and its files fold any factors of weights into that."""
    return {
        f"blk.{layer}.ffn_down_exps.scale"
        for layer, mlp in enumerate(spec.mlps)
        if mlp.shared and mlp.shared.kind == "normed"
    }
