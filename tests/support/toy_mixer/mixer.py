from dataclasses import dataclass

import numpy as np

from stages.model.families.llama import LLAMA
from stages.model.mixers import projections
from stages.model.mixers.mixer import Mixer
from stages.state import StateSpec
from stages.step import BLOCK_SIZE, Addressing

RATE, FADE = 4, 0.75
FAMILY = LLAMA.variant("toy", None, hybrid_with="pooling")
TENSOR_NAMES = {"self_attn.inward": "qkv"}


def read_pooling(family, config):
    return Pooling(config.count("pool_width"), bool(config.get("fades")))


@dataclass(frozen=True)
class Pooling(Mixer):
    width: int
    fades: bool

    package = "tests.support.toy_mixer"
    key_tensor = "qkv"

    @property
    def states(self):
        return (
            StateSpec("recent", Addressing.WINDOW, (BLOCK_SIZE, self.width), window=RATE),
            StateSpec("pooled", Addressing.BLOCKS, (BLOCK_SIZE // RATE, self.width)),
            *[StateSpec("fading", Addressing.SLOT, (self.width,))] * self.fades,
        )

    def shapes(self, model):
        return projections.shapes(model, {"qkv": (self.width, model.hidden_size)}, self.width)

    def cost(self, model):
        return projections.cost(model, self.width, self.width, is_gated=False)

    def record(self, work, weights, layer):
        x, out = projections.project_in(work, weights, self.width), work.buffer("mixed", self.width)
        batches = work.shard.batch(Addressing.WINDOW), work.shard.batch(Addressing.BLOCKS)
        pages = list(work.shard.pages_of(layer).values())
        self.operations(work.kernels).pool(batches, work.shard.runs, x, pages, out)
        projections.project_out(work, weights, out, self.width, "silu")


def pool(x, position, tables, arrays):
    """One token's output. `tables` has its window blocks and its blocks."""
    recent, pooled = arrays

    def place(table, at):
        return table[at // BLOCK_SIZE], at % BLOCK_SIZE

    def entry(at):
        block, offset = place(tables[1], at)
        return pooled[block, offset // RATE]

    recent[place(tables[0], position)] = x
    window = range(max(0, position - RATE + 1), position + 1)
    mean = np.mean([recent[place(tables[0], at)] for at in window], axis=0)
    if position % RATE == RATE - 1:
        entry(position)[:] = np.tanh(mean)
    entries = [entry(at) for at in range(RATE - 1, position + 1, RATE)]
    return mean + np.mean(entries, axis=0) if entries else mean


def add_fading(runs, x, slots, out):
    for first, count, slot in runs:
        for row in range(first, first + count):
            slots[slot] = FADE * slots[slot] + x[row]
            out[row] += slots[slot]
