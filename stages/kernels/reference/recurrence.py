"""Gated DeltaNet in plain torch, a token at a time."""

import numpy as np
import torch
from torch import Tensor as Array
from torch.nn.functional import silu, softplus

from stages.model.spec import Recurrence


class TorchRuns:
    def load(self, runs: np.ndarray) -> None:
        self.each: list[list[int]] = runs.tolist()


def recur(x: Array, recurrence: Recurrence, taps: Array, rates: Array, state: Array) -> Array:
    """The outputs for the rows of one sequence. `state` is brought up to date."""
    heads, key_heads, size = recurrence.num_heads, recurrence.num_key_heads, recurrence.head_size
    inputs, strengths, decays = x.split([recurrence.conv_width, heads, heads], dim=1)
    tail = state[: recurrence.tail_size].view(-1, recurrence.conv_width)
    matrices = state[recurrence.tail_size :].view(heads, size, -1)

    inputs = torch.cat([tail, inputs])
    windows = inputs.unfold(0, recurrence.conv_size, 1)
    mixed = silu((windows * taps.view(recurrence.conv_size, -1).T).sum(-1))
    tail[:] = inputs[len(x) :]

    keyed, values = mixed.split([2 * key_heads * size, recurrence.output_width], dim=1)
    keyed, values = keyed.unflatten(1, (2, key_heads, size)), values.unflatten(1, (heads, -1))
    keyed = keyed * (keyed.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    numbers = torch.arange(heads, device=x.device)
    owners = numbers % key_heads if recurrence.is_tiled else numbers // (heads // key_heads)
    queries, keys = keyed[:, :, owners, :, None].unbind(1)
    fades, strengths = (rates * softplus(decays)).exp(), strengths.sigmoid()

    outputs = []
    for query, key, value, fade, strength in zip(queries, keys, values, fades, strengths):
        matrices *= fade[:, None, None]
        change = (value - (key * matrices).sum(1)) * strength[:, None]
        matrices += key * change[:, None]
        outputs.append((query * matrices).sum(1).flatten())
    return torch.stack(outputs) * size**-0.5
