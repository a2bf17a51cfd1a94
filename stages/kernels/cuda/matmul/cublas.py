"""Products with dense float16 and bfloat16 weights, through torch."""

import torch
from torch import Tensor as Array


def multiply(
    x: Array, weights: Array, bias: Array | None, out: Array, add: bool, scale: float
) -> None:
    """`out` has the operands' type, or is float32."""
    if out.dtype == x.dtype:
        out.addmm_(x, weights.T, beta=int(add), alpha=scale)
    else:
        torch.addmm(out, x, weights.T, out_dtype=out.dtype, beta=int(add), alpha=scale, out=out)
    if bias is not None:
        out.add_(bias, alpha=scale)
