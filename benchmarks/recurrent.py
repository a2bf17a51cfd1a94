"""One stage against llama.cpp on a Qwen3.5-MoE of about 1 GB, with random weights in Q4_K_M.

Its layers are as wide as those of Qwen3.5-35B-A3B. It has four of them, with half the experts.
"""

import ctypes
import math
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import typer

from benchmarks import speed

LAYERS, HIDDEN, VOCAB = 4, 2048, 32768
HEADS, KV_HEADS, HEAD_SIZE = 16, 2, 256
KEY_HEADS, VALUE_HEADS, STATE_SIZE, CONV_SIZE = 16, 32, 128, 4
EXPERTS, CHOSEN, EXPERT_SIZE = 128, 8, 512
_POOL = 1_000_003  # a prime, so that no two rows are alike

Shape = tuple[int, ...]


def main(
    path: Path, threads: int = 2, prompt: int = 256, streams: int = 16, rounds: int = 5
) -> None:
    """PATH is made if it is not there, which takes some minutes and 5 GB beside it."""
    if not path.exists():
        make(path)
    speed.main(str(path), threads, prompt, streams, rounds)


def make(path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        floats, quantised = Path(folder, "f16.gguf"), Path(folder, "q4_k_m.gguf")
        _write(floats)
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(quantised), ctypes.byref(options)):
            raise RuntimeError("llama.cpp could not quantise the model")
        quantised.rename(path)


def _write(path: Path) -> None:
    writer = gguf.GGUFWriter(path, "qwen35moe")
    _add_settings(writer)
    shapes = {"token_embd.weight": (VOCAB, HIDDEN), "output_norm.weight": (HIDDEN,)}
    shapes["output.weight"] = (VOCAB, HIDDEN)
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _layer_shapes(layer).items()}
    for name, shape in shapes.items():
        dtype = _type_of(name, shape)
        writer.add_tensor_info(name, shape, dtype, math.prod(shape) * dtype.itemsize)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        if "norm" in name or name.endswith("ssm_a"):
            pool = np.array([1.0 if "norm" in name else -0.1])
        else:  # the embedding outweighs the layers, so that tokens choose different experts
            spread = 1 if "embd" in name else 0.5 / math.sqrt(shape[-1])
            pool = rng.normal(0, spread, _POOL)
        writer.write_tensor_data(np.resize(pool.astype(_type_of(name, shape)), shape))
    writer.close()


def _type_of(name: str, shape: Shape) -> np.dtype:
    is_plain = len(shape) == 1 or "conv1d" in name or "gate_inp" in name
    return np.dtype(np.float32 if is_plain else np.float16)


def _add_settings(writer: gguf.GGUFWriter) -> None:
    counts = {
        "block_count": LAYERS,
        "context_length": 32768,
        "embedding_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "rope.dimension_count": HEAD_SIZE // 4,
        "full_attention_interval": 4,
        "ssm.conv_kernel": CONV_SIZE,
        "ssm.state_size": STATE_SIZE,
        "ssm.group_count": KEY_HEADS,
        "ssm.time_step_rank": VALUE_HEADS,
        "ssm.inner_size": VALUE_HEADS * STATE_SIZE,
        "expert_count": EXPERTS,
        "expert_used_count": CHOSEN,
        "expert_feed_forward_length": EXPERT_SIZE,
        "expert_shared_feed_forward_length": EXPERT_SIZE,
    }
    for key, count in counts.items():
        writer.add_uint32(f"{writer.arch}.{key}", count)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    words = [f"w{number}" for number in range(len(tokens), VOCAB)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens + words)
    writer.add_token_scores([0.0] * VOCAB)
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * len(words)])


def _layer_shapes(layer: int) -> dict[str, Shape]:
    values = VALUE_HEADS * STATE_SIZE
    channels = 2 * KEY_HEADS * STATE_SIZE + values
    recurrence = {
        "attn_qkv.weight": (channels, HIDDEN),
        "attn_gate.weight": (values, HIDDEN),
        "ssm_alpha.weight": (VALUE_HEADS, HIDDEN),
        "ssm_beta.weight": (VALUE_HEADS, HIDDEN),
        "ssm_dt.bias": (VALUE_HEADS,),
        "ssm_a": (VALUE_HEADS,),
        "ssm_conv1d.weight": (channels, CONV_SIZE),
        "ssm_norm.weight": (STATE_SIZE,),
        "ssm_out.weight": (HIDDEN, values),
    }
    attention = {
        "attn_q.weight": (2 * HEADS * HEAD_SIZE, HIDDEN),
        **{f"attn_{name}.weight": (KV_HEADS * HEAD_SIZE, HIDDEN) for name in "kv"},
        **{f"attn_{name}_norm.weight": (HEAD_SIZE,) for name in "qk"},
        "attn_output.weight": (HIDDEN, HEADS * HEAD_SIZE),
    }
    shapes: dict[str, Shape] = {**(recurrence if (layer + 1) % 4 else attention)}
    for name in ("attn_norm", "post_attention_norm", "ffn_gate_inp_shexp"):
        shapes[f"{name}.weight"] = (HIDDEN,)
    shapes["ffn_gate_inp.weight"] = (EXPERTS, HIDDEN)
    for part in ("gate", "up", "down"):
        shape = (HIDDEN, EXPERT_SIZE) if part == "down" else (EXPERT_SIZE, HIDDEN)
        shapes[f"ffn_{part}_shexp.weight"] = shape
        shapes[f"ffn_{part}_exps.weight"] = (EXPERTS, *shape)
    return shapes


if __name__ == "__main__":
    typer.run(main)
