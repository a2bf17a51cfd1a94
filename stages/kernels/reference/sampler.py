"""The definition of sampling."""

import torch

from stages.kernels.interface import LEAST_UNIFORM
from stages.kernels.steering import unpack_steering
from stages.step import Pick, Sample, Steering


def sample_row(logits: torch.Tensor, pick: Pick) -> Sample:
    if not logits.isfinite().all():
        return Sample(None)
    token_id = pick.token_id
    if token_id is None:
        steered = logits if pick.steering is None else steer(logits, pick.steering)
        if not steered.max().isfinite():  # the mask allows nothing
            return Sample(None)
        token_id = _choose(steered, pick)
    if not pick.logprobs:
        return Sample(token_id)
    logprobs = logits.log_softmax(0)
    top = []
    if pick.num_top:
        ids = logits.argsort(descending=True, stable=True)[: pick.num_top]
        top = list(zip(ids.tolist(), logprobs[ids].tolist()))
    return Sample(token_id, logprobs[token_id].item(), top)


def steer(logits: torch.Tensor, steering: Steering) -> torch.Tensor:
    """A copy with the penalties, then the offsets, then the mask. Each rounds once, in float32."""
    ids, penalties, offsets, mask = (
        torch.tensor(array, device=logits.device)
        for array in unpack_steering(steering, len(logits))
    )
    steered, values = logits.clone(), logits[ids]
    steered[ids] = torch.where(values > 0, values / penalties, values * penalties) + offsets
    if len(mask):
        bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        steered.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)
    return steered


def _choose(logits: torch.Tensor, pick: Pick) -> int:
    """Apply temperature, top-k, top-p and min-p in that order, then spend the uniform number.

    It picks along the token ids, or from likeliest to least likely under top-k or top-p.
    """
    if pick.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / pick.temperature).exp()
    ids = torch.arange(len(logits), device=logits.device)
    if pick.top_k or pick.top_p < 1:
        ids = logits.argsort(descending=True, stable=True)[: pick.top_k or None]
    if pick.top_p < 1:
        sums = weights[ids].cumsum(0)
        ids = ids[: int((sums <= pick.top_p * sums[-1]).sum()) + 1]
    ids = ids[weights[ids] >= pick.min_p]
    sums = weights[ids].cumsum(0)
    return int(ids[(sums <= max(pick.uniform, LEAST_UNIFORM) * sums[-1]).sum()])
