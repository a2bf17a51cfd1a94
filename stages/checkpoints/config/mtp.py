"""The multi-token heads that families ship. Each is a model of one layer, like one of their own."""

from collections.abc import Callable
from dataclasses import replace

from stages.checkpoints.config.dialects import in_usual_terms
from stages.checkpoints.config.fields import Fields
from stages.checkpoints.config.mixers import MIXERS, SLIDING
from stages.errors import StagelineError
from stages.model.families import Family, deepseek, llama, qwen
from stages.model.mixers.mixer import Mixer
from stages.model.mlp import NO_MLP, Mlp
from stages.model.mtp.join import Join, StreamsJoin
from stages.model.spec import ModelSpec
from stages.step import Addressing

_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def is_mtp_named(config: Fields) -> bool:
    """Where there are tensors, they decide instead."""
    return any(config.get(key) for key in _COUNT_KEYS)


def read_mtp(family: Family, config: Fields, spec: ModelSpec) -> ModelSpec | None:
    """What this model's head would be, if that is known."""
    read = _HEADS.get(family.name)
    try:
        return read(family, config, spec) if read else None
    except StagelineError:  # in a setting that only the head would use
        return None


def _usual(family: Family, config: Fields, spec: ModelSpec) -> ModelSpec | None:
    """Attention over all tokens and the last MLP, with one residual stream."""
    mlp = next((mlp for mlp in reversed(spec.mlps) if mlp != NO_MLP), None)
    return _of_layer(spec, _last_mixer(spec, Addressing.BLOCKS), mlp)


def _mimo(family: Family, config: Fields, spec: ModelSpec) -> ModelSpec | None:
    dense = next((mlp for mlp in spec.mlps if mlp.experts is None), None)
    return _of_layer(spec, _last_mixer(spec, Addressing.WINDOW), dense)


def _qwen4(family: Family, config: Fields, spec: ModelSpec) -> ModelSpec | None:
    head, join = _usual(family, config, spec), StreamsJoin(spec.stream_width, spec.stream_width)
    return head and replace(head, streams=spec.streams, join=join)


def _deepseek_v4(family: Family, config: Fields, spec: ModelSpec) -> ModelSpec | None:
    """Its layer has only the window, which perhaps no other layer does."""
    own = in_usual_terms(family, config).with_values({"layer_type": SLIDING})
    join = StreamsJoin(spec.stream_width, spec.hidden_size)
    mlp = next((mlp for mlp in reversed(spec.mlps) if not mlp.is_hashed), None)
    head = _of_layer(spec, MIXERS[family.layer_kinds[SLIDING]](family, own), mlp)
    return head and replace(head, streams=spec.streams, join=join)


def _last_mixer(spec: ModelSpec, addressing: Addressing) -> Mixer | None:
    """Of those that take nothing from another layer."""
    own = (mixer for mixer in reversed(spec.mixers) if mixer.states and mixer.source is None)
    return next((mixer for mixer in own if mixer.states[0].addressing is addressing), None)


def _of_layer(spec: ModelSpec, mixer: Mixer | None, mlp: Mlp | None) -> ModelSpec | None:
    if mixer is None or mlp is None:
        return None
    join = Join(spec.hidden_size)
    return replace(spec, mixers=(mixer,), mlps=(mlp,), streams=None, ngrams=(), join=join)


_USUAL = (
    *(deepseek.DEEPSEEK_V3, deepseek.DEEPSEEK_V32, deepseek.KIMI_K2, deepseek.MINIMAX_M3),
    *(deepseek.GLM4_MOE, deepseek.GLM_MOE_DSA, deepseek.GLM5_NEXT, deepseek.NEMOTRON_H),
    *(qwen.QWEN3_NEXT, qwen.QWEN3_5, qwen.QWEN3_5_MOE, llama.LLAMA),
)
_HEADS: dict[str, Callable[[Family, Fields, ModelSpec], ModelSpec | None]] = {
    **{family.name: _usual for family in _USUAL},
    deepseek.MIMO_V2_FLASH.name: _mimo,
    deepseek.DEEPSEEK_V4.name: _deepseek_v4,
    **dict.fromkeys((qwen.QWEN4_EXP.name, qwen.QWEN4_MOE.name), _qwen4),
}
