"""Writes a tiny transformers Llama in llama2.c's formats."""

import json
import struct

import numpy as np
from safetensors.numpy import load_file

MODULES = {
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "down", "up")},
}


def to_int8(matrix, group_size):
    groups = matrix.reshape(-1, group_size)
    scales = np.abs(groups).max(axis=1, keepdims=True) / 127
    return (groups / scales).round().astype(np.int8), scales


def write_checkpoint(folder, path, version, group_size=32):
    config = json.loads((folder / "config.json").read_text())
    tensors = load_file(folder / "model.safetensors")
    size, is_tied = config["head_dim"], "lm_head.weight" not in tensors

    def layers(*names):
        for name in names:
            for i in range(config["num_hidden_layers"]):
                tensor = tensors[f"model.layers.{i}.{MODULES[name]}.weight"]
                if name in "qk":  # llama2.c turns neighbouring pairs
                    halves = np.split(tensor.reshape(-1, size, tensor.shape[1]), 2, axis=1)
                    tensor = np.stack(halves, axis=2).reshape(tensor.shape)
                yield tensor

    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
    sizes = [config[key] for key in (*keys.split(), "vocab_size", "max_position_embeddings")]
    embedding, final_norm = tensors["model.embed_tokens.weight"], tensors["model.norm.weight"]
    if version == 0:
        header = struct.pack("<7i", *sizes[:5], sizes[5] if is_tied else -sizes[5], sizes[6])
        body = layers("attn_norm", *"qkvo", "mlp_norm", "gate", "down", "up")
        ordered = [embedding, *body, final_norm, np.zeros(sizes[6] * size, np.float32)]
    else:
        fields = (0x616B3432, version, *sizes, is_tied, group_size * (version == 2))
        header = struct.pack("<I8i?i", *fields).ljust(256, b"\0")
        body = layers(*"qkvo", "gate", "down", "up")
        ordered = [*layers("attn_norm", "mlp_norm"), final_norm, embedding, *body]
    with open(path, "wb") as file:
        file.write(header)
        for tensor in ordered if is_tied else [*ordered, tensors["lm_head.weight"]]:
            for array in (
                to_int8(tensor, group_size) if version == 2 and tensor.ndim == 2 else [tensor]
            ):
                file.write(array.tobytes())
    return path


def write_tokenizer(path, vocab_size):
    pieces = ["<unk>", "\n<s>\n", "\n</s>\n", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [" ", "o", "k", "ok", " ok"]
    pieces += [f"w{i}" for i in range(len(pieces), vocab_size)]
    entries = [
        struct.pack("<fi", -max(0, i - 258), len(piece)) + piece.encode()
        for i, piece in enumerate(pieces)
    ]
    path.write_bytes(struct.pack("<i", 6) + b"".join(entries))
    return path
