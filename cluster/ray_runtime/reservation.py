"""The placement groups that hold cards and cores for the stages."""

import contextlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from cluster.pipeline import Placement
from cluster.ray_runtime import private_api
from cluster.ray_runtime.card_holds import RECOUNT_S, hold_cards, placed_in_time
from cluster.ray_runtime.nodes import CLAIM
from cluster.ray_runtime.owner import is_bare_replica, may_hold_cores
from cluster.ray_runtime.reservation_reaper import start_reaper

logger = logging.getLogger("stageline")
_TOKEN = 0.0001  # of a node's own resource; Ray refuses an empty bundle


@dataclass
class _Lack:
    """The cores that a CPU stage uses, and does not hold."""

    group: Any
    node_id: str
    cores: float


class Reservation:
    """A group cannot be resized, so each stage has its own, or shares that of its card.

    Nobody waits while holding a part, so Coordinators that start at once cannot deadlock.
    """

    def __init__(self, is_shared: bool) -> None:
        """In a Ray that is not shared, there is no one to keep cores from."""
        self._is_shared = is_shared
        self._groups: list[Any] = []  # each as often as it has stages
        self._cores: list[tuple[Any, Any]] = []  # a stage's group, and one with more cores for it
        self._lacking: list[_Lack] = []
        self._reaper: Any = None
        self._lock = threading.RLock()  # `top_up` has a thread of its own

    def reserve(
        self, placements: Sequence[Placement], must_have_cores: bool = False
    ) -> list[tuple[Any, str]]:
        """A group for each placement, with the device that it holds, or none at all.

        It asks only for cores that are free. If another job is quicker, the stages do without.
        """
        on_cores = [own for own in placements if own.uses_cores and self._is_shared]
        is_sharing = any(placement.node.is_busy for placement in on_cores)
        with self._lock:
            places = self._try(placements, takes_cores=bool(on_cores))
            if on_cores and not (places or must_have_cores):
                places, is_sharing = self._try(placements, takes_cores=False), True
        if places and is_sharing:
            logger.warning("Ray has too few free cores, so stages share theirs with other work.")
        return places

    def top_up(self) -> None:
        """A replica takes the cores that it lacked, as after a rolling update, once they are free.

        In a program they may be free only between two of its tasks.
        """
        with self._lock:
            for lack in [*self._lacking] if self._lacking and is_bare_replica() else ():
                free = private_api.free_resources().get(lack.node_id, {}).get("CPU", 0)
                if not (cores := _round_down(min(lack.cores, free))):
                    continue
                where = [{"ray.io/node-id": lack.node_id}]
                more = placement_group([{"CPU": cores}], bundle_label_selector=where)
                self._cores.append((lack.group, more))
                self._renew_reaper()
                if placed_in_time([more]):
                    lack.cores -= cores
                else:
                    _remove(self._cores.pop()[1])
                return  # Ray's count of what is free takes a moment to follow

    def take_over(self, other: "Reservation") -> None:
        with self._lock:
            if other._groups:
                self._groups, other._groups = [*self._groups, *other._groups], []
                self._cores, other._cores = [*self._cores, *other._cores], []
                self._lacking, other._lacking = [*self._lacking, *other._lacking], []
                self._renew_reaper()
                other._end_reaper()

    def release(self, group: Any) -> None:
        with self._lock:
            self._groups.remove(group)
            is_last = group not in self._groups
            own = [pair for pair in self._cores if pair[0] == group]
            for pair in own if is_last else own[:1]:
                self._cores.remove(pair)
                _remove(pair[1])
            if is_last:
                self._lacking = [lack for lack in self._lacking if lack.group != group]
                _remove(group)

    def release_all(self) -> None:
        with self._lock:
            while self._groups:
                self.release(self._groups[-1])
            self._end_reaper()

    def _try(self, placements: Sequence[Placement], takes_cores: bool) -> list[tuple[Any, str]]:
        first = len(self._groups)
        first_cores, places = len(self._cores), self._place(placements, takes_cores)
        groups = [group for group, _ in places] + [own for _, own in self._cores[first_cores:]]
        self._renew_reaper()
        if places and len(placed_in_time(groups)) == len(groups):
            return places
        for group in self._groups[first:]:
            self.release(group)
        return []

    def _place(self, placements: Sequence[Placement], takes_cores: bool) -> list[tuple[Any, str]]:
        places: dict[int, tuple[Any, str]] = {}
        for node in {p.node.id: p.node for p in placements if p.gpu_share}.values():
            cards = {i: p.card for i, p in enumerate(placements) if p.node.id == node.id and p.card}
            wanted = {i: card for i, card in cards.items() if placements[i].gpu_share}
            if not (held := hold_cards(node, [*{*wanted.values()}], cards.values())):
                return []
            for index, planned in wanted.items():
                card, group = held[planned]
                places[index] = group, card.device
                self._groups.append(group)
        for index, bundle in enumerate(_bundles(placements, takes_cores)):
            where = [{"ray.io/node-id": placements[index].node.id}]
            if index not in places:
                self._groups.append(placement_group([bundle], bundle_label_selector=where))
                places[index] = self._groups[-1], placements[index].device
                own, count = placements[index], bundle.get("CPU", 0)
                if own.uses_cores and count < own.threads and self._is_shared:
                    self._lacking.append(_Lack(self._groups[-1], own.node.id, own.threads - count))
            elif placements[index].uses_cores:
                cores = placement_group([bundle], bundle_label_selector=where)
                self._cores.append((places[index][0], cores))
        return [places[index] for index in range(len(placements))]

    def _renew_reaper(self) -> None:
        """The new one comes first, so that there is no moment without."""
        reaper = start_reaper(self._groups + [own for _, own in self._cores])
        self._end_reaper()
        self._reaper = reaper

    def _end_reaper(self) -> None:
        if self._reaper is not None:
            ray.kill(self._reaper)
            self._reaper = None


