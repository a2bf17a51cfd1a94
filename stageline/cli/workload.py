"""Random prompts, which suit any model with or without a tokenizer."""

import random

from coordinator.coordinator import Coordinator


def random_prompts(llm: Coordinator, lengths: list[int], seed: int) -> list[list[int]]:
    rng = random.Random(seed)
    return [rng.choices(range(llm.vocab_size), k=length) for length in lengths]
