"""The definition of sampling."""

import torch

from stages.kernels.interface import LEAST_UNIFORM
from stages.kernels.logits_edit import unpack_logits_edit
from stages.step import LogitsEdit, Pick, Sample


def sample_row(logits: torch.Tensor, pick: Pick) -> Sample:
    if not logits.isfinite().all():
        return Sample(None)
    token_id = pick.token_id
    if token_id is None:
        edited = logits if pick.logits_edit is None else edit_logits(logits, pick.logits_edit)
        if not edited.max().isfinite():  # the mask allows nothing
            return Sample(None)
        token_id = _choose(edited, pick)
    if not pick.logprobs:
        return Sample(token_id)
    logprobs = logits.log_softmax(0)
    top = []
    if pick.num_top:
        ids = logits.argsort(descending=True, stable=True)[: pick.num_top]
        top = list(zip(ids.tolist(), logprobs[ids].tolist()))
    return Sample(token_id, logprobs[token_id].item(), top)


def edit_logits(logits: torch.Tensor, logits_edit: LogitsEdit) -> torch.Tensor:
    """A copy with the penalties, then the offsets, then the mask. Each rounds once, in float32."""
    ids, penalties, offsets, mask = (
        torch.tensor(array, device=logits.device)
        for array in unpack_logits_edit(logits_edit, len(logits))
    )
    edited, values = logits.clone(), logits[ids]
    edited[ids] = torch.where(values > 0, values / penalties, values * penalties) + offsets
    if len(mask):
        bits = mask[:, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        edited.masked_fill_(bits.flatten()[: len(logits)] == 0, -torch.inf)
    return edited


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
