"""Passes picks to the C sampler, and reads its answers."""

from collections.abc import Sequence

import numpy as np

from stages.kernels.cpu.library import Pool, Program, address_of
from stages.kernels.interface import LEAST_UNIFORM
from stages.kernels.logits_edit import unpack_logits_edit
from stages.step import MAX_TOP, Pick, Sample

_NUM_FIELDS = Pick._fields.index("num_guesses")  # those before it are in csrc/sampler.h


class CpuSampler:
    def __init__(self, pool: Pool, logits: np.ndarray) -> None:
        max_rows, self._vocab_size = logits.shape
        self._num_rows = np.zeros(1, np.int64)
        self._picks = np.zeros((max_rows, _NUM_FIELDS), np.float64)
        self._logits_edits = np.zeros((max_rows, 5), np.int64)  # a count and four pointers
        self._token_ids = np.zeros((max_rows, 1 + MAX_TOP), np.int32)
        self._logprobs = np.zeros((max_rows, 1 + MAX_TOP), np.float32)
        self._program = Program(pool)
        inputs = (self._num_rows, logits, self._vocab_size, self._picks, self._logits_edits)
        self._program.add("sample", *inputs, 1 + MAX_TOP, self._token_ids, self._logprobs)

    def __call__(self, picks: Sequence[Pick]) -> list[Sample]:
        for pick in picks:
            if not (0 <= (pick.token_id or 0) < self._vocab_size and pick.num_top <= MAX_TOP):
                raise ValueError(f"{pick} is out of range")
        self._picks[: len(picks)] = [
            (
                p.row,
                max(p.uniform, LEAST_UNIFORM),
                -1 if p.token_id is None else p.token_id,
                *p[3:_NUM_FIELDS],
            )
            for p in picks
        ]
        self._num_rows[0] = len(picks)
        self._logits_edits[: len(picks)] = 0
        for row, pick in enumerate(picks):
            if pick.logits_edit is not None:
                # They are views of bytes that the pick keeps alive.
                arrays = unpack_logits_edit(pick.logits_edit, self._vocab_size)
                pointers = [address_of(array) if len(array) else 0 for array in arrays]
                self._logits_edits[row] = (len(arrays[0]), *pointers)
        self._program.replay()
        token_ids = self._token_ids[: len(picks), 0].tolist()
        return [self._read(row, *both) for row, both in enumerate(zip(picks, token_ids))]

    def _read(self, row: int, pick: Pick, token_id: int) -> Sample:
        if token_id < 0 or not pick.logprobs:
            return Sample(None if token_id < 0 else token_id)
        stop = 1 + min(pick.num_top, self._vocab_size)
        logprob, *top = self._logprobs[row, :stop].tolist()
        return Sample(token_id, logprob, list(zip(self._token_ids[row, 1:stop].tolist(), top)))
