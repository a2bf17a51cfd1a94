"""Gated DeltaNet in plain torch, a token at a time."""

import torch
from torch import Tensor as Array
from torch.nn.functional import silu, softplus

from stages.kernels.reference.batch import TorchBatch, TorchRuns
from stages.kernels.reference.kernels import ReferenceKernels
from stages.kernels.reference.pages import TorchPages
from stages.model.mixers.delta_net.mixer import DeltaNet
from stages.tensors.weight_types import F32


class Operations:
    def __init__(self, kernels: ReferenceKernels) -> None:
        self._kernels = kernels

    def allocate(self, net: DeltaNet, num_slots: int) -> TorchPages:
        return self._kernels.pages((net.state_size,), F32, num_slots)

    def recur(
        self,
        batch: TorchBatch,
        runs: TorchRuns,
        x: Array,
        net: DeltaNet,
        taps: Array,
        rates: Array,
        slots: TorchPages,
        out: Array,
    ) -> None:
        for first, count, slot in runs.each:
            rows = slice(first, first + count)
            out[rows] = _recur(x[rows], net, taps, rates, slots.array[slot])


def _recur(x: Array, net: DeltaNet, taps: Array, rates: Array, state: Array) -> Array:
    """The outputs for the rows of one sequence. `state` is brought up to date."""
    heads, key_heads, size = net.num_heads, net.num_key_heads, net.head_size
    inputs, strengths, decays = x.split([net.conv_width, heads, heads], dim=1)
    tail = state[: net.tail_size].view(-1, net.conv_width)
    matrices = state[net.tail_size :].view(heads, size, -1)

    inputs = torch.cat([tail, inputs])
    windows = inputs.unfold(0, net.conv_size, 1)
    mixed = silu((windows * taps.view(net.conv_size, -1).T).sum(-1))
    tail[:] = inputs[len(x) :]

    keyed, values = mixed.split([2 * key_heads * size, net.output_width], dim=1)
    keyed, values = keyed.unflatten(1, (2, key_heads, size)), values.unflatten(1, (heads, -1))
    keyed = keyed * (keyed.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    numbers = torch.arange(heads, device=x.device)
    owners = numbers % key_heads if net.is_tiled else numbers // (heads // key_heads)
    queries, keys = keyed[:, :, owners, :, None].unbind(1)
    fades, strengths = (rates * softplus(decays)).exp(), strengths.sigmoid()

    outputs = []
    for query, key, value, fade, strength in zip(queries, keys, values, fades, strengths):
        matrices *= fade[:, None, None]
        change = (value - (key * matrices).sum(1)) * strength[:, None]
        matrices += key * change[:, None]
        outputs.append((query * matrices).sum(1).flatten())
    return torch.stack(outputs) * size**-0.5
