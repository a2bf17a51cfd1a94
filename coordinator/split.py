"""Which layers go on which stage."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from stages.errors import StagelineError


def balanced_counts(num_layers: int, num_stages: int, head_cost: float) -> list[int]:
    """Layers for each stage, where the head costs as much as `head_cost` layers.

    Decode runs the head for every token and prefill almost never does, so they want different
    splits. This one keeps the worse of the two as close as it can to an even load.
    """
    if num_stages > num_layers:
        raise StagelineError(
            f"Cannot split {num_layers} layers over {num_stages} stages; "
            f"use {num_layers} stages or fewer."
        )
    if num_stages == 1:
        return [num_layers]

    def counts_with(last: int) -> list[int]:
        each, extra = divmod(num_layers - last, num_stages - 1)
        # The first stage also holds the embedding, so the extra layers go elsewhere.
        return [each] * (num_stages - 1 - extra) + [each + 1] * extra + [last]

    def slowest_shares(counts: list[int]) -> list[float]:
        prefill = max(counts) / num_layers
        decode = max(*counts, counts[-1] + head_cost) / (num_layers + head_cost)
        return sorted((prefill, decode), reverse=True)

    return min(map(counts_with, range(num_layers - num_stages + 1, 0, -1)), key=slowest_shares)


def check_counts(counts: Sequence[int], num_layers: int, num_stages: int | None) -> None:
    given = f"layers={','.join(map(str, counts))}"
    if num_stages not in (None, len(counts)):
        raise StagelineError(
            f"{given} describes {len(counts)} stages, but stages={num_stages}; give one count for "
            "each stage."
        )
    if min(counts) < 1:
        raise StagelineError(
            f"{given} leaves a stage with {min(counts)} layers; give each 1 or more."
        )
    if sum(counts) != num_layers:
        raise StagelineError(
            f"{given} adds up to {sum(counts)}, but the model has {num_layers} layers; make the "
            f"counts add up to {num_layers}."
        )


def layer_ranges(counts: Sequence[int]) -> tuple[range, ...]:
    return tuple(range(start, stop) for start, stop in pairwise([0, *accumulate(counts)]))
