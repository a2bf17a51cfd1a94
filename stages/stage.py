"""A stage: an ordinary object that takes a Step and returns it one stage further on."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import first_line
from stages.kernels.interface import EVERY_KIND_OF_PICK, Kernels
from stages.kernels.timer import Lap
from stages.model.decoder import Decoder
from stages.model.weights import Weights, load_weights
from stages.step import Capacity, Fault, Pick, Span, Step
from stages.store.holders import holder_of
from stages.store.stage_store import StageStore
from stages.tensors.held_file import FileLostError

logger = logging.getLogger("stageline")


@dataclass(frozen=True)
class StageConfig:
    index: int
    checkpoint: Checkpoint
    layers: range
    capacity: Capacity
    chunk: int
    max_rows: int  # the most tokens that a Step may hold
    copy_bytes: int = 0  # the most main memory for copies of a device's finished pages


class _RecalledError(Exception):
    """The Step under way has turned out to be stale."""


class Stage:
    """Holds weights and a KV shard, and nothing else that outlives a Step but its staging area."""

    _is_proven = False  # its decoder has computed a Step, and has not failed since

    _weights = Weights(None, {}, None, None)

    def __init__(
        self, config: StageConfig, kernels: Kernels, on_progress: Callable[[int], None]
    ) -> None:
        self._kernels = kernels
        self.timer = kernels.timer()
        self.is_recalled: Callable[[Step], bool] = lambda step: False
        self.is_broken = False  # its device or a table's file has failed, so a new one must load
        self.reload(config, on_progress)
        self.begin_epoch(0)

    def __del__(self) -> None:
        """Its decoder may be left to the garbage collector, and must hold no file until then."""
        for table in self._weights.tables:
            table.close()

    def reload(self, config: StageConfig, on_progress: Callable[[int], None]) -> None:
        """Take on these layers. What is no longer needed goes before anything is read."""
        self._config, self.index = config, config.index
        checkpoint, layers = config.checkpoint, config.layers
        self._weights = self._weights.within(layers, checkpoint.spec)
        self._drop_decoder()
        self._weights = load_weights(checkpoint, layers, self._kernels, on_progress, self._weights)
        self.is_last = self._weights.head is not None
        self.resize(config.capacity)

    def resize(self, capacity: Capacity) -> None:
        """Start again with an empty KV shard of this size."""
        checkpoint, max_rows = self._config.checkpoint, self._config.max_rows
        self._drop_decoder()
        parts = (checkpoint.spec, self._weights, self._kernels, checkpoint.kv_type)
        self.decoder = Decoder(*parts, capacity, max_rows)
        shard, states = self.decoder.shard, checkpoint.spec.states
        own = (shard.pages, shard.counts, self._config.copy_bytes)
        self.store = StageStore(holder_of(self._kernels.name, states, *own))
        for count in self._kernels.warm_up_rows(max_rows):
            self._run_dummy([Span.into(0, count)])
        if self.decoder.mtp_head:
            self.decoder.mtp_head.warm_up()

    def _drop_decoder(self) -> None:
        self._is_proven = False
        if store := self.__dict__.pop("store", None):
            store.close()
            del store
        if self.__dict__.pop("decoder", None):
            gc.collect()  # a decoder and its recordings refer to each other

    def rehearse(self, context: int) -> None:
        """Run the Step that needs the most working memory."""
        config = self._config
        count = min(config.chunk, context)
        spans = [Span.into(0, count, context - count)]
        self._run_dummy(spans + [Span.into(0, 1)] * (config.max_rows - count))

    def _run_dummy(self, spans: list[Span]) -> None:
        """A Step of no request. All of its KV falls into block 0, so the shard must be empty."""
        num_rows = sum(len(span.token_ids) for span in spans)
        rows = range(min(num_rows, self._kernels.head_rows))
        picks = [*EVERY_KIND_OF_PICK, *map(Pick, rows[len(EVERY_KIND_OF_PICK) :])][: len(rows)]
        cut, spec = self._config.layers.start, self._config.checkpoint.spec
        hidden = np.zeros((num_rows, spec.hidden_width(cut)), np.float32) if cut else None
        done = Stage.compute(self, Step(0, 0, spans, picks, hidden))
        np.asarray(done.hidden)

    def begin_epoch(self, epoch: int) -> None:
        self._expected = (epoch, 0)
        self.store.begin_epoch()

    def process(self, step: Step) -> Step:
        """Never raises: a failure travels on to the coordinator, in the Step."""
        return self.finish(*self.launch(step))

    def launch(self, step: Step) -> tuple[Step, Lap | None]:
        """The first half of `process`, after which the device may still be at work."""
        if step.fault is not None:
            return step, None
        if (step.epoch, step.sequence) != self._expected:
            message = f"expected Step {self._expected} and received {(step.epoch, step.sequence)}"
            return Step(step.epoch, step.sequence, fault=Fault(message, True, self.index)), None
        try:
            self.timer.start()
            if (ops := step.store_ops) and (done := self.store.run(ops)) is not ops:
                step = replace(step, store_ops=done)
            if ops and (ops.writes or ops.reads):
                step = replace(step, pages=self.store.exchange(ops, step.pages))
            if step.is_trial and self._is_proven:
                step = self._pass_on(step)
            elif step.is_guessed:
                step = self._compute_unless_recalled(step)
            elif step.spans:
                step, self._is_proven = self.compute(step), True
            if ops and ops.shipments:
                self.store.ship(ops)
            lap = self.timer.stop()
        except Exception as error:
            self.is_broken |= isinstance(error, FileLostError)
            self._check_device()
            return self._failed(step, error), None
        self._expected = (step.epoch, step.sequence + 1)
        return step, lap

    def finish(self, step: Step, lap: Lap | None) -> Step:
        """Wait for the device. Another thread may finish Steps, in order, beside the launches."""
        if lap is None:
            return step
        try:
            timing = self.timer.read(lap)
            hidden = None if step.hidden is None else np.asarray(step.hidden)
        except Exception as error:
            self.is_broken = True
            return self._failed(step, error)
        return replace(step, hidden=hidden, timings=(*step.timings, timing))

    def _compute_unless_recalled(self, step: Step) -> Step:
        """What it has written by then lies past the known tokens, where nothing is read."""

        def check() -> None:
            if self.is_recalled(step):
                raise _RecalledError

        try:
            check()
            self._kernels.pause_for(check)
            return self.compute(step)
        except _RecalledError:
            return replace(step, spans=(), picks=(), hidden=None, is_guessed=False)
        finally:
            self._kernels.pause_for(None)

    def _pass_on(self, trial: Step) -> Step:
        """The trial is for other stages, and the pause would only be longer."""
        spec, num_rows = self._config.checkpoint.spec, len(trial.spans[0].token_ids)
        if self.is_last:
            return Step(trial.epoch, trial.sequence, timings=trial.timings)
        width = spec.hidden_width(self._config.layers.stop)
        return replace(trial, hidden=np.zeros((num_rows, width), np.float32))

    def _check_device(self) -> None:
        """After some errors, such as a stray address, every later call to a GPU fails too."""
        try:
            self.timer.synchronize()
        except Exception:
            self.is_broken = True

    def _failed(self, step: Step, error: Exception) -> Step:
        self._expected = (step.epoch, -1)  # not even the Step's double may use the pool
        self._is_proven = False
        self.store.holder.distrust()
        logger.debug("Stage %d failed", self.index, exc_info=error)
        message = f"failed with {type(error).__name__}: {first_line(error)}"
        return Step(step.epoch, step.sequence, fault=Fault(message, False, self.index))

    def compute(self, step: Step) -> Step:
        self.decoder.forward(step.spans, step.hidden, step.picks)
        if not self.is_last:
            return replace(step, hidden=self.decoder.read_hidden())
        samples = self.decoder.sample(step.picks)
        return Step(step.epoch, step.sequence, samples=samples, timings=step.timings)
