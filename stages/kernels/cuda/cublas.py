"""Products with dense float16 and bfloat16 weights, through torch."""

import torch
from torch import Tensor as Array


def multiply(
    x: Array, weights: Array, bias: Array | None, out: Array, add: bool, scale: float
) -> None:
    """`out` has the operands' type, or is float32 where `can_add_in_float32`."""
    if out.dtype == x.dtype:
        out.addmm_(x, weights.T, beta=int(add), alpha=scale)
    else:
        torch.addmm(out, x, weights.T, out_dtype=out.dtype, beta=int(add), alpha=scale, out=out)
    if bias is not None:
        out.add_(bias, alpha=scale)


def can_add_in_float32(place: torch.device) -> bool:
    """Only recent versions of torch can, so try it. The sum fits neither half type."""
    for dtype in (torch.float16, torch.bfloat16):
        x = torch.full((16, 16), 128, dtype=dtype, device=place)
        out = torch.ones(16, 16, device=place)
        try:
            multiply(x, x, None, out, add=True, scale=0.5)
        except (TypeError, RuntimeError):
            return False
        if not (out == 1 + 8 * 128 * 128).all():
            return False
    return True
