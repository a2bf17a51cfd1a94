"""The formulas that the reference's operations share."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor as Array
from torch.nn.functional import gelu, silu

from stages.model.mlp import Mlp
from stages.model.part import Activation

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": silu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
}


def rms_norm(x: Array, weight: Array, eps: float) -> Array:
    mean = x.square().mean(-1, keepdim=True)
    mean = mean.masked_fill(mean.isinf(), torch.nan)  # an overflow must not become 0
    return x * (mean + eps).rsqrt() * weight


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else cap * (x / cap).tanh()


def gated(gate_up: Array, mlp: Mlp) -> Array:
    gate, up = gate_up.chunk(2, dim=1)
    if mlp.clamp is None:
        return ACTIVATIONS[mlp.activation](gate) * up
    gate, up = gate.clamp(max=mlp.clamp.limit), up.clamp(-mlp.clamp.limit, mlp.clamp.limit)
    return gate * (gate * mlp.clamp.steepness).sigmoid() * (up + 1)
