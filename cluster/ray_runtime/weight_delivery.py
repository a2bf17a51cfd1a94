"""Sends workers the pieces of the weights that they can get nowhere else."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from itertools import zip_longest

from cluster.ray_runtime.actor import Remote
from stages.checkpoints.storage.shared_file import SharedFile, Wanted


def delivery_rounds(
    stages: Sequence[Remote],
    missing: Sequence[Sequence[tuple[int, Wanted]]],
    files: Sequence[SharedFile],
    method: str,
) -> Iterator[tuple[list[Remote], list[Future]]]:
    """Each round sends one piece to every stage that still lacks any. Gather it before the next."""
    for pieces in zip_longest(*missing):
        takers = {stage: item for stage, item in zip(stages, pieces) if item}
        calls = [s.call(method, i, piece, files[i].read(piece)) for s, (i, piece) in takers.items()]
        yield [*takers], calls