def _remove(group: Any) -> None:
    if ray.is_initialized():
        with contextlib.suppress(Exception):  # a handle from a session that has ended
            remove_placement_group(group)


def _bundles(placements: Sequence[Placement], takes_cores: bool) -> Iterator[dict[str, float]]:
    """Fractions allow more stages than cores. Where none may be held, the node is only claimed."""
    free, holds_cores = private_api.free_resources(), may_hold_cores()
    num_places = Counter(placement.node.id for placement in placements if placement.uses_cores)
    for placement in placements:
        cores, claim = 0.0, _TOKEN
        if takes_cores and placement.uses_cores:
            if holds_cores:
                each = free.get(placement.node.id, {}).get("CPU", 0) / num_places[placement.node.id]
                cores = _round_down(min(placement.threads, each))
            elif not placement.node.is_busy:
                claim = _round_down(CLAIM / num_places[placement.node.id])
        amounts = {"CPU": cores, f"node:{placement.node.address}": claim}
        yield {name: amount for name, amount in amounts.items() if amount}


def wait_for_devices(count: int, device: str, timeout_s: float) -> bool:
    """Whether they came. A pending group is the demand that an autoscaler acts on."""
    if device == "cpu":
        group = placement_group([{"CPU": 1.0} for _ in range(count)], "STRICT_SPREAD")
    else:
        group = placement_group([{"GPU": 1.0} for _ in range(count)], "PACK")
    try:
        deadline_s = time.monotonic() + timeout_s
        while not (has_come := group.wait(1)) and time.monotonic() < deadline_s:
            pass
    finally:
        remove_placement_group(group)
    time.sleep(RECOUNT_S)
    return has_come


def _round_down(amount: float) -> float:
    return math.floor(amount) if amount >= 1 else math.floor(amount * 1000) / 1000
