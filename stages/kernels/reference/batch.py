"""A Step's rows, and the KV slots that they use."""

from collections.abc import Sequence

import numpy as np
import torch

from stages.step import BLOCK_SIZE, Span


class TorchBatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.num_rows = 0

    def select(self, rows: Sequence[int]) -> None:
        self.num_rows = len(rows)
        self.indices = torch.tensor(rows, device=self._device)

    def load(self, spans: Sequence[Span]) -> None:
        self.select([token_id for span in spans for token_id in span.token_ids])
        self.sequences = []  # each span's rows, and the slots of all its positions
        positions, new_slots, row = [], [], 0
        for span in spans:
            every = torch.arange(span.start + len(span.token_ids), device=self._device)
            blocks = torch.tensor(span.blocks, device=self._device)
            slots = blocks[every // BLOCK_SIZE] * BLOCK_SIZE + every % BLOCK_SIZE
            self.sequences.append((slice(row, row + len(span.token_ids)), slots))
            positions.append(every[span.start :])
            new_slots.append(slots[span.start :])
            row += len(span.token_ids)
        self.positions, self.new_slots = torch.cat(positions), torch.cat(new_slots)
        variants = [span.rope_variant for span in spans for _ in span.token_ids]
        self.rope_variants = torch.tensor(variants, device=self._device)


class TorchRuns:
    def load(self, runs: np.ndarray) -> None:
        self.each: list[list[int]] = runs.tolist()
