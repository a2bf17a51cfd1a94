"""Moves KV between the prefix cache and a saved prefix's segments. Both ways go round the ring."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from coordinator.engine.core import EngineCore, State
from coordinator.engine.kv_ops import ControlOp
from coordinator.engine.runner import Runner
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.kv_transfer.prefix_segment import Entry, Segment
from coordinator.sampling import Sampling
from coordinator.scheduler.kv_manager import KVManager, first_in_window
from coordinator.scheduler.request import Holding, Request
from stages.errors import StagelineError
from stages.state import LayerState, StateSpec
from stages.step import BLOCK_SIZE, Addressing, KVOps, KVRange, Step

_SLICE_BYTES = 2 << 20  # in one Step: small enough to stay in the processor's cache
_IN_FLIGHT = 4
_TRIES = 5

# It yields each future that it needs, and goes on once that is done. Files are thus read and
# written on the caller's thread, and a simulation can run it between an engine's turns.
Task = Generator[Future[Any], None, None]
Slice = tuple[KVOps, dict[int, np.ndarray]]
# Begins a segment whose layers have these shapes.
Begin = Callable[[dict[str, Entry]], contextlib.AbstractContextManager[Segment]]


class _LostError(Exception):
    """The blocks were evicted, or the epoch ended."""


class _Stored(NamedTuple):
    name: str  # of its tensor in a segment
    state: StateSpec


def _stored_states(states: Sequence[LayerState]) -> dict[int, _Stored]:
    """By index. A layer's first state has the layer's name, and any other adds its own."""
    stored = {}
    for index, (layer, state) in enumerate(states):
        suffix = f".{state.name}" if index and states[index - 1].layer == layer else ""
        if state.addressing is not Addressing.SLOT:
            stored[index] = _Stored(f"layers.{layer}{suffix}", state)
    return stored


def wait_for(task: Task) -> None:
    with contextlib.closing(task):
        for future in task:
            future.exception()


class _Lease:
    """Blocks that are held for no running request. Its methods are commands for the core."""

    def __init__(self) -> None:
        self.holder = Request([], 0)
        self.epoch: int | None = None  # in which they were taken

    def take(self, hold: Callable[[KVManager], Holding], core: EngineCore) -> None:
        if core.state is not State.SERVING:
            raise _LostError
        self.holder.held, self.epoch = hold(core.scheduler.kv), core.epoch

    def publish(self, request: Request, count: int, core: EngineCore) -> None:
        if self.epoch != core.epoch:
            raise _LostError
        held = request.held = self.holder.held
        held.num_window_published = held.first_window
        core.scheduler.kv.publish(request, count)

    def release(self, core: EngineCore) -> None:
        if self.epoch == core.epoch:  # a new epoch has new pools
            core.scheduler.kv.release(self.holder)


class PrefixKV:
    def __init__(self, runner: Runner) -> None:
        self._runner, checkpoint = runner, runner.deployment.checkpoint
        self._spec, self._kv_type = checkpoint.spec, checkpoint.kv_type
        self._stored = _stored_states(checkpoint.spec.states)
        block_bytes = sum(entry.row_bytes for entry in self.shapes(1, 1).values())
        self._slice_blocks = max(1, _SLICE_BYTES // max(1, block_bytes))

    def shapes(self, count: int, num_window: int) -> dict[str, Entry]:
        """Of so many blocks, of which a state with a window has only the last."""
        shapes = {}
        for name, state in self._stored.values():
            rows, dtype = num_window if state.window else count, state.type_with(self._kv_type)
            shapes[name] = Entry(dtype.name, (rows, *state.page_shape))
        return shapes

    def fits(self, segment: Segment) -> bool:
        """Whether it has exactly the tensors that this pipeline would write."""
        found = {name: entry._replace(offset=0) for name, entry in segment.layers.items()}
        count, num_window = segment.num_blocks, _count_window(segment)
        return num_window <= count and found == self.shapes(count, num_window)

    def compute(self, request: Request, count: int) -> Task:
        """Have its first blocks in the cache."""
        if count:
            output = OutputProcessor(request.for_kv(count * BLOCK_SIZE), Sampling())
            try:
                self._runner.submit([output])
                yield from _done(output.future)
            finally:
                output.future.cancel()

    def save(self, request: Request, first: int, count: int, begin: Begin) -> Task:
        """Write its blocks from `first` up to `count` as one segment."""
        return self._retry(partial(self._save, request, first, count, begin))

    def load(self, request: Request, segments: Sequence[Segment]) -> Task:
        """The segments fit, and have the request's tokens."""
        return self._retry(partial(self._load, request, segments))

    def _retry(self, attempt: Callable[[_Lease], Task]) -> Task:
        for _ in range(_TRIES):
            with contextlib.suppress(_LostError):
                return (yield from self._leased(attempt))
        raise StagelineError(f"The prefix was lost {_TRIES} times. Try again under less load.")

    def _leased(self, attempt: Callable[[_Lease], Task]) -> Task:
        """Its blocks are free again when this ends. Only an interrupt does not wait for that."""
        lease = _Lease()
        try:
            yield from attempt(lease)
        except Exception:
            yield self._runner.ask(lease.release)
            raise
        except BaseException:
            self._runner.tell(lease.release)
            raise
        yield self._runner.ask(lease.release)

    def _hold(self, lease: _Lease, hold: Callable[[KVManager], Holding]) -> Task:
        yield from _done(self._runner.when_serving())
        yield from _done(self._runner.ask(partial(lease.take, hold)))

    def _save(self, request: Request, first: int, count: int, begin: Begin, lease: _Lease) -> Task:
        yield from self.compute(request, count)
        yield from self._hold(lease, partial(_hold_cached, [*request.block_keys(0, count)]))
        held = lease.holder.held
        with begin(self.shapes(count - first, count - max(first, held.first_window))) as segment:

            def write(step: Step) -> None:
                for index, pages in step.pages.items():
                    segment.write(self._stored[index].name, pages)

            ranges = self._slices(held, first, count)
            yield from self._round_trips(lease, ((KVOps(save=r), {}) for r in ranges), write)

    def _load(self, request: Request, segments: Sequence[Segment], lease: _Lease) -> Task:
        count, num_window = request.num_prompt // BLOCK_SIZE, 0
        for segment in segments if self._spec.window else ():  # the unbroken run at the end
            rows = _count_window(segment)
            num_window = rows + num_window * (rows == segment.num_blocks)
        yield from self._hold(lease, partial(_hold_empty, count, num_window))
        yield from self._round_trips(
            lease, self._loads(lease.holder.held, segments), lambda _: None
        )
        yield from _done(self._runner.ask(partial(lease.publish, request, count)))

    def _loads(self, held: Holding, segments: Sequence[Segment]) -> Iterator[Slice]:
        stop = 0
        for segment in segments:
            first, stop = stop, stop + segment.num_blocks
            segment.rewind()
            rows = _count_window(segment)
            skipped = held.first_window - (stop - rows)  # the oldest window blocks may not fit
            for name, state in self._stored.values():
                if state.window and 0 < skipped < rows:
                    segment.read(name, skipped)
            for kv_range in self._slices(held, first, stop):
                pages = {
                    index: segment.read(name, count)
                    for index, (name, state) in self._stored.items()
                    if (count := len(kv_range.of(state.addressing)[1]))
                }
                yield KVOps(load=kv_range), pages

    def _slices(self, held: Holding, first: int, stop: int) -> Iterator[KVRange]:
        size = self._slice_blocks
        return (held.kv_range(i, min(i + size, stop)) for i in range(first, stop, size))

    def _round_trips(
        self, lease: _Lease, slices: Iterator[Slice], on_return: Callable[[Step], None]
    ) -> Task:
        assert lease.epoch is not None
        futures: deque[Future[Step | None]] = deque()
        while (part := next(slices, None)) or futures:
            if part:
                futures.append(self._runner.control(ControlOp(lease.epoch, *part)))
            if not part or len(futures) >= _IN_FLIGHT:
                yield futures[0]
                if (step := futures.popleft().result()) is None:
                    raise _LostError
                on_return(step)


