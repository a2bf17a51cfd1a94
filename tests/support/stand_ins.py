"""Stages that are scripted, slow or faulty. They travel to Ray actors by value."""

import os
import random
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.modelled_stream import ModelledEvent, ModelledStream
from stageline import Coordinator
from stages.stage import Stage
from stages.step import Sample

if find_spec("ray"):  # scripts/gpu-check runs without it
    import ray.cloudpickle

    for _name in (__name__, ModelledStream.__module__):
        ray.cloudpickle.register_pickle_by_value(sys.modules[_name])


def start_with(stage_class, model, **settings):
    """Stand-ins count Steps and samples, so there are no drafts unless they are asked for."""
    stand_in = type("StandIn", (Coordinator,), {"_make_stage": stage_class})
    return stand_in(model, **{"speculate": "off"} | settings)


def draft_from(monkeypatch, replies):
    """Send four drafts whatever the timings say. They are from these replies, by their prompts.

    About a third are wrong.
    """

    def drafts(self, request, num_groups, num_out):
        reply = replies.get(tuple(request.token_ids[: request.num_prompt]), [])
        first = len(request.token_ids) + len(request.drafts) - request.num_prompt
        return [int(not t) if i % 13 in (3, 5, 6, 9) else t for i, t in enumerate(reply)][
            first : first + 4
        ]

    monkeypatch.setattr("coordinator.scheduler.speculation.policy.Speculation.__call__", drafts)


def scripted(script):
    """The last stage samples whatever is at the front of the list. For the inline runtime."""

    class Scripted(Stage):
        def compute(self, step):
            step = super().compute(step)
            return replace(step, samples=[Sample(script.pop(0)) for _ in step.samples])

    return Scripted


def slow(delay_s):
    """`delay_s` takes the stage's index and the Step."""

    class Slow(Stage):
        def compute(self, step):
            time.sleep(delay_s(self.index, step))
            return super().compute(step)

    return Slow


def asynchronous(enqueue):
    """As on a GPU, only reading a result waits. `enqueue` takes the index, Step and stream."""

    class Asynchronous(Stage):
        def __init__(self, *args):
            super().__init__(*args)
            self.stream = ModelledStream()
            self.timer = self.stream.timer()

        def compute(self, step):
            self.stream.query()  # a launch raises once the device has failed
            enqueue(self.index, step, self.stream)
            step = super().compute(step)
            if step.samples:
                self.stream.synchronize()
            return step if self.is_last else replace(step, hidden=_Late(step.hidden, self.stream))

    return Asynchronous


class _Late:
    def __init__(self, rows, stream):
        self._rows, self._copied = rows, ModelledEvent()
        self._copied.record(stream)

    def __array__(self, dtype=None, copy=None):
        self._copied.synchronize()
        return self._rows


def loading_held(stage_class):
    """While its node has a file ~/hold, a new stage waits. Then it fails if there is a ~/fail.

    It writes its process id in ~/loader. For hosts with a HOME of their own.
    """

    class Held(stage_class):
        def __init__(self, *args):
            (Path.home() / "loader").write_text(str(os.getpid()))
            while (Path.home() / "hold").exists():
                time.sleep(0.1)
            if (Path.home() / "fail").exists():
                raise MemoryError("no room for the layers")
            super().__init__(*args)

    return Held


def jittery():
    return slow(lambda index, step: random.uniform(0, 0.004))


def hanging_once(stage_index, mark):
    """The mark is a file, so that the stage's successor knows."""

    def delay_s(index, step):
        if index != stage_index or mark.exists():
            return 0
        mark.touch()
        return 1000

    return slow(delay_s)


def tampering(stage_index, faults):
    """In one actor, mishandle outgoing Steps: {(epoch, sequence): "drop", "double" or "delay"}."""

    class Tampering(Stage):
        def __init__(self, config, *args):
            super().__init__(config, *args)
            if config.index != stage_index:
                return
            from cluster.transport.links import Links

            send, held = Links.send, {}

            def tampered(links, step):
                fault = faults.get((step.epoch, step.sequence))
                for _ in range({None: 1, "double": 2}.get(fault, 0)):
                    send(links, step)
                if step.epoch in held:
                    send(links, held.pop(step.epoch))
                if fault == "delay":
                    held[step.epoch] = step

            Links.send = tampered

    return Tampering


def failing_on(token_id, stage_index):
    class Failing(Stage):
        def compute(self, step):
            if self.index == stage_index and any(token_id in s.token_ids for s in step.spans):
                raise RuntimeError("a poisoned token")
            return super().compute(step)

    return Failing


def crashing(is_fatal):
    """`is_fatal` takes the stage's index and the Step."""

    class Crashing(Stage):
        def compute(self, step):
            if is_fatal(self.index, step):
                print("the device fell off the bus", file=sys.stderr, flush=True)
                os._exit(1)
            return super().compute(step)

    return Crashing


class NanFilled(Stage):
    """Every page starts as NaN, so that reading one that was never written spoils a result."""

    def __init__(self, *args):
        super().__init__(*args)
        self.fill_with_nan()

    def fill_with_nan(self):
        """In pages of bytes, 255 makes the scales NaN."""
        for pages in self.decoder.shard.pages.values():
            pages.array[:] = 255 if pages.array.itemsize == 1 else float("nan")
