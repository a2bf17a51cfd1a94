"""Sampling on the device. One program answers one pick, and one copy brings all the answers."""
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from stages.kernels.cuda.arithmetic import UNFUSED, only_if, power_of_two
from stages.kernels.cuda.buffer import Buffer
from stages.kernels.cuda.device import Device
from stages.kernels.interface import LEAST_UNIFORM
from stages.kernels.reference.sampler import edit_logits
from stages.step import MAX_TOP, Pick, Sample

_SORTED_ROWS = 32  # sorting needs several times the room of its logits
_COLDEST = 1e-30  # a temperature must survive as a float32
_NUM_SETTINGS = tl.constexpr(9)


class CudaSampler:
    def __init__(self, device: Device, logits: Buffer) -> None:
        self._device, self._logits = device, logits
        self._settings = device.zeros(logits.max_rows, _NUM_SETTINGS.value, dtype=torch.float64)
        # A row is the token or -1, its log-probability, and then such a pair for each alternative.
        self._answers = device.zeros(logits.max_rows, 1 + MAX_TOP, 2, dtype=torch.float64)
        self._no_order = device.zeros(1, dtype=torch.int64)

    def __call__(self, picks: Sequence[Pick]) -> list[Sample]:
        size = self._logits.width
        num_tops = [min(pick.num_top, size, MAX_TOP) * pick.logprobs for pick in picks]
        with self._device.selected():
            self._launch(picks, num_tops)
            answers = self._answers[: len(picks), : 1 + max(num_tops)].tolist()
        samples = []
        for pick, num_top, ((token_id, logprob), *top) in zip(picks, num_tops, answers):
            if token_id < 0:
                samples.append(Sample(None))
            elif pick.logprobs:
                top = [(int(other), value) for other, value in top[:num_top]]
                samples.append(Sample(int(token_id), logprob, top))
            else:
                samples.append(Sample(int(token_id)))
        return samples

    def _launch(self, picks: Sequence[Pick], num_tops: list[int]) -> None:
        count, size, logits = len(picks), self._logits.width, self._logits.contents.array
        settings = np.array([_settings(pick, n, size) for pick, n in zip(picks, num_tops)], float)
        self._device.upload(settings, self._settings[:count])
        needs_order = [n > 0 or _is_ordered(pick) for pick, n in zip(picks, num_tops)]
        step = _SORTED_ROWS if any(needs_order) or any(p.logits_edit for p in picks) else count
        for start in range(0, count, step):
            some = slice(start, min(start + step, count))
            own = edited = logits[some]
            if any(pick.logits_edit for pick in picks[some]):
                rows = zip(own, (pick.logits_edit for pick in picks[some]))
                edited = torch.stack([edit_logits(row, how) if how else row for row, how in rows])
            order = own_order = _ranked(edited) if any(needs_order[some]) else self._no_order
            if edited is not own and any(num_tops[some]):
                own_order = _ranked(own)
            _sample[(some.stop - start,)](
                own, own_order, edited, order, self._settings[some], self._answers[some], size,
                min(power_of_two(size), 4096), 1 + MAX_TOP, power_of_two(MAX_TOP),
                num_warps=16, **UNFUSED,
            )  # fmt: skip


def _ranked(logits: torch.Tensor) -> torch.Tensor:
    return logits.argsort(dim=1, descending=True, stable=True)


def _is_ordered(pick: Pick) -> bool:
    """Whether the uniform number walks from the likeliest token down."""
    return pick.token_id is None and pick.temperature > 0 and (pick.top_k > 0 or pick.top_p < 1)


def _settings(pick: Pick, num_top: int, size: int) -> tuple[float, ...]:
    if pick.token_id is not None and not 0 <= pick.token_id < size:
        raise ValueError(f"Token {pick.token_id} is out of range; the limit is {size}.")
    return (
        -1 if pick.token_id is None else pick.token_id,
        pick.temperature and max(pick.temperature, _COLDEST),
        _is_ordered(pick),
        min(pick.top_k or size, size),
        pick.top_p,
        pick.min_p,
        max(pick.uniform, LEAST_UNIFORM),
        num_top if pick.logprobs else -1,
        pick.logits_edit is not None and pick.token_id is None,
    )


