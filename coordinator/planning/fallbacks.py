"""Where a model goes: on the cards alone, or with its experts in main memory, or on CPUs too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from cluster.pipeline import Node
from coordinator.planning.planner import (
    USUAL_KV_TOKENS,
    DoesNotFitError,
    Plan,
    can_add_cpus,
    make_plan,
)
from coordinator.planning.slots import find_places
from coordinator.settings import Settings
from stages.checkpoints.checkpoint import Checkpoint

Measure = Callable[[Sequence[Node], str], Sequence[Node]]  # fills in the speeds of a kind of device

_MOVED = (
    "The GPUs cannot hold the model, so its experts run on CPUs, from main memory, more slowly."
)
_NO_MTP = "The multi-token head is left out to save memory. speculate='mtp' insists on it."
_LEAST_CONTEXT_SHARE = 0.75  # that a head which nobody asked for must leave


def first_that_fits(
    checkpoint: Checkpoint,
    settings: Settings,
    nodes: Sequence[Node],
    runtime: str,
    shares_gpus: bool,
    measure: Measure = lambda nodes, kind: nodes,
) -> Plan:
    """Devices are timed only where there is something to weigh up, and each kind once.

    Unless it was asked for, a multi-token head is kept only where it costs the model little.
    """
    places, has_experts = find_places(nodes, settings, shares_gpus), checkpoint.spec.has_experts
    has_choice = len({(node.id, card and card.name) for node, card in places}) > 1
    kinds = {"cuda" if card else "cpu" for _, card in places}
    timed: set[str] = set()

    def attempt(model: Checkpoint, own: Settings, adds_cpus: bool = False) -> Plan:
        nonlocal nodes
        if adds_cpus or (has_choice and own.layers is None):
            uses_cores = adds_cpus or (has_experts and own.experts_device == "cpu")
            for kind in sorted((kinds | {"cpu"} if uses_cores else kinds) - timed):
                nodes = measure(nodes, kind)
                timed.add(kind)
        return make_plan(model, own, nodes, runtime, shares_gpus, adds_cpus)

    may_move_experts = has_experts and settings.experts_device == "auto" and "cuda" in kinds
    options = (settings, may_move_experts, can_add_cpus(nodes, settings))
    plain = _in_turn(partial(attempt, checkpoint.without_mtp()), *options)
    if checkpoint.spec.mtp is None:
        return plain
    with_head = partial(_in_turn, partial(attempt, checkpoint), *options)
    if settings.speculate != "mtp":
        return with_head_if_cheap(with_head, replace(plain, notes=(*plain.notes, _NO_MTP)))
    try:
        return with_head()
    except DoesNotFitError as error:
        raise DoesNotFitError(f"{error} It fits with speculate='ngram'.") from None


def with_head_if_cheap(with_head: Callable[[], Plan], plain: Plan) -> Plan:
    """A head must fit, move nothing off the GPUs, and take no large part of a short context."""

    def places(own: Plan) -> set[tuple[str, bool]]:
        return {(slot.kind, slot.host is None) for slot in own.slots}

    try:
        plan = with_head()
    except DoesNotFitError:
        return plain
    least = min(_LEAST_CONTEXT_SHARE * plain.longest_sequence, USUAL_KV_TOKENS)
    return plan if places(plan) <= places(plain) and plan.longest_sequence >= least else plain


def _in_turn(
    attempt: Callable[..., Plan], settings: Settings, may_move_experts: bool, may_add_cpus: bool
) -> Plan:
    try:
        return attempt(settings)
    except DoesNotFitError as error:
        problem, with_experts = str(error), ""
    if may_move_experts:
        try:
            plan = attempt(settings.replace(experts_device="cpu"))
            return replace(plan, notes=(_MOVED, *plan.notes))
        except DoesNotFitError as error:
            with_experts = f" With experts_device='cpu': {error}"
    if may_add_cpus:
        try:
            return attempt(settings, adds_cpus=True)
        except DoesNotFitError as error:
            problem = str(error)
    raise DoesNotFitError(problem + with_experts)
