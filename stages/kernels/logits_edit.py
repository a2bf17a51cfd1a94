"""A pick's logits edit as arrays, checked so that no sampler reads or writes out of bounds."""

import numpy as np

from stages.step import LogitsEdit


def unpack_logits_edit(logits_edit: LogitsEdit, vocab_size: int) -> tuple[np.ndarray, ...]:
    """Read-only views of its four fields, in order."""
    token_ids, penalties, offsets, mask = map(
        np.frombuffer, logits_edit, (np.int32, np.float32, np.float32, np.uint8)
    )
    if not len(token_ids) == len(penalties) == len(offsets) or 0 < 8 * len(mask) < vocab_size:
        raise ValueError(f"The logits edit's sizes do not fit {vocab_size} tokens")
    if len(token_ids) and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise ValueError(f"The logits edit names a token outside the {vocab_size} that there are")
    return token_ids, penalties, offsets, mask
