"""Moves pages into and out of a stage's shard, as a Step's KV operations say.

A state is known by its index in `ModelSpec.states`, which does not depend on the split.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from stages.kernels.interface import Pages
from stages.staging import Parts, Staging
from stages.state import LayerState
from stages.step import Awaited, KVOps, KVRange, Route, Step

KVSender = Callable[[Sequence[Route], Route, int, int, int, np.ndarray], None]


def hand_over(
    routes: Sequence[Route], route: Route, number: int, state: int, first: int, pages: np.ndarray
) -> None:
    """The KV sender within one process, where an address is the staging area itself."""
    route.address.put(number, state, first, pages)


class Shipping:
    def __init__(self, states: Sequence[LayerState]) -> None:
        self.staging = Staging(0)
        self.kv_sender: KVSender = hand_over
        self._states = states

    def take_in(self, step: Step, kv_ops: KVOps, shard: Mapping[int, Pages]) -> Step:
        """Before the Step's tokens are computed."""
        for number, kv_range in kv_ops.imports:
            staged = self.staging.take(number)
            for state, held in shard.items():
                _import(held, staged.get(state, {}), *self._part(kv_range, state))
        if kv_ops.load:
            for state, held in shard.items():
                if blocks := self._part(kv_ops.load, state)[1]:
                    held.write(blocks, step.pages[state])
            return replace(step, pages={i: p for i, p in step.pages.items() if i not in shard})
        if kv_ops.newest is not None:
            self.staging.keep(kv_ops.live, kv_ops.newest)
            arrived = [a for a in kv_ops.awaited if all(self._has(a, state) for state in shard)]
            return replace(step, kv_ops=kv_ops._replace(awaited=arrived))
        return step

    def send_out(self, step: Step, kv_ops: KVOps, shard: Mapping[int, Pages]) -> Step:
        """After them."""
        for number, kv_range in kv_ops.exports:
            for state, pages in self._read(kv_range, shard).items():
                layer, first = self._states[state].layer, self._part(kv_range, state)[0]
                route = next(route for route in kv_ops.routes if layer < route.stop_layer)
                self.kv_sender(kv_ops.routes, route, number, state, first, pages)
        if kv_ops.save:
            return replace(step, pages={**step.pages, **self._read(kv_ops.save, shard)})
        return step

    def _part(self, kv_range: KVRange, state: int) -> tuple[int, Sequence[int]]:
        return kv_range.of(self._states[state].spec.addressing)

    def _read(self, kv_range: KVRange, shard: Mapping[int, Pages]) -> dict[int, np.ndarray]:
        tables = {state: self._part(kv_range, state)[1] for state in shard}
        return {state: shard[state].read(blocks) for state, blocks in tables.items() if blocks}

    def _has(self, awaited: Awaited, state: int) -> bool:
        count = awaited.count_of(self._states[state].spec.addressing)
        return self.staging.count(awaited.number, state) == count


def _import(held: Pages, parts: Parts, first: int, blocks: Sequence[int]) -> None:
    """Parts may begin earlier than the blocks, if the prefix cache has gained some."""
    num_written = 0
    for start, pages in parts.items():
        pages, offset = pages[max(0, first - start) :], max(0, start - first)
        if len(pages):
            held.write(blocks[offset : offset + len(pages)], pages)
        num_written += len(pages)
    if num_written != len(blocks):
        raise LookupError(f"{num_written} of a transfer's {len(blocks)} blocks were staged")
