"""Stages that compute nothing, and check every slot of memory that a real one would read."""

from itertools import accumulate

from stages.step import BLOCK_SIZE, Sample

VOCAB, STOP = 40, 0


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
    """A slot remembers its position, and the histories before and after its token."""

    def __init__(self, capacity, window):
        self.capacity, self.window = capacity, window
        self.blocks, self.window_blocks, self.slots = {}, {}, {}

    def compute(self, spans, picks):
        for source, target in (span.slots for span in spans):
            self.slots[target] = self.slots.get(source)
        written = [(s.blocks[p // BLOCK_SIZE], p % BLOCK_SIZE) for s in spans for p in _own(s)]
        assert len(set(written)) == len(written)
        rows = [row for span in spans for row in self._write(span)]
        for span in spans:  # as in a layer, all spans write before any reads
            self._check(self.blocks, span.blocks, span, 0)
            if self.window:
                oldest = max(0, span.start - self.window + 1)
                self._check(self.window_blocks, span.window_blocks, span, oldest)
        samples = []
        for pick in picks:
            position, history = rows[pick.row]
            token_id = next_token(history) if pick.token_id is None else pick.token_id
            samples.append(Sample(token_id, position + 1))
        return samples

    def assert_holds(self, kv, histories):
        """Each final entry of the cache has been computed. `histories` has that of each key."""
        for pool, places in ((kv.blocks, self.blocks), (kv.window_blocks, self.window_blocks)):
            for key, block in pool.final_entries().items():
                assert places[block, BLOCK_SIZE - 1][-1] == histories[key]
        for key, slot in kv.slots.final_entries().items():
            assert self.slots[slot] == histories[key]

    def _write(self, span):
        assert max(span.blocks) < self.capacity.num_blocks
        history = self.blocks[_place(span.blocks, span.start - 1)][-1] if span.start else 0
        if self.capacity.num_slots and span.start:
            assert self.slots[span.slots[1]] == history
        for position, token_id in zip(_own(span), span.token_ids):
            slot = (span.rope_variant, position, history, history := extended(history, token_id))
            self.blocks[_place(span.blocks, position)] = slot
            if self.window:
                self.window_blocks[_place(span.window_blocks, position)] = slot
            yield position, history
        self.slots[span.slots[1]] = history

    def _check(self, slots, table, span, first):
        history = None if first else 0
        for position in range(first, _own(span).stop):
            variant, at, before, after = slots[_place(table, position)]
            assert (variant, at) == (span.rope_variant, position) and history in (None, before)
            history = after


def _own(span):
    return range(span.start, span.start + len(span.token_ids))


def _place(table, position):
    return table[position // BLOCK_SIZE], position % BLOCK_SIZE


def assert_all_free(kv):
    for pool in (kv.blocks, kv.window_blocks, kv.slots):
        assert not pool.num_provisional
        assert sorted(pool.take() for _ in range(pool.num_free)) == list(range(pool.num_blocks))
