"""Stages that compute nothing, and check every slot of memory that a real one would read."""

from stages.step import BLOCK_SIZE, Sample

VOCAB, STOP = 40, 0


def extended(history, token_id):
    """A history is a hash of all of a sequence's tokens."""
    return hash((history, token_id))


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
        self.full, self.sliding, self.states = {}, {}, {}

    def compute(self, spans, picks):
        for source, target in (span.states for span in spans):
            self.states[target] = self.states.get(source)
        written = [(s.blocks[p // BLOCK_SIZE], p % BLOCK_SIZE) for s in spans for p in _own(s)]
        assert len(set(written)) == len(written)
        rows = [row for span in spans for row in self._write(span)]
        for span in spans:  # as in a layer, all spans write before any reads
            self._check(self.full, span.blocks, span, 0)
            if self.window:
                oldest = max(0, span.start - self.window + 1)
                self._check(self.sliding, span.window_blocks, span, oldest)
        samples = []
        for pick in picks:
            position, history = rows[pick.row]
            token_id = next_token(history) if pick.token_id is None else pick.token_id
            samples.append(Sample(token_id, position + 1))
        return samples

    def _write(self, span):
        assert max(span.blocks) < self.capacity.num_blocks
        history = self.full[_place(span.blocks, span.start - 1)][-1] if span.start else 0
        if self.capacity.num_states and span.start:
            assert self.states[span.states[1]] == history
        for position, token_id in zip(_own(span), span.token_ids):
            slot = (span.rope_variant, position, history, history := extended(history, token_id))
            self.full[_place(span.blocks, position)] = slot
            if self.window:
                self.sliding[_place(span.window_blocks, position)] = slot
            yield position, history
        self.states[span.states[1]] = history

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


def assert_all_free(memory):
    for pool in (memory.blocks, memory.window_blocks, memory.states):
        assert sorted(pool.take() for _ in range(pool.num_free)) == list(range(pool.num_blocks))
