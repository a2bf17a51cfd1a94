"""Random logits edit for the samplers' tests."""

import numpy as np

from stages.step import LogitsEdit, Pick

OPTIONS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 100, "min_p": 0.1},
    {"temperature": 0.5, "top_k": 300},
    {"temperature": 2, "top_p": 0.9317},
]


def edited_picks(size, seed):
    """Plain, changed, masked, both, and a mask that allows nothing, under each way to sample."""
    rng = np.random.default_rng(seed)
    ids = rng.permutation(size)[: size // 2 + 1].astype(np.int32)
    floats = (rng.uniform(0.5, 2, len(ids)), rng.normal(0, 3, len(ids)))
    changes = (ids.tobytes(), *(values.astype(np.float32).tobytes() for values in floats))
    allowed = (rng.random(size) < 0.1) | (np.arange(size) == size - 1)
    mask = np.packbits(allowed, bitorder="little").tobytes()
    logits_edits = [LogitsEdit(*changes), LogitsEdit(mask=mask), LogitsEdit(*changes, mask)]
    return [
        Pick(0, rng.random(), logprobs=True, num_top=3, logits_edit=logits_edit, **options)
        for options in OPTIONS
        for logits_edit in (None, *logits_edits, LogitsEdit(mask=bytes(len(mask))))
    ]


def assert_same_samples(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine.token_id, [*dict(mine.top)]) == (other.token_id, [*dict(other.top)])
        assert mine.token_id is None or abs(mine.logprob - other.logprob) < 1e-5
