"""A pick's steering as arrays, checked so that no sampler reads or writes out of bounds."""

import numpy as np

from stages.step import Steering


def unpack_steering(steering: Steering, vocab_size: int) -> tuple[np.ndarray, ...]:
    """Read-only views of its four fields, in order."""
    token_ids, penalties, offsets, mask = map(
        np.frombuffer, steering, (np.int32, np.float32, np.float32, np.uint8)
    )
    if not len(token_ids) == len(penalties) == len(offsets) or 0 < 8 * len(mask) < vocab_size:
        raise ValueError(f"The steering's sizes do not fit {vocab_size} tokens")
    if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"The steering names a token outside the {vocab_size} that there are")
    return token_ids, penalties, offsets, mask