def _done(future: Future[Any]) -> Task:
    yield future
    future.result()


def _hold_cached(keys: list[bytes], kv: KVManager) -> Holding:
    """With all the window blocks that are cached, so that a shorter match can hit too."""
    count = len(keys)
    found, window = kv.blocks.find(keys), kv.window_blocks.find(reversed(keys))[::-1]
    first = count - len(window)
    if len(found) < count or (kv.window and first > first_in_window(count * BLOCK_SIZE, kv.window)):
        raise _LostError
    window_blocks = kv.window_blocks.hold(window, 0, first)
    return Holding(kv.blocks.hold(found, 0), 0, window_blocks, first)


def _hold_empty(count: int, num_window: int, kv: KVManager) -> Holding:
    first = count - min(num_window, kv.window_blocks.num_free)
    needed = first_in_window(count * BLOCK_SIZE, kv.window) if kv.window else count
    if count > kv.blocks.num_free or first > needed:
        raise StagelineError(
            f"Running requests leave too little KV for {count * BLOCK_SIZE} more tokens. "
            "Load the prefix when they have ended."
        )
    window_blocks = kv.window_blocks.hold([], count - first, first)
    return Holding(kv.blocks.hold([], count), 0, window_blocks, first)


def _count_window(segment: Segment) -> int:
    """The blocks that its states with a window have, which is all of them if there are none."""
    return min((entry.shape[0] for entry in segment.layers.values()), default=0)
