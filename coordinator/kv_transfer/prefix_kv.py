"""Moves KV between the prefix cache and a saved prefix's segments. Both ways go round the ring."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from coordinator.engine.runner import Engine
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.kv_transfer.prefix_segment import Entry, Segment
from coordinator.sampling import Sampling
from coordinator.scheduler.kv_manager import first_in_window
from coordinator.scheduler.request import Holding, Request
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE, KVOps, KVRange, Step

_SLICE_BYTES = 2 << 20  # in one Step: small enough to stay in the processor's cache
_IN_FLIGHT = 4
_TRIES = 5

Errand = tuple[KVOps, dict[int, np.ndarray]]
# Begins a segment whose layers have these shapes.
Begin = Callable[[dict[str, Entry]], contextlib.AbstractContextManager[Segment]]


class _LostError(Exception):
    """The blocks were evicted, or the epoch ended."""


class PrefixKV:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._memory = engine, engine.scheduler.memory
        checkpoint = engine.deployment.checkpoint
        self._spec, self._dtype = checkpoint.spec, checkpoint.kv_type.name
        layers = filter(self._spec.kv_shape, range(self._spec.num_layers))
        self._windows = {layer: self._spec.window_of(layer) for layer in layers}
        block_bytes = sum(entry.row_bytes for entry in self.shapes(1, 1).values())
        self._slice_blocks = max(1, _SLICE_BYTES // max(1, block_bytes))

    def shapes(self, count: int, num_window: int) -> dict[str, Entry]:
        """Of so many blocks, of which sliding layers have only the last."""
        shapes = {}
        for layer, window in self._windows.items():
            heads, size = self._spec.kv_shape(layer) or (0, 0)
            rows = num_window if window else count
            shapes[f"layers.{layer}"] = Entry(self._dtype, (rows, heads, 2, BLOCK_SIZE * size))
        return shapes

    def fits(self, segment: Segment) -> bool:
        """Whether it has exactly the tensors that this pipeline would write."""
        found = {name: entry._replace(offset=0) for name, entry in segment.layers.items()}
        count, num_window = segment.num_blocks, _count_window(segment)
        return num_window <= count and found == self.shapes(count, num_window)

    def compute(self, request: Request, count: int) -> None:
        """Have its first blocks in the cache."""
        if count:
            job = OutputProcessor(request.for_kv(count * BLOCK_SIZE), Sampling(), None)
            try:
                self._engine.submit([job])
                job.future.result()
            finally:
                self._engine.cancel(job)

    def save(self, request: Request, first: int, count: int, begin: Begin) -> None:
        """Write its blocks from `first` up to `count` as one segment."""
        _retry(lambda: self._save(request, first, count, begin))

    def load(self, request: Request, segments: Sequence[Segment]) -> None:
        """The segments fit, and have the request's tokens."""
        _retry(lambda: self._load(request, segments))

    def _save(self, request: Request, first: int, count: int, begin: Begin) -> None:
        self.compute(request, count)
        keys = [*request.block_keys(0, count)]
        with (
            self._holding(lambda: self._hold_cached(keys)) as (held, epoch),
            begin(self.shapes(count - first, count - max(first, held.first_window))) as segment,
        ):
            ranges = self._slices(held, first, count)
            saves: Iterator[Errand] = ((KVOps(save=r), {}) for r in ranges)
            for step in self._round_trips(epoch, saves):
                for layer, pages in step.pages.items():
                    segment.write(f"layers.{layer}", pages)

    def _load(self, request: Request, segments: Sequence[Segment]) -> None:
        count, num_window = request.num_prompt // BLOCK_SIZE, 0
        for segment in segments if self._spec.window else ():  # the unbroken run at the end
            rows = _count_window(segment)
            num_window = rows + num_window * (rows == segment.num_blocks)
        with self._holding(lambda: self._hold_empty(count, num_window)) as (held, epoch):
            deque(self._round_trips(epoch, self._loads(held, segments)), maxlen=0)
            with self._engine.lock:
                if epoch != self._engine.epoch:
                    raise _LostError
                request.held, held.num_window_published = held, held.first_window
                self._memory.publish(request, count)

    def _loads(self, held: Holding, segments: Sequence[Segment]) -> Iterator[Errand]:
        stop = 0
        for segment in segments:
            first, stop = stop, stop + segment.num_blocks
            segment.rewind()
            rows = _count_window(segment)
            skipped = held.first_window - (stop - rows)  # the oldest window blocks may not fit
            for layer, window in self._windows.items():
                if window and 0 < skipped < rows:
                    segment.read(f"layers.{layer}", skipped)
            for kv_range in self._slices(held, first, stop):
                counts = {i: len(kv_range.of(window)[1]) for i, window in self._windows.items()}
                pages = {i: segment.read(f"layers.{i}", n) for i, n in counts.items() if n}
                yield KVOps(load=kv_range), pages

    def _hold_cached(self, keys: list[bytes]) -> Holding:
        """With all the window blocks that are cached, so that a shorter match can hit too."""
        memory, count = self._memory, len(keys)
        found, sliding = memory.blocks.find(keys), memory.window_blocks.find(reversed(keys))[::-1]
        first = count - len(sliding)
        if len(found) < count or (
            memory.window and first > first_in_window(count * BLOCK_SIZE, memory.window)
        ):
            raise _LostError
        window_blocks = memory.window_blocks.hold(sliding, 0, first)
        return Holding(memory.blocks.hold(found, 0), 0, window_blocks, first)

    def _hold_empty(self, count: int, num_window: int) -> Holding:
        memory = self._memory
        first = count - min(num_window, memory.window_blocks.num_free)
        needed = first_in_window(count * BLOCK_SIZE, memory.window) if memory.window else count
        if count > memory.blocks.num_free or first > needed:
            raise StagelineError(
                f"Running requests leave too little KV for {count * BLOCK_SIZE} more tokens. "
                "Load the prefix when they have ended."
            )
        window_blocks = memory.window_blocks.hold([], count - first, first)
        return Holding(memory.blocks.hold([], count), 0, window_blocks, first)

    @contextlib.contextmanager
    def _holding(self, hold: Callable[[], Holding]) -> Iterator[tuple[Holding, int]]:
        engine = self._engine
        with engine.lock:
            engine.wait_until_ready()
            holder, epoch = Request([], 0), engine.epoch
            holder.held = hold()
        try:
            yield holder.held, epoch
        finally:
            with engine.lock:
                if epoch == engine.epoch:  # a new epoch has new pools
                    self._memory.release(holder)
                    engine.wake()

    def _slices(self, held: Holding, first: int, stop: int) -> Iterator[KVRange]:
        size = self._slice_blocks
        return (held.kv_range(i, min(i + size, stop)) for i in range(first, stop, size))

    def _round_trips(self, epoch: int, errands: Iterator[Errand]) -> Iterator[Step]:
        engine = self._engine
        futures: deque[Future[Step | None]] = deque()
        while (errand := next(errands, None)) or futures:
            if errand:
                with engine.lock:
                    if epoch != engine.epoch or engine.error:
                        raise _LostError
                    futures.append(engine.errands.add(*errand))
            if not errand or len(futures) >= _IN_FLIGHT:
                if (step := futures.popleft().result()) is None:
                    raise _LostError
                yield step


def _count_window(segment: Segment) -> int:
    """The blocks that its sliding layers have, which is all of them if there are none."""
    return min((entry.shape[0] for entry in segment.layers.values()), default=0)


def _retry(action: Callable[[], None]) -> None:
    for _ in range(_TRIES):
        with contextlib.suppress(_LostError):
            return action()
    raise StagelineError(f"The prefix was lost {_TRIES} times. Try again under less load.")
