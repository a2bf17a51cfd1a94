"""Rotary position embeddings."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Rope:
    """Element i of a head turns with element i + half, by position * frequency i."""

    frequencies: tuple[float, ...]

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


def plain_rope(width: int, theta: float) -> Rope:
    # Rounded where transformers rounds: an error here grows with the position.
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    powers = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return Rope(tuple((1 / powers).tolist()))
