"""Moves KV into and out of a stage's shard, as a Step's KV operations say."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from stages.kernels.interface import Kernels, KVCache
from stages.model.spec import ModelSpec
from stages.staging import Staging
from stages.step import Awaited, KVOps, KVRange, Route, Step

KVSender = Callable[[Sequence[Route], Route, int, int, int, np.ndarray], None]


def hand_over(
    routes: Sequence[Route], route: Route, number: int, layer: int, first: int, pages: np.ndarray
) -> None:
    """The KV sender within one process, where an address is the staging area itself."""
    route.address.put(number, layer, first, pages)


class Shipping:
    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        self.staging = Staging(0)
        self.kv_sender: KVSender = hand_over
        self._spec, self._kernels = spec, kernels

    def take_in(self, step: Step, kv_ops: KVOps, kv: Mapping[int, KVCache]) -> Step:
        """Before the Step's tokens are computed."""
        for number, kv_range in kv_ops.imports:
            staged = self.staging.take(number)
            for layer, cache in kv.items():
                self._import(cache, staged.get(layer, {}), *self._part(kv_range, layer))
        if kv_ops.load:
            for layer, cache in kv.items():
                if blocks := self._part(kv_ops.load, layer)[1]:
                    self._kernels.write_kv(cache, blocks, step.pages[layer])
            return replace(step, pages={i: p for i, p in step.pages.items() if i not in kv})
        if kv_ops.newest is not None:
            self.staging.keep(kv_ops.live, kv_ops.newest)
            arrived = [a for a in kv_ops.awaited if all(self._has(a, layer) for layer in kv)]
            return replace(step, kv_ops=kv_ops._replace(awaited=arrived))
        return step

    def send_out(self, step: Step, kv_ops: KVOps, kv: Mapping[int, KVCache]) -> Step:
        """After them."""
        for number, kv_range in kv_ops.exports:
            for layer, pages in self._read(kv_range, kv).items():
                route = next(route for route in kv_ops.routes if layer < route.stop_layer)
                first = self._part(kv_range, layer)[0]
                self.kv_sender(kv_ops.routes, route, number, layer, first, pages)
        if kv_ops.save:
            return replace(step, pages={**step.pages, **self._read(kv_ops.save, kv)})
        return step

    def _part(self, kv_range: KVRange, layer: int) -> tuple[int, Sequence[int]]:
        return kv_range.of(self._spec.window_of(layer))

    def _read(self, kv_range: KVRange, kv: Mapping[int, KVCache]) -> dict[int, np.ndarray]:
        tables = {layer: self._part(kv_range, layer)[1] for layer in kv}
        return {i: self._kernels.read_kv(kv[i], blocks) for i, blocks in tables.items() if blocks}

    def _has(self, awaited: Awaited, layer: int) -> bool:
        count = awaited.num_window_blocks if self._spec.window_of(layer) else awaited.num_blocks
        return self.staging.count(awaited.number, layer) == count

    def _import(
        self, cache: KVCache, parts: Mapping[int, np.ndarray], first: int, blocks: Sequence[int]
    ) -> None:
        """Parts may begin earlier than the blocks, if the prefix cache has gained some."""
        num_written = 0
        for start, pages in parts.items():
            pages, offset = pages[max(0, first - start) :], max(0, start - first)
            if len(pages):
                self._kernels.write_kv(cache, blocks[offset : offset + len(pages)], pages)
            num_written += len(pages)
        if num_written != len(blocks):
            raise LookupError(f"{num_written} of a transfer's {len(blocks)} blocks were staged")
