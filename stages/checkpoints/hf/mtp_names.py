"""What Hugging Face checkpoints call a multi-token head's tensors."""

import re
from dataclasses import replace

from stages.checkpoints.hf.names import naming_of
from stages.checkpoints.names import Naming
from stages.model.families import Family, deepseek

_INNER = {
    **dict.fromkeys(("enorm", "pre_fc_norm_embedding"), "embedding_norm"),
    **dict.fromkeys(("hnorm", "pre_fc_norm_hidden"), "hidden_norm"),
    **dict.fromkeys(("eh_proj", "fc"), "join"),
    **dict.fromkeys(("e_proj", "fc_embedding"), "join_token"),
    **dict.fromkeys(("h_proj", "fc_hidden"), "join_hidden"),
    "pre_mlp_layernorm": "mlp_norm",
}
_OUTER = dict.fromkeys(("shared_head.norm", "final_layernorm"), "final_norm")
_AFTER_LAYER = re.compile(r"shared_head\.norm|final_layernorm|hc_head|hyper_connection_mixer")
_COPIES = re.compile(r"(embed_tokens|emb\.tok_emb|shared_head\.head|head)\.")  # of the model's own


def mtp_naming(family: Family) -> Naming:
    """For the names that `mtp_name` gives."""
    naming = naming_of(family)
    return replace(naming, outer={**naming.outer, **_OUTER}, inner={**naming.inner, **_INNER})


def mtp_name(family: Family, num_layers: int, file_name: str) -> str | None:
    """What a tensor of the first head would be called if that were a model of one layer."""
    blocks = "[01]" if family is deepseek.NEMOTRON_H else "0"  # its MLP counts as a layer
    starts = (
        rf"layers\.{num_layers}\.",
        rf"mtp\.(?:layers\.)?{blocks}\.(?:transformer_layer\.)?",
        r"mtp\.(?!layers\.|\d)",
    )
    match = re.fullmatch(rf"(?:model\.|language_model\.)*({'|'.join(starts)})(.+)", file_name)
    if match is None or _COPIES.match(match[2]):
        return None
    start, rest = match.groups()
    if rest.startswith("norm.") and family is not deepseek.NEMOTRON_H:
        return rest
    if rest.startswith("norm.") and start.endswith(".1."):
        rest = rest.replace("norm", "pre_mlp_layernorm")
    return rest if _AFTER_LAYER.match(rest) else f"layers.0.{rest}"
