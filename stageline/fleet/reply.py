"""A reply on a front, which keeps its tokens so far and makes its text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from coordinator.frontend.output_processor import OutputProcessor, as_reply_error
from coordinator.frontend.portable import Position
from stageline.fleet.edition import Edition
from stages.errors import StagelineError
from stages.step import Sample

if TYPE_CHECKING:
    from stageline.fleet.peer import Peer


@dataclass(eq=False)
class Reply:
    output: OutputProcessor
    edition: Edition
    terms: str  # one object for all replies of a request
    marks: bytes  # of its prompt
    seat: "tuple[Peer, int] | None" = None  # its replica, and its number there
    num_deaths: int = 0  # of replicas that it was on

    @property
    def is_over(self) -> bool:
        return self.output.future.done()

    @property
    def room_needed(self) -> int:
        """In tokens, to go on at all."""
        request = self.output.request
        return min(len(request.token_ids) + 1, request.max_length)

    def position(self) -> tuple[Any, ...]:
        return Position.of(self.output.request).pack()

    def take(
        self, packed: list[Any], finish_reason: str | None, start: list[Any], now_s: float
    ) -> bool:
        """What a `Relay` has sent. Returns whether the reply has ended."""
        output, request = self.output, self.output.request
        if start and request.num_cached is None:
            request.num_cached, request.started_s = start[0], now_s - start[1]
        samples = [Sample(*own) for own in packed]
        try:
            for sample in samples:
                request.accept(sample)
            output.feed(samples, finish_reason, now_s)
        except Exception as error:
            output.outcome = as_reply_error(error)
        if output.outcome is not None:
            output.settle()
        return output.outcome is not None

    def fail(self, error: StagelineError) -> None:
        self.output.outcome = error
        self.output.settle()
