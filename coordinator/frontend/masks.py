"""The grammar masks that an engine is waiting for. A slow one holds up its own request only."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.scheduler.request import Request

# Masks that are usually quick get so long, or their streams would each need a Step of their own.
_PATIENCE_S = 0.05


class Masks:
    """For a caller that holds the engine's lock."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._pending: dict[Request, Future[bytes]] = {}

    def order(self, news: Iterable[tuple[Request, object]]) -> None:
        """For requests that have a new token."""
        ordered, quick = [], []
        for request, _ in news:
            steer = request.steer
            if request.finish_reason or not isinstance(steer, LogitsProcessor):
                continue
            if steer.matcher and (future := steer.read(request.token_ids)):
                self._pending[request], request.awaits_mask = future, True
                ordered.append(future)
                quick += [future] * steer.matcher.is_quick
        if quick:
            wait(quick, _PATIENCE_S)
        for future in ordered:
            if not future.done():
                future.add_done_callback(lambda _: self._wake())

    def collect(self) -> None:
        """Lets the scheduler send the requests whose masks have come."""
        for request in [request for request, future in self._pending.items() if future.done()]:
            del self._pending[request]
            request.awaits_mask = False

    def drop(self, request: Request) -> None:
        self._pending.pop(request, None)
        if isinstance(request.steer, LogitsProcessor):
            request.steer.close()
