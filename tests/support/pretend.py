"""Stages that compute nothing, and check every slot of memory that a real one would read."""

import json
import tempfile
from dataclasses import fields, replace
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from stages.checkpoints.formats import open_model
from stages.kernels.cpu.pages import CpuPages
from stages.state import StateSpec
from stages.step import BLOCK_SIZE, Addressing, Sample

VOCAB, STOP = 40, 0
_PAGE = (BLOCK_SIZE, 6)  # in float32: three 64-bit integers for each place
_STATES = {
    "B": StateSpec("blocks", Addressing.BLOCKS, _PAGE),
    "W": StateSpec("window", Addressing.WINDOW, _PAGE, window=20),
    "S": StateSpec("slot", Addressing.SLOT, _PAGE),
}
MODELS = {  # the states of each layer
    "blocks": "B B B B B",
    "windows": "W W B W B",
    "slots": "S S B S B",
    "both": "WS S B W BS",
}
_LLAMA = {"model_type": "llama", "vocab_size": 320, "hidden_size": 64, "intermediate_size": 96}
_LLAMA |= {"num_hidden_layers": 5, "num_attention_heads": 4, "max_position_embeddings": 1024}
_TAGS = [np.arange(1 << 13) * 2 + variant + 1 for variant in (0, 1)]  # by RoPE variant and position


@cache
def pretend_checkpoint(name):
    """A tiny Llama's sizes, with the states of one of `MODELS`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA))
        checkpoint = open_model(folder, random_weights="float32").checkpoint
    spec, layers = checkpoint.spec, MODELS[name].split()

    class Spec(type(spec)):
        def states_of(self, layer):
            return [_STATES[letter] for letter in layers[layer]]

    return replace(checkpoint, spec=Spec(*(getattr(spec, own.name) for own in fields(spec))))


def extended(history, token_id):
    """A history is a hash of all of a sequence's tokens."""
    return hash((history, token_id))


def histories_of(request):
    """At the end of each of its full blocks, by the block's key."""
    ends = [*accumulate(request.token_ids, extended, initial=0)][BLOCK_SIZE::BLOCK_SIZE]
    return dict(zip(request.block_keys(0, len(ends)), ends))


def next_token(history):
    return history % VOCAB


def alone(prompt, max_length):
    tokens, history = list(prompt), 0
    for token_id in prompt:
        history = extended(history, token_id)
    while len(tokens) < max_length and (len(tokens) == len(prompt) or tokens[-1] != STOP):
        tokens.append(next_token(history))
        history = extended(history, tokens[-1])
    return tokens


class PretendModel:
    """A place has a tag for its position, and the histories before and after its token.

    `pools` are int64 [states, pages, places, 3]. A slot uses only its first place.
    """

    def __init__(self, capacity, window, num_states=None):
        self.window, counts = window, num_states or [min(1, count) for count in capacity]
        self.pools = [np.zeros((*own, BLOCK_SIZE, 3), np.int64) for own in zip(counts, capacity)]

    @classmethod
    def of_stage(cls, config, is_in_place):
        """It has the pools that its layers need, and a `shard` for the real store."""
        states = enumerate(config.checkpoint.spec.states)
        own = {index: state for index, (layer, state) in states if layer in config.layers}
        by_pool = [[i for i in own if own[i].addressing is pool] for pool in Addressing]
        window = max(state.window or 0 for state in own.values())
        model = cls(config.capacity, window, [*map(len, by_pool)])
        kind = CpuPages if is_in_place else _DevicePages
        model.shard = {
            index: kind(pages.view(np.float32))
            for indices, pool in zip(by_pool, model.pools)
            for index, pages in zip(indices, pool)
        }
        return model

    def compute(self, spans, picks):
        blocks, window_blocks, slots = self.pools
        for source, target in (span.slots for span in spans if len(slots)):
            slots[:, target, 0] = slots[:, source, 0]
        written = [s.blocks[i] for s in spans for i in _blocks_of(s.start, _stop(s))]
        assert len(set(written)) == len(written)
        rows = [row for span in spans for row in self._write(span)]
        for span in spans:  # as in a layer, all spans write before any reads
            if len(blocks):
                _check(blocks, span.blocks, span, 0)
            if len(window_blocks):
                oldest = max(0, span.start - self.window + 1)
                _check(window_blocks, span.window_blocks, span, oldest)
        samples = []
        for pick in picks:
            tag, _, history = rows[pick.row]
            token_id = next_token(history) if pick.token_id is None else pick.token_id
            samples.append(Sample(token_id, (tag + 1) // 2))
        return samples

    def assert_holds(self, kv, histories):
        """Each final entry of the cache has been computed. `histories` has that of each key."""
        for pool, pages, place in zip(kv.pools, self.pools, (-1, -1, 0)):
            for key, page in pool.final_entries().items():
                assert {*pages[:, page, place, 2].tolist()} <= {histories[key]}

    def _write(self, span):
        *paged, slots = self.pools
        tables = [own for own in zip(paged, (span.blocks, span.window_blocks)) if len(own[0])]
        start, tag, history = span.start, 2 * span.start + span.rope_variant - 1, 0
        if start:
            index, place = divmod(start - 1, BLOCK_SIZE)
            lasts = slots[:, span.slots[1], 0].tolist() if len(slots) else []
            lasts += [pages[0, table[index], place].tolist() for pages, table in tables[:1]]
            history = lasts[0][2]
            assert lasts[0][0] == tag and lasts.count(lasts[0]) == len(lasts)
        rows = [(tag := tag + 2, history, history := extended(history, t)) for t in span.token_ids]
        for index in _blocks_of(start, _stop(span)):
            offset = index * BLOCK_SIZE - start
            own, place = rows[max(0, offset) : offset + BLOCK_SIZE], max(0, -offset)
            for pages, table in tables:
                pages[:, table[index], place : place + len(own)] = own
        if len(slots):
            slots[:, span.slots[1], 0] = rows[-1]
        return rows


class _DevicePages:
    """A store cannot see into them."""

    def __init__(self, array):
        pages = CpuPages(array)
        self.read, self.read_later, self.write = pages.read, pages.read, pages.write


def _check(pages, table, span, first):
    index, place = divmod(first, BLOCK_SIZE)
    stop = _stop(span)
    places = pages.take(table[index:], 1).reshape(len(pages), -1, 3)[
        :, place : place + stop - first
    ]
    tags, before, after = (own := places[0]).T
    assert places.tobytes() == own.tobytes() * len(places)
    assert tags.tobytes() == _TAGS[span.rope_variant][first:stop].tobytes()
    assert before[1:].tobytes() == after[:-1].tobytes() and (first or not before[0])


def _stop(span):
    return span.start + len(span.token_ids)


def _blocks_of(start, stop):
    return range(start // BLOCK_SIZE, (stop - 1) // BLOCK_SIZE + 1)


def assert_all_free(kv):
    """Every page can be taken, and then no entry or hint is left."""
    assert not kv._promised
    for pool in kv.pools:
        assert not pool.num_provisional
        assert sorted(pool.take() for _ in range(pool.num_free)) == list(range(pool.num_blocks))
        assert not (pool.hints or pool.unsealed or pool.final_entries())
