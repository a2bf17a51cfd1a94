"""A checkpoint's multi-token head. A fault in it never keeps the model itself from opening."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stages.checkpoints.checkpoint import Checkpoint, assemble
from stages.errors import StagelineError
from stages.model.spec import ModelSpec
from stages.tensors.tensor import Tensor

Found = Sequence[tuple[str, str, Tensor]]  # as `assemble` takes them


class Mtp(NamedTuple):
    """One of the two is set."""

    checkpoint: Checkpoint | None = None  # the whole model, with its head
    problem: str = "it has no multi-token head"


def find_mtp(
    source: object, model: Checkpoint, head: ModelSpec | None, read: Callable[[ModelSpec], Found]
) -> Mtp:
    """`read` gives the head's tensors, named as those of a model of one layer."""
    if head is None:
        return Mtp(problem=f"no multi-token head is supported for {model.spec.family} models")
    shared = [(name, name, model.tensors[name]) for name in ("embedding", "head")]
    try:
        if not (found := read(head)):
            return Mtp(problem="its files have no multi-token head, which many copies leave out")
        names = {name for name, _, _ in (*found, *shared)}
        if lacking := next((name for name, _ in head.shapes() if name not in names), None):
            return Mtp(
                problem=f"its multi-token head lacks the tensor {lacking.split('.', 1)[-1]!r}"
            )
        own = assemble(source, head, [*found, *shared], is_tied=False)
    except StagelineError as error:
        fault = str(error).partition(". ")[0]  # the remedy is meant for a whole model
        return Mtp(problem=f"its multi-token head cannot be read ({fault})")
    return Mtp(model.with_mtp(own), "")
