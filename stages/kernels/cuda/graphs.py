"""Replays a recording: as a CUDA graph for each layout that fits one, or launch by launch."""

import gc
from collections.abc import Callable, Sequence

import torch

from stages.kernels.cuda.batch import CudaBatch
from stages.kernels.cuda.device import Device


class Recording:
    def __init__(
        self, device: Device, operations: Sequence[Callable[[], None]], batches: Sequence[CudaBatch]
    ) -> None:
        self._device, self._operations, self._batches = device, operations, batches
        self._graphs: dict[object, Callable[[], None]] = {}

    def __call__(self) -> None:
        with self._device.selected():
            if not (self._device.has_graphs and all(b.fits_a_graph for b in self._batches)):
                self._launch()
                return
            layout = tuple(batch.layout for batch in self._batches)
            if layout in self._graphs:
                self._graphs[layout]()
            else:
                # A capture runs nothing, and must not compile or allocate, so launch first.
                self._launch()
                self._graphs[layout] = capture(self._launch)

    def _launch(self) -> None:
        for operation in self._operations:
            operation()


def capture(launch: Callable[[], None]) -> Callable[[], None]:
    """Capture on the current stream, which other threads are free to wait for meanwhile."""
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # freeing an old graph would spoil the capture
    try:
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
    return graph.replay
