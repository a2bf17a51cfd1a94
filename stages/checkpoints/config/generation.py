"""How a model's publisher wants it sampled."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from stages.checkpoints.config.fields import MAX_COUNT, Fields

logger = logging.getLogger("stageline")

_MOST = {"temperature": 1e6, "top_k": MAX_COUNT, "top_p": 1, "min_p": 1}
SAMPLER_FIELDS = tuple(_MOST)


@dataclass(frozen=True)
class GenerationConfig:
    sampler: Mapping[str, float] = field(default_factory=dict)  # some of SAMPLER_FIELDS
    suppress_tokens: frozenset[int] = frozenset()  # these are never sampled


def read_hf_generation(fields: Fields) -> GenerationConfig:
    """From generation_config.json. Older config.json files list these keys too, meaning nothing."""
    is_greedy = fields.get("do_sample") is False
    sampler = {"temperature": 0.0} if is_greedy else _read_sampler(fields, {})
    return GenerationConfig(sampler, frozenset(fields.token_ids("suppress_tokens")))


def read_gguf_generation(fields: Fields) -> GenerationConfig:
    keys = {name: f"general.sampling.{name}" for name in SAMPLER_FIELDS}
    sampler = _read_sampler(fields, keys | {"temperature": "general.sampling.temp"})
    return GenerationConfig(sampler, frozenset(fields.token_ids("tokenizer.ggml.suppress_tokens")))


def _read_sampler(fields: Fields, keys: Mapping[str, str]) -> dict[str, float]:
    sampler = {}
    for name, most in _MOST.items():
        key = keys.get(name, name)
        value = fields.get(key)
        if type(value) in (int, float) and value <= most:
            value = max(value, 0)  # other engines write -1 for off
            # GGUF holds 0.6 as the nearest float32, and both formats must sample alike.
            sampler[name] = int(value) if name == "top_k" else float(f"{value:.6g}")
        elif value is not None:
            logger.warning(
                "In %s, %s is %.60r, and it must be a number up to %s. It is left out.",
                *(fields.source, key, value, f"{most:,.0f}"),
            )
    return sampler
