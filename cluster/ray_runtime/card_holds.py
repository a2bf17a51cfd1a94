"""Holds particular GPUs in Ray, which has no way to ask for one, or to tell which are free.

It hands out whichever it likes, and only a task that runs there learns which that was.
"""

import contextlib
import time
import uuid
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.pipeline import Node
from stages.cards import Card

GROUP_WAIT_S = 3
RECOUNT_S = 0.5  # until Ray counts what was given back as free again
_ASK_S = 30  # a worker may have to start
_SURVEY = "stageline-survey-"  # begins the name of a group that is about to be given back
_SAME_BYTES = 64 << 20  # idle cards differ by less


def free_cards(node: Node, count: int) -> tuple[Card, ...]:
    """Those of the node's cards that no other job holds, where Ray counts so many."""
    groups = [_request(node, f"{_SURVEY}{uuid.uuid4()}") for _ in range(count)]
    try:
        free = _identify(groups)
    finally:
        _give_back(groups)
    return tuple(card for card in node.gpus if card.selector in free)


def wait_for_surveys() -> None:
    """Until no other Coordinator holds cards only to see which they are."""
    deadline_s = time.monotonic() + GROUP_WAIT_S + _ASK_S
    while time.monotonic() < deadline_s and any(
        group["name"].startswith(_SURVEY) and group["state"] != "REMOVED"
        for group in placement_group_table().values()
    ):
        time.sleep(2 * RECOUNT_S)


def hold_cards(
    node: Node, wanted: Sequence[Card], planned: Collection[Card]
) -> dict[Card, tuple[Card, Any]]:
    """For each wanted card, the one that is held for it, and its group. Empty unless all are had.

    A twin that is not in the plan will do, so that jobs which start at once need not fight over
    one card. Any other is kept until the end, so that Ray must offer the next.
    """
    groups: list[Any] = []
    offered: dict[str, Any] = {}
    held: dict[Card, tuple[Card, Any]] = {}
    try:
        while len(held) < len(wanted):
            more = [_request(node) for _ in range(len(wanted) - len(held))]
            groups += more
            offered |= _identify(more)
            if len(offered) < len(groups):
                held = {}
                break
            held = {
                card: (match, offered[match.selector])
                for card, match in _match(node, wanted, planned, offered).items()
            }
    except BaseException:
        _give_back(groups)
        raise
    kept = [group for _, group in held.values()]
    _give_back([group for group in groups if group not in kept])
    return held


def placed_in_time(groups: Sequence[Any]) -> list[Any]:
    """Ray drops the fraction of a timeout, and with 0 calls no group ready."""
    deadline_s = time.monotonic() + GROUP_WAIT_S
    return [own for own in groups if own.wait(max(1, round(deadline_s - time.monotonic())))]


def _match(
    node: Node, wanted: Sequence[Card], planned: Collection[Card], offered: Collection[str]
) -> dict[Card, Card]:
    matches = {card: card for card in wanted if card.selector in offered}
    others = [card for card in node.gpus if card.selector in offered and card not in planned]
    for card in sorted({*wanted} - {*matches}, key=lambda card: -card.free_bytes):
        for other in others:
            if other.name == card.name and other.free_bytes > card.free_bytes - _SAME_BYTES:
                matches[card] = other
                others.remove(other)
                break
    return matches


def _request(node: Node, name: str = "") -> Any:
    where = [{"ray.io/node-id": node.id}]
    return placement_group([{"GPU": 1.0}], name=name, bundle_label_selector=where)


def _identify(groups: Sequence[Any]) -> dict[str, Any]:
    """The groups that Ray places in time, by the selector of each one's card."""
    # Shipped by value. It starts no CUDA, so one worker may answer for every card in turn.
    ask: Any = ray.remote(num_cpus=0, num_gpus=1, max_calls=0)(lambda: ray.get_gpu_ids()[0])
    placed, found = placed_in_time(groups), {}
    with contextlib.suppress(ray.exceptions.RayError):  # the node is lost, or is silent
        for group in placed:
            answer = ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, 0))
            found[str(ray.get(answer.remote(), timeout=_ASK_S))] = group
    return found


def _give_back(groups: Sequence[Any]) -> None:
    for group in groups:
        remove_placement_group(group)
    if groups:
        time.sleep(RECOUNT_S)
