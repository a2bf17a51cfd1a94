"""On a replica, what stands in for a reply's output processor: it passes the samples on."""

from collections.abc import Callable, Sequence
from typing import Any

from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from stages.step import Sample

_NO_TEXT = Sampling()


class Relay(OutputProcessor):
    def __init__(
        self, request: Request, processor: LogitsProcessor | None, send: Callable[..., None]
    ) -> None:
        """`send` gets the samples, why the reply ends, and with the first, how it began."""
        super().__init__(request, _NO_TEXT)
        self.logits_processor, self._send, self._is_first = processor, send, True

    def feed(self, samples: Sequence[Sample], finish_reason: str | None, now_s: float) -> None:
        request, start = self.request, list[Any]()
        if self._is_first:
            start = [request.num_cached or 0, now_s - (request.started_s or now_s)]
        self._is_first = False
        self._send([sample[:3] for sample in samples], finish_reason, start)
        if finish_reason:
            self.outcome = self._completion(finish_reason, now_s)
