"""Moves KV between the prefix cache and a saved prefix's segments. Both ways go round the ring."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from coordinator.engine.kv_ops import ControlOp
from coordinator.engine.runner import Runner
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.kv_transfer.lease import Lease, LostError, hold_cached, hold_empty
from coordinator.kv_transfer.prefix_segment import (
    VERSION,
    VERSION_WITH_SLOTS,
    VERSION_WITHOUT_SLOTS,
    Entry,
    Segment,
)
from coordinator.sampling import Sampling
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Holding, Request
from stages.errors import StagelineError
from stages.model.spec import MTP
from stages.state import LayerState, StateSpec
from stages.step import BLOCK_SIZE, Step
from stages.store.messages import StoreOps
from stages.tensors.weight_types import F16, Q8_0, WeightType

_SLICE_BYTES = 2 << 20  # in one Step: small enough to stay in the processor's cache
_IN_FLIGHT = 4
_TRIES = 5

# It yields each future that it needs, and goes on once that is done. Files are thus read and
# written on the caller's thread, and a simulation can run it between an engine's turns.
Task = Generator[Future[Any], None, None]
Tables = tuple[list[int], list[int], list[int]]  # pages, by pool
Slice = tuple[StoreOps, dict[int, np.ndarray]]
# Begins a segment with these notes, whose layers have these shapes.
Begin = Callable[[dict[str, str], dict[str, Entry]], contextlib.AbstractContextManager[Segment]]


class _Stored(NamedTuple):
    name: str  # of its tensor in a segment
    state: StateSpec


def _stored_states(states: Sequence[LayerState]) -> dict[int, _Stored]:
    """By index. A layer's first state has the layer's name, and any other adds its own."""
    stored = {}
    for index, (layer, state) in enumerate(states):
        is_further = (index and states[index - 1].layer == layer) or state.name.startswith(MTP)
        suffix = f".{state.name}" if is_further else ""
        stored[index] = _Stored(f"layers.{layer}{suffix}", state)
    return stored


def wait_for(task: Task) -> None:
    with contextlib.closing(task):
        for future in task:
            future.exception()


class PrefixKV:
    def __init__(self, runner: Runner) -> None:
        self._runner, checkpoint = runner, runner.deployment.checkpoint
        self._spec, self._kv_type = checkpoint.spec, checkpoint.kv_type
        self._stored = _stored_states(checkpoint.spec.states)
        version = VERSION_WITH_SLOTS if self._spec.has_slots else VERSION_WITHOUT_SLOTS
        self.notes = {"version": str(version)}  # of its form, beside all KV
        if self._kv_type != checkpoint.default_kv_type:
            self.notes = {"version": str(VERSION), "kv_type": self._kv_type.name}
        if self._spec.mtp:
            self.notes["mtp"] = "1"
        self.snapshot_bytes = sum(entry.stop for entry in self.shapes(0, 0, 1).values())
        block_bytes = sum(entry.stop for entry in self.shapes(1, 1, 0).values())
        self._slice_blocks = max(1, _SLICE_BYTES // max(1, block_bytes))

    @property
    def is_current(self) -> bool:
        """False once a move has left out the multi-token head, whose KV is part of the form."""
        return self._spec.mtp is None or self._runner.deployment.plan.has_mtp

    def shapes(self, count: int, num_window: int, num_snapshots: int) -> dict[str, Entry]:
        """Of so many blocks, of which a state with a window has only the last."""
        return self._shapes(self._kv_type, (count, num_window, num_snapshots))

    def forms(self) -> list[dict[str, Entry]]:
        """Between them, they have the shapes of this model's pages in any type of KV."""
        return [self._shapes(kv_type, (0, 0, 0)) for kv_type in (F16, Q8_0)]

    def _shapes(self, kv_type: WeightType, counts: Sequence[int]) -> dict[str, Entry]:
        shapes = {}
        for name, state in self._stored.values():
            rows, dtype = counts[state.addressing], state.type_with(kv_type)
            floats = Entry(dtype.name, (rows, *state.page_shape))
            shapes[name] = (
                floats if dtype.is_float else Entry("U8", (rows, state.page_bytes(dtype)))
            )
        return shapes

    def fits(self, segments: Sequence[Segment]) -> bool:
        """Whether they have exactly the tensors that this pipeline would write."""
        stop = 0
        for segment in segments:
            found = {name: entry._replace(offset=0) for name, entry in segment.layers.items()}
            count, num_window = segment.num_blocks, self._count_window(segment)
            stop, positions = stop + count * BLOCK_SIZE, segment.snapshots
            ends = [end for end in range(BLOCK_SIZE, stop + 1, BLOCK_SIZE) if end in positions]
            if (
                num_window > count
                or found != self.shapes(count, num_window, len(positions))
                or positions != ends
                or positions[-1:] != [stop] * self._spec.has_slots
            ):
                return False
        return True

    def compute(self, request: Request, count: int) -> Task:
        """Have its first blocks in the cache."""
        cached = self._runner.ask(lambda core: core.scheduler.kv.count_cached(request, count))
        yield cached
        if cached.result() < count:
            output = OutputProcessor(request.for_kv(count * BLOCK_SIZE), Sampling())
            try:
                self._runner.submit([output])
                yield from _done(output.future)
            finally:
                output.future.cancel()

    def save(
        self, request: Request, first: int, count: int, most_snapshots: int, begin: Begin
    ) -> Task:
        """Write its blocks from `first` up to `count` as one segment, with its last snapshots."""
        return self._retry(partial(self._save, request, first, count, most_snapshots, begin))

    def load(self, request: Request, segments: Sequence[Segment]) -> Task:
        """The segments fit, and have the request's tokens."""
        return self._retry(partial(self._load, request, segments))

    def _retry(self, attempt: Callable[[Lease], Task]) -> Task:
        for _ in range(_TRIES):
            with contextlib.suppress(LostError):
                return (yield from self._leased(attempt))
        raise StagelineError(f"The prefix was lost {_TRIES} times. Try again under less load.")

    def _leased(self, attempt: Callable[[Lease], Task]) -> Task:
        """Its blocks are free again when this ends. Only an interrupt does not wait for that."""
        lease = Lease()
        try:
            yield from attempt(lease)
        except Exception:
            yield self._runner.ask(lease.release)
            raise
        except BaseException:
            self._runner.tell(lease.release)
            raise
        yield self._runner.ask(lease.release)

    def _hold(self, lease: Lease, hold: Callable[[KVManager], Holding]) -> Task:
        yield from _done(self._runner.when_serving())
        yield from _done(self._runner.ask(partial(lease.take, hold)))
        if not self.is_current:
            raise StagelineError("The multi-token head was left out meanwhile. Try again.")

    def _save(
        self,
        request: Request,
        first: int,
        count: int,
        most_snapshots: int,
        begin: Begin,
        lease: Lease,
    ) -> Task:
        keys = [*request.block_keys(0, count)]
        yield from self.compute(request, count)
        yield from self._hold(lease, partial(hold_cached, keys, most_snapshots))
        held, notes = lease.holder.held, dict(self.notes)
        if held.snapshots:
            notes["snapshots"] = " ".join(str(position) for position, _ in held.snapshots)
        num_window = count - max(first, held.first_window)
        with begin(notes, self.shapes(count - first, num_window, len(held.snapshots))) as segment:

            def write(step: Step) -> None:
                for index, pages in step.pages.items():
                    segment.write(self._stored[index].name, pages)

            slices = chain(self._slices(held, first, count), _slot_slices(held))
            yield from self._round_trips(lease, ((StoreOps(reads=s), {}) for s in slices), write)

    def _load(self, request: Request, segments: Sequence[Segment], lease: Lease) -> Task:
        count, num_window = request.num_prompt // BLOCK_SIZE, 0
        for segment in segments if self._spec.window else ():  # the unbroken run at the end
            rows = self._count_window(segment)
            num_window = rows + num_window * (rows == segment.num_blocks)
        positions = segments[-1].snapshots if segments else []
        yield from self._hold(lease, partial(hold_empty, count, num_window, positions))
        yield from self._round_trips(
            lease, self._loads(lease.holder.held, segments), lambda _: None
        )
        yield from _done(self._runner.ask(partial(lease.publish, request, count)))

    def _loads(self, held: Holding, segments: Sequence[Segment]) -> Iterator[Slice]:
        stop = 0
        for segment in segments:
            first, stop = stop, stop + segment.num_blocks
            segment.rewind()
            rows = self._count_window(segment)
            skipped = held.first_window - (stop - rows)  # the oldest window blocks may not fit
            for name, state in self._stored.values():
                if state.window and 0 < skipped < rows:
                    segment.read(name, skipped)
            yield from (self._read(segment, part) for part in self._slices(held, first, stop))
        if slices := _slot_slices(held):
            for _ in segments[-1].snapshots[len(slices) :]:  # nor may the oldest snapshots
                self._read(segments[-1], slices[0])
            yield from (self._read(segments[-1], part) for part in slices)

    def _read(self, segment: Segment, tables: Tables) -> Slice:
        """The segment's next rows, for these pages."""
        pages = {
            index: segment.read(name, count)
            for index, (name, state) in self._stored.items()
            if (count := len(tables[state.addressing]))
        }
        return StoreOps(writes=tables), pages

    def _count_window(self, segment: Segment) -> int:
        """The blocks that its states with a window have, which is all of them if there are none."""
        found = (segment.layers.get(name) for name, state in self._stored.values() if state.window)
        return min((entry.shape[0] for entry in found if entry), default=segment.num_blocks)

    def _slices(self, held: Holding, first: int, stop: int) -> Iterator[Tables]:
        for start in range(first, stop, self._slice_blocks):
            end = min(start + self._slice_blocks, stop)
            window_blocks = held.window_blocks[max(start, held.first_window) : end]
            yield [*held.blocks[start:end]], [*window_blocks], []

    def _round_trips(
        self, lease: Lease, slices: Iterator[Slice], on_return: Callable[[Step], None]
    ) -> Task:
        assert lease.epoch is not None
        futures: deque[Future[Step | None]] = deque()
        while (part := next(slices, None)) or futures:
            if part:
                futures.append(self._runner.control(ControlOp(lease.epoch, *part)))
            if not part or len(futures) >= _IN_FLIGHT:
                yield futures[0]
                if (step := futures.popleft().result()) is None:
                    raise LostError
                on_return(step)


def _done(future: Future[Any]) -> Task:
    yield future
    future.result()


def _slot_slices(held: Holding) -> list[Tables]:
    """A snapshot is large, so each has a Step of its own."""
    return [([], [], [slot]) for _, slot in held.snapshots]
