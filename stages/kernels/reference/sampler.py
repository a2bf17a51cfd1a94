"""The definition of sampling."""

import torch

from stages.step import Pick, Sample


def sample_row(logits: torch.Tensor, pick: Pick) -> Sample:
    if not logits.isfinite().all():
        return Sample(None)
    token_id = _choose(logits, pick) if pick.token_id is None else pick.token_id
    if not pick.logprobs:
        return Sample(token_id)
    logprobs = logits.log_softmax(0)
    top = []
    if pick.num_top:
        ids = logits.argsort(descending=True, stable=True)[: pick.num_top]
        top = list(zip(ids.tolist(), logprobs[ids].tolist()))
    return Sample(token_id, logprobs[token_id].item(), top)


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
    return int(ids[(sums <= pick.uniform * sums[-1]).sum()])
