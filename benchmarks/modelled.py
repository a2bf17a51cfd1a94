"""Stand-in stages that sleep for a modelled time. The coordinator, Ray and the links are real."""

import contextlib
import json
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import ray.cloudpickle

from benchmarks.modelled_stream import ModelledStream
from coordinator.scheduler.step_size import StepSize
from stageline import Coordinator
from stages.kernels.timer import Lap
from stages.stage import Stage, StageConfig
from stages.step import Sample, Step

for _name in (__name__, ModelledStream.__module__):
    ray.cloudpickle.register_pickle_by_value(sys.modules[_name])

# Like a GPU: a token takes 1/200 of the time to read the weights, and twice that at 32,000.
RATES = StepSize(steps=0.020, tokens=1e-4, pairs=1e-4 / 32_000, keys=0, picks=0)
LINK_S = 0.002
MAX_CHUNK = 1024  # as on GPUs
VOCAB_SIZE = 49152
_SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
_CONFIG = {"model_type": "llama", "vocab_size": VOCAB_SIZE, "num_hidden_layers": 32, **_SIZES}


def token_at(position: int) -> int:
    return 1000 + position * 7919 % 40_000


def seconds(load: StepSize) -> float:
    return sum(count * rate for count, rate in zip(load, RATES))


class ModelledStage(Stage):
    """A Step waits out its link before the stage takes it. No hidden state travels."""

    link_s = LINK_S

    def reload(self, config: StageConfig, on_progress: Callable[[int], None]) -> None:
        super().reload(config, on_progress)
        if self.is_last:
            _delay_sends(2 * self.link_s)  # the links to the coordinator and on to the first stage

    def launch(self, step: Step) -> tuple[Step, Lap | None]:
        if step.timings:
            time.sleep(max(0, step.timings[-1].ended_s + self.link_s - time.monotonic()))
        return super().launch(step)

    def compute(self, step: Step) -> Step:
        due_s = time.monotonic() + seconds(StepSize.of(step.spans, len(step.picks)))
        step = self._answered(step)
        time.sleep(max(0, due_s - time.monotonic()))
        return step

    def _answered(self, step: Step) -> Step:
        if not self.is_last:
            return step
        rows = [s.start + i for s in step.spans for i in range(len(s.token_ids))]
        samples = [Sample(token_at(rows[pick.row] + 1)) for pick in step.picks]
        return replace(step, spans=(), picks=(), samples=samples)


class AsynchronousStage(ModelledStage):
    """As on a GPU, it only queues a Step's work, and waits for nothing but samples."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._stream = ModelledStream()
        self.timer = self._stream.timer()

    def compute(self, step: Step) -> Step:
        self._stream.enqueue(seconds(StepSize.of(step.spans, len(step.picks))))
        step = self._answered(step)
        if step.samples:
            self._stream.synchronize()
        return step


def _delay_sends(delay_s: float) -> None:
    from cluster.transport.links import Links

    send, held = Links.send, queue.SimpleQueue[tuple[float, Links, Step]]()

    def release() -> None:
        while True:
            due_s, links, step = held.get()
            time.sleep(max(0, due_s - time.monotonic()))
            send(links, step)

    def hold(links: Links, step: Step) -> None:
        held.put((time.monotonic() + delay_s, links, step))

    mock.patch.object(Links, "send", hold).start()
    threading.Thread(target=release, daemon=True).start()


@contextlib.contextmanager
def model_folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        config = _CONFIG | {"max_position_embeddings": 1 << 17}
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@contextlib.contextmanager
def modelled(
    stages: int, is_asynchronous: bool = False, link_s: float = LINK_S, **settings: Any
) -> Iterator[Coordinator]:
    base = AsynchronousStage if is_asynchronous else ModelledStage
    stage_class = type("Linked", (base,), {"link_s": link_s})
    stand_in = type("Modelled", (Coordinator,), {"_make_stage": stage_class})
    usual = {"runtime": "ray", "device": "cpu", "threads": 1, "random_weights": "float16"}
    usual |= {"speculate": "off"}
    with model_folder() as folder:
        with mock.patch("coordinator.planning.planner._chunk", return_value=MAX_CHUNK):
            llm = stand_in(
                folder, layers=[32 // stages] * stages, kv_tokens=1 << 19, **usual | settings
            )
        with llm:
            yield llm
