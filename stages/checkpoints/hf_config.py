"""A spec from a Hugging Face config.json."""

from stages.checkpoints.fields import MAX_HEAD_SIZE, MAX_LAYERS, Fields
from stages.errors import StagelineError
from stages.model.rope import plain_rope
from stages.model.spec import Attention, ModelSpec


def read_spec(config: Fields) -> ModelSpec:
    _require(config, "architecture", config.text("model_type"), "llama")
    _require(config, "activation", config.text("hidden_act", "silu"), "silu")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    _require(config, "RoPE type", rope.text("rope_type", rope.get("type", "default")), "default")
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = config.count("head_dim", hidden // heads, MAX_HEAD_SIZE)
    theta = rope.number("rope_theta", config.number("rope_theta", 10000))
    attention = Attention(
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_size=head_size,
        rope=plain_rope(head_size, theta),
        scale=head_size**-0.5,
    )
    return ModelSpec(
        family="llama",
        vocab_size=config.count("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.count("intermediate_size"),
        context=config.count("max_position_embeddings", 2048),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention=(attention,) * config.count("num_hidden_layers", most=MAX_LAYERS),
    )


def _require(config: Fields, what: str, found: str, supported: str) -> None:
    if found != supported:
        raise StagelineError(
            f"{config.source} has the {what} {found!r}, which is not supported. "
            f"Use a model with {supported!r}."
        )
