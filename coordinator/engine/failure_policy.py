"""Singles out a request that keeps crashing a stage."""

from collections.abc import Collection

from coordinator.scheduler.request import Request

# A death gives a strike to every request in flight, and an error gives two to those in its Step.
_RUNS_ALONE, _IS_GUILTY = 2, 4


class Suspects:
    """A request's strikes last until it next gets an answer."""

    def __init__(self) -> None:
        self._strikes: dict[Request, tuple[int, int]] = {}  # with its progress at the time

    def blame(self, requests: Collection[Request], weight: int) -> Request | None:
        """Returns the request that has now failed too often, the last time with no company."""
        for request in requests:
            self._strikes[request] = (self._count(request) + weight, request.progress)
        is_alone = len(requests) == 1
        return next((r for r in requests if is_alone and self._count(r) >= _IS_GUILTY), None)

    def next_alone(self, live: Collection[Request]) -> Request | None:
        """The request that must run by itself before any other goes on."""
        for request in [r for r in self._strikes if r not in live or not self._count(r)]:
            del self._strikes[request]
        return next((r for r in self._strikes if self._count(r) >= _RUNS_ALONE), None)

    def _count(self, request: Request) -> int:
        count, progress = self._strikes.get(request, (0, 0))
        return count if progress == request.progress else 0
