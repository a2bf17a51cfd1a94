"""A stage: an ordinary object that takes a Step and returns it one stage further on."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from stages.checkpoints.checkpoint import Checkpoint
from stages.errors import first_line
from stages.kernels.interface import Kernels
from stages.model.decoder import Decoder
from stages.model.weights import load_weights
from stages.step import Fault, Step, Timing

logger = logging.getLogger("stageline")


@dataclass(frozen=True)
class StageConfig:
    index: int
    checkpoint: Checkpoint
    layers: range
    num_blocks: int
    max_rows: int  # the most tokens that a Step may hold


class Stage:
    """Holds weights and KV blocks, and nothing else that outlives a Step."""

    def __init__(
        self, config: StageConfig, kernels: Kernels, on_progress: Callable[[int], None]
    ) -> None:
        checkpoint = config.checkpoint
        weights = load_weights(checkpoint, config.layers, kernels, on_progress)
        self.index = config.index
        self.is_last = weights.head is not None
        self.decoder = Decoder(
            checkpoint.spec,
            weights,
            kernels,
            checkpoint.kv_type,
            config.num_blocks,
            config.max_rows,
        )
        self.begin_epoch(0)

    def begin_epoch(self, epoch: int) -> None:
        self._expected = (epoch, 0)

    def process(self, step: Step) -> Step:
        """Never raises: a failure travels on to the coordinator, in the Step."""
        if step.fault is not None:
            return step
        if (step.epoch, step.sequence) != self._expected:
            message = (
                f"Stage {self.index} expected Step {self._expected} "
                f"and received {(step.epoch, step.sequence)}"
            )
            return Step(step.epoch, step.sequence, fault=Fault(message, is_gap=True))
        began_s = time.monotonic()
        try:
            step = self.compute(step) if step.spans else step
        except Exception as error:
            logger.debug("Stage %d failed", self.index, exc_info=True)
            message = f"Stage {self.index} failed with {type(error).__name__}: {first_line(error)}"
            return Step(step.epoch, step.sequence, fault=Fault(message, is_gap=False))
        self._expected = (step.epoch, step.sequence + 1)
        return replace(step, timings=(*step.timings, Timing(began_s, time.monotonic())))

    def compute(self, step: Step) -> Step:
        self.decoder.forward(step.spans, step.hidden)
        if not self.is_last:
            return replace(step, hidden=self.decoder.read_hidden())
        samples = self.decoder.sample(step.picks)
        return Step(step.epoch, step.sequence, samples=samples, timings=step.timings)
