"""Saves a prompt's KV to a file, and loads it into the prefix cache. Both go round the ring."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

import numpy as np

from coordinator import prefix_file
from coordinator.engine import Engine
from coordinator.job import Job
from coordinator.memory import first_in_window
from coordinator.prefix_file import Entry, PrefixFile
from coordinator.request import Holding, Request
from coordinator.sampling import Sampling
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE, Cargo, KVRange, Step

_SLICE_BYTES = 2 << 20  # in one Step: small enough to stay in the processor's cache
_IN_FLIGHT = 4
_TRIES = 5


class _LostError(Exception):
    """The blocks were evicted, or the epoch ended."""


class Prefixes:
    def __init__(self, model: str, engine: Engine, fingerprint: Callable[[], str]) -> None:
        self._model, self._engine, self._find_fingerprint = model, engine, fingerprint
        self._deployment, self._memory = engine.deployment, engine.scheduler.memory
        self._spec, self._exactness = self._deployment.checkpoint.spec, self._deployment.exactness

    def save(self, request: Request, path: object, notes: Mapping[str, str]) -> int:
        target = self._check(path)
        if prefix_file.holds_anything(target):
            with prefix_file.opened(target, self._fingerprint):  # replace nothing else
                pass
        count = request.num_prompt // BLOCK_SIZE
        notes = {"model": self._model, "fingerprint": self._fingerprint, **notes}
        notes["rope_variant"] = str(request.rope_variant)
        return self._retry(lambda: self._save(request, count, target, notes))

    def load(self, path: object) -> int:
        source = self._check(path)
        return self._retry(lambda: self._load(source))

    @cached_property
    def _fingerprint(self) -> str:
        return self._find_fingerprint()

    def _check(self, path: object) -> Path:
        if self._spec.is_recurrent:
            raise StagelineError(
                f"Saved prefixes do not hold the recurrent state of a {self._spec.family} model. "
                "Its prefix cache still works while the process runs."
            )
        if not self._memory.has_cache:
            raise StagelineError("Saved prefixes need the prefix cache; use prefix_cache=True.")
        return prefix_file.locate(path)

    def _retry(self, action: Callable[[], int]) -> int:
        for _ in range(_TRIES):
            with contextlib.suppress(_LostError):
                return action()
        raise StagelineError(f"The prefix was lost {_TRIES} times. Try again under less load.")

    def _save(self, request: Request, count: int, path: Path, notes: Mapping[str, str]) -> int:
        if count:
            job = Job(request.for_kv(count * BLOCK_SIZE), Sampling(), None)
            try:
                self._engine.submit([job])
                job.future.result()
            finally:
                self._engine.cancel(job)
        keys = [*request.block_keys(0, count)]
        with self._holding(lambda: self._hold_cached(keys)) as (held, epoch):
            token_ids = np.array(request.token_ids[: count * BLOCK_SIZE])
            shapes = self._shapes(count, count - held.first_window)
            notes = {**notes, "computed_by": self._exactness.computed_by}  # a move may have come
            with prefix_file.created(path, notes, shapes) as file:
                file.write("token_ids", token_ids)
                for step in self._round_trips(
                    epoch, ((Cargo(save=r), {}) for r in self._slices(held))
                ):
                    for layer, pages in step.pages.items():
                        file.write(f"layers.{layer}", pages)
        return len(token_ids)

    def _load(self, path: Path) -> int:
        with prefix_file.opened(path, self._fingerprint) as file:
            count, num_window = self._check_shapes(file)
            token_ids = file.read("token_ids").tolist()
            request = Request(token_ids, len(token_ids))
            request.rope_variant = int(file.metadata.get("rope_variant") == "1")
            is_alike = not count or file.metadata.get("computed_by") == self._exactness.computed_by
            if self._deployment.settings.exact and not is_alike:
                raise StagelineError(
                    f"{path} was computed on another kind of device, so exact=True cannot be met. "
                    "Save it again here, or drop exact."
                )
            with self._holding(lambda: self._hold_empty(count, num_window)) as (held, epoch):
                for name, entry in file.entries.items():  # the oldest window blocks may not fit
                    skipped = held.first_window - (count - num_window)
                    if skipped and entry.shape[1:] and self._spec.window_of(int(name[7:])):
                        file.read(name, skipped)
                loads = ((Cargo(load=r), self._read(file, r)) for r in self._slices(held))
                deque(self._round_trips(epoch, loads), maxlen=0)
                file.verify()
                with self._engine.lock:
                    if epoch != self._engine.epoch:
                        raise _LostError
                    request.held, held.num_window_published = held, held.first_window
                    self._memory.publish(request, count)
        if not is_alike:
            self._exactness.end(f"{path} was computed on another kind of device")
        return len(token_ids)

    def _shapes(self, count: int, num_window: int) -> dict[str, Entry]:
        spec, dtype, shapes = self._spec, self._deployment.checkpoint.kv_type.name, {}
        for layer in range(spec.num_layers):
            if shape := spec.kv_shape(layer):
                rows = num_window if spec.window_of(layer) else count
                shapes[f"layers.{layer}"] = Entry(dtype, (rows, shape[0], 2, BLOCK_SIZE * shape[1]))
        return shapes | {"token_ids": Entry("I32", (count * BLOCK_SIZE,))}

    def _check_shapes(self, file: PrefixFile) -> tuple[int, int]:
        """Returns how many blocks it has, and how many window blocks."""
        found = {name: entry._replace(offset=0) for name, entry in file.entries.items()}
        count = found["token_ids"].shape[0] // BLOCK_SIZE
        num_window = min(entry.shape[0] for name, entry in found.items() if name != "checksums")
        if found != self._shapes(count, num_window) | {
            "checksums": Entry("U32", (len(found) - 1,))
        }:
            raise file.damaged("its tensors do not have this model's shapes")
        plan = self._deployment.plan
        for name, limit in (("context", plan.context), ("kv_tokens", plan.kv_tokens)):
            if count * BLOCK_SIZE > limit:
                raise StagelineError(
                    f"{file.path} holds {count * BLOCK_SIZE} tokens, and {name} is {limit}. "
                    "Raise it."
                )
        return count, num_window * bool(self._spec.window)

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

    def _slices(self, held: Holding) -> Iterator[KVRange]:
        block_bytes = sum(entry.row_bytes for entry in self._shapes(1, 1).values())
        size = max(1, _SLICE_BYTES // block_bytes)
        return (held.kv_range(first, first + size) for first in range(0, len(held.blocks), size))

    def _read(self, file: PrefixFile, kv_range: KVRange) -> dict[int, np.ndarray]:
        layers = filter(self._spec.kv_shape, range(self._spec.num_layers))
        counts = {i: len(kv_range.of(self._spec.window_of(i))[1]) for i in layers}
        return {i: file.read(f"layers.{i}", count) for i, count in counts.items() if count}

    def _round_trips(
        self, epoch: int, errands: Iterator[tuple[Cargo, dict[int, np.ndarray]]]
    ) -> Iterator[Step]:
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
