"""What a GGUF file says of positions, in the terms of a Hugging Face config."""

from collections.abc import Mapping
from typing import Any

from stages.checkpoints.config.fields import MAX_HEAD_SIZE, Fields
from stages.checkpoints.config.mixers import LATENT, SLIDING
from stages.errors import damaged
from stages.model.families import Family
from stages.model.families.deepseek import DEEPSEEK_V4, GLM5_NEXT, NEMOTRON_H
from stages.model.families.gemma import GEMMA3, GEMMA4
from stages.model.families.llama import GPT_OSS, GRANITE, GRANITE_MOE, MINISTRAL3
from stages.model.rope import yarn_scale
from stages.tensors.tensor import Tensor

ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
_SCALINGS = {"none": "default", "linear": "linear", "yarn": "yarn", "longrope": "longrope"}


def rope_settings(
    family: Family, stored: Fields, tensors: Mapping[str, Tensor], head_size: int
) -> dict[str, Any]:
    if family in (GLM5_NEXT, NEMOTRON_H):  # which have no RoPE
        return {}
    if family.full_type == LATENT:  # the part of a head that turns stands alone
        head_size = stored.count("rope.dimension_count", most=MAX_HEAD_SIZE)
    rope = _rope(family, stored, tensors, head_size)
    config: dict[str, Any] = {"rope_scaling": rope}
    if rate := stored.number_if_set("attention.temperature_scale"):
        if family.full_type == LATENT:
            what = "setting for latent attention"
            raise stored.unsupported(what, "attention.temperature_scale", ["no such scale"])
        rope["llama_4_scaling_beta"] = rate
    if family in (GEMMA3, GEMMA4) or family.differs_when_sliding:
        config["rope_local_base_freq"] = stored.number("rope.freq_base_swa", 10000)
    if family.differs_when_sliding:
        config["rope_parameters"] = {
            SLIDING: {"partial_rotary_factor": rope["partial_rotary_factor"]}
        }
    if family in (GRANITE, GRANITE_MOE):  # whose files use this key to switch RoPE off
        config["skips_rope"] = not stored.get("rope.scaling.finetuned", True)
    return config


def _rope(
    family: Family, stored: Fields, tensors: Mapping[str, Tensor], head_size: int
) -> dict[str, Any]:
    factor = stored.number_if_set("rope.scaling.factor") or stored.number_if_set(
        "rope.scale_linear"
    )
    kind = stored.text("rope.scaling.type", "linear" if factor else "none")
    if kind not in _SCALINGS:
        raise stored.unsupported("RoPE type", kind, _SCALINGS)
    width = stored.count("rope.dimension_count", head_size, head_size)
    if family.gguf_pairs_rope and width != head_size:
        raise stored.invalid("rope.dimension_count", f"the head size, {head_size}", width)
    rope: dict[str, Any] = {
        "rope_type": _SCALINGS[kind],
        "rope_theta": stored.number("rope.freq_base", 10000),
        "partial_rotary_factor": (width + 0.5) / head_size,  # the half survives rounding down
        "factor": factor or 1,
        "original_max_position_embeddings": stored.get(
            "rope.scaling.original_context_length", stored.count("context_length")
        ),
        "beta_fast": stored.get("rope.scaling.yarn_beta_fast"),
        "beta_slow": stored.get("rope.scaling.yarn_beta_slow"),
        "truncate": family is not GPT_OSS,  # as its config says, though the file does not
        "attention_factor": stored.number_if_set("rope.scaling.attn_factor") or 1,
    }
    if kind == "yarn":
        scale, rope["mscale_all_dim"] = _yarn_scales(family, stored, factor or 1)
        rope["attention_factor"] *= scale
    for name, key in ROPE_TENSORS.items():
        if name in tensors:
            if tensors[name].shape != (width // 2,) or not tensors[name].type.is_float:
                raise damaged(stored.source, f"{name} should hold {width // 2} floats")
            rope[key] = tensors[name].read_floats().tolist()
    if "long_factor" in rope:
        rope["rope_type"] = "longrope"
    return rope


def _yarn_scales(family: Family, stored: Fields, factor: float) -> tuple[float, float]:
    """What multiplies the cosines and sines, and the config's mscale_all_dim.

    Its mscale is not stored. That equals mscale_all_dim in DeepSeek's models, and 1 in Mistral's.
    """
    if family is DEEPSEEK_V4:
        return 1, 0
    multiplier = stored.number_if_set("rope.scaling.yarn_log_multiplier")
    if multiplier and family.full_type == LATENT:
        return 1, 10 * multiplier  # their files hold a tenth
    if multiplier and family is MINISTRAL3:
        return yarn_scale(factor) / yarn_scale(factor, multiplier), multiplier
    return yarn_scale(factor), 0