@triton.jit
def _sample(
    logits, own_order, edited, order, settings, answers,
    SIZE: tl.constexpr, TILE: tl.constexpr, NUM_PAIRS: tl.constexpr, TOP_TILE: tl.constexpr,
):  # fmt: skip
    """The token comes from the edited logits, and the log-probabilities from the others."""
    row = tl.program_id(0).to(tl.int64)
    logits, own_order = logits + row * SIZE, own_order + row * SIZE
    edited, order = edited + row * SIZE, order + row * SIZE
    settings, answers = settings + row * _NUM_SETTINGS, answers + row * (2 * NUM_PAIRS)
    top, likeliest = _top(logits, SIZE, TILE, False)
    peak = top
    if tl.load(settings + 8) > 0:
        peak, likeliest = _top(edited, SIZE, TILE, True)
    if (top == float("inf")) | (tl.abs(peak) == float("inf")):
        tl.store(answers, -1.0)
        return

    token, temperature = tl.load(settings).to(tl.int32), tl.load(settings + 1).to(tl.float32)
    if (token < 0) & (temperature == 0):
        token = likeliest
    if token < 0:
        is_ordered, kept = (
            tl.load(settings + 2).to(tl.int32) > 0,
            tl.load(settings + 3).to(tl.int32),
        )
        top_p, min_p = tl.load(settings + 4), tl.load(settings + 5).to(tl.float32)
        if top_p < 1:
            kept = 1 + _place(edited, order, is_ordered, peak, temperature, 0.0, kept, top_p, TILE)
        uniform = tl.load(settings + 6)
        token = _place(edited, order, is_ordered, peak, temperature, min_p, kept, uniform, TILE)
        if is_ordered:
            token = tl.load(order + token).to(tl.int32)
    tl.store(answers, token)

    num_top = tl.load(settings + 7).to(tl.int32)
    if num_top >= 0:
        log_total = tl.log(_total(logits, order, row < 0, top, 1.0, 0.0, SIZE, TILE))
        tl.store(answers + 1, tl.load(logits + token) - top - log_total)
        ranks = tl.arange(0, TOP_TILE)
        is_asked = ranks < num_top
        others = tl.load(own_order + ranks, is_asked, other=0)
        tl.store(answers + 2 + 2 * ranks, others, is_asked)
        tl.store(answers + 3 + 2 * ranks, tl.load(logits + others) - top - log_total, is_asked)


@triton.jit
def _top(logits, SIZE: tl.constexpr, TILE: tl.constexpr, IS_MASKED: tl.constexpr):
    """The top logit and the first token that has it. Infinity if an unmasked one is not finite."""
    best, best_id = tl.full((TILE,), -float("inf"), tl.float32), tl.arange(0, TILE)
    for start in tl.range(0, SIZE, TILE, num_stages=3):
        ids = start + tl.arange(0, TILE)
        values = tl.load(logits + ids, ids < SIZE, other=0.0)
        if not IS_MASKED:
            values = tl.where(tl.abs(values) < float("inf"), values, float("inf"))
        is_better = (ids < SIZE) & (values > best)
        best, best_id = tl.where(is_better, values, best), tl.where(is_better, ids, best_id)
    top = tl.max(best, 0)
    return top, tl.min(tl.where(best == top, best_id, SIZE), 0)


@triton.jit
def _weights(logits, order, is_ordered, top, temperature, min_p, kept, places):
    is_kept = places < kept
    ordered = tl.load(order + places, only_if(is_ordered, is_kept), other=0)
    ids = tl.where(is_ordered, ordered, places)
    weights = tl.exp((tl.load(logits + ids, is_kept, other=0.0) - top) / temperature)
    return tl.where(is_kept & (weights >= min_p), weights, 0.0).to(tl.float64)


@triton.jit
def _total(logits, order, is_ordered, top, temperature, min_p, kept, TILE: tl.constexpr):
    sums = tl.full((TILE,), 0, tl.float64)
    for start in range(0, kept, TILE):
        places = start + tl.arange(0, TILE)
        sums += _weights(logits, order, is_ordered, top, temperature, min_p, kept, places)
    return tl.sum(sums, 0)


@triton.jit
def _place(logits, order, is_ordered, top, temperature, min_p, kept, share, TILE: tl.constexpr):
    """The first place at which the running sum of weights passes this share of their total."""
    left = share * _total(logits, order, is_ordered, top, temperature, min_p, kept, TILE)
    # Rounding may leave a little over at the end. Then the last token with any weight is taken.
    start, found, left_there = 0, 0, left
    while (start < kept) & (left >= 0):
        places = start + tl.arange(0, TILE)
        weight = tl.sum(_weights(logits, order, is_ordered, top, temperature, min_p, kept, places))
        if weight > 0:
            found, left_there = start, left
        start, left = start + TILE, left - weight
    places = found + tl.arange(0, TILE)
    weights = _weights(logits, order, is_ordered, top, temperature, min_p, kept, places)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    is_past = (weights > 0) & (tl.cumsum(weights, 0) > left_there)
    return tl.min(tl.where(is_past, places, last), 0)
