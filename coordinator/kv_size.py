"""How much KV the stages get, from the memory that their devices have free."""

import logging
from collections import Counter
from collections.abc import Sequence

from cluster.pipeline import Host
from coordinator.planner import Plan
from coordinator.settings import Settings
from stages.errors import StagelineError, describe_bytes
from stages.step import BLOCK_SIZE, blocks_for

logger = logging.getLogger("stageline")

_USUAL_KV_TOKENS = 32768
_MIN_CONTEXT = 256


def size_kv(plan: Plan, hosts: Sequence[Host], settings: Settings) -> tuple[int, int]:
    """The number of blocks, and the context."""
    most = _tokens_that_fit(plan, hosts)
    for name, asked in (("kv_tokens", settings.kv_tokens), ("context", settings.context)):
        if asked is not None:
            if asked > most:
                raise StagelineError(
                    f"{name}={asked} needs more memory than is free; use {name}={most} or less."
                )
            break
    context = settings.context or plan.checkpoint.spec.context
    if settings.kv_tokens is not None:
        return blocks_for(settings.kv_tokens), context
    # The prefix cache fills whatever it is given, and a CPU's memory has other users.
    default = most // 2 if plan.seat.device == "cpu" else most * 9 // 10
    if settings.context is None and context > default:
        context = min(context, max(default // BLOCK_SIZE * BLOCK_SIZE, _MIN_CONTEXT))
        logger.warning(
            "The context is %d tokens, not the model's %d, to fit in memory. "
            "The context setting can raise it to %d.",
            context,
            plan.checkpoint.spec.context,
            min(most, plan.checkpoint.spec.context),
        )
    return blocks_for(max(context, min(default, _USUAL_KV_TOKENS))), context


def _tokens_that_fit(plan: Plan, hosts: Sequence[Host]) -> int:
    free: dict[tuple[str, str], int] = {}
    weights: Counter[tuple[str, str]] = Counter()
    per_token: Counter[tuple[str, str]] = Counter()
    for layers, host in zip(plan.layers, hosts):
        place = (host.node, host.device)
        free[place] = min(free.get(place, host.free_bytes), host.free_bytes)
        weights[place] += plan.checkpoint.weight_bytes(layers)
        per_token[place] += plan.checkpoint.kv_bytes_per_token(layers)
    for place in free:
        needed = weights[place] + _MIN_CONTEXT * per_token[place]
        if needed > free[place]:
            raise StagelineError(
                f"The model needs {describe_bytes(needed)} on {place[1]}, and only "
                f"{describe_bytes(free[place])} is free. Use quantize='q8_0' or a smaller model."
            )
    most = min((free[place] - weights[place]) // per_token[place] for place in free)
    return most // BLOCK_SIZE * BLOCK_SIZE
