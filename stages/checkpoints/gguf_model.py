"""GGUF checkpoints."""

import re
from dataclasses import replace

from stages.checkpoints.checkpoint import assemble, unread_tensor
from stages.checkpoints.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from stages.checkpoints.files import Files
from stages.checkpoints.gguf_file import read_gguf
from stages.checkpoints.source import ModelSource
from stages.errors import StagelineError
from stages.model.rope import plain_rope
from stages.model.spec import Attention, ModelSpec

_OUTER_NAMES = {"token_embd": "embedding", "output_norm": "final_norm", "output": "head"}
_LAYER_NAMES = {
    "attn_norm": "attn_norm",
    "attn_q": "q",
    "attn_k": "k",
    "attn_v": "v",
    "attn_output": "o",
    "ffn_norm": "mlp_norm",
    "ffn_gate": "gate",
    "ffn_up": "up",
    "ffn_down": "down",
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+)\.(weight|bias)")


def open_gguf(files: Files, file: str) -> ModelSource:
    path = files.fetch(file)
    gguf = read_gguf(path)
    architecture = Fields(path, gguf.metadata).text("general.architecture")
    fields = Fields(path, gguf.metadata, f"{architecture}.")
    scaling = fields.text("rope.scaling.type", "none")
    if architecture != "llama" or scaling != "none":
        raise StagelineError(
            f"{path} has the architecture {architecture!r} with RoPE scaling {scaling!r}, which "
            "is not supported. Use a Llama model with no RoPE scaling."
        )
    hidden, heads = fields.count("embedding_length"), fields.count("attention.head_count")
    head_size = fields.count("attention.key_length", hidden // heads, MAX_HEAD_SIZE)
    found, file_names = {}, {}
    for file_name, tensor in gguf.tensors.items():
        match = _NAME.fullmatch(file_name)
        layer, module, kind = match.groups() if match else (None, "", "")
        name = _OUTER_NAMES.get(module) if layer is None else _LAYER_NAMES.get(module)
        if name is None:
            raise unread_tensor(path, file_name)
        if name in ("q", "k"):
            tensor = replace(tensor, paired_head_size=head_size)
        name = ("" if layer is None else f"{layer}.") + name + (".bias" if kind == "bias" else "")
        found[name], file_names[name] = tensor, file_name
    if "embedding" in found:
        found.setdefault("head", found["embedding"])
    attention = Attention(
        num_heads=heads,
        num_kv_heads=fields.count("attention.head_count_kv", heads),
        head_size=head_size,
        rope=plain_rope(head_size, fields.number("rope.freq_base", 10000)),
        scale=head_size**-0.5,
    )
    spec = ModelSpec(
        family="llama",
        vocab_size=found["embedding"].shape[0] if "embedding" in found else 1,
        hidden_size=hidden,
        mlp_size=fields.count("feed_forward_length"),
        context=fields.count("context_length"),
        norm_eps=fields.number("attention.layer_norm_rms_epsilon"),
        attention=(attention,) * fields.count("block_count", most=MAX_LAYERS),
    )
    tokens = Fields(path, gguf.metadata, "tokenizer.ggml.")
    stop_ids = {i for end in ("eos", "eot", "eom") for i in tokens.token_ids(f"{end}_token_id")}
    checkpoint = assemble(path, spec, found, file_names)
    return ModelSource(checkpoint, files, frozenset(stop_ids), gguf.metadata)
