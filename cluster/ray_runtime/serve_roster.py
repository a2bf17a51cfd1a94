"""What a front asks of Ray Serve, and tells it. No token passes through here."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from ray.serve.exceptions import RayServeException

REPLICA, FRONT = "Replica", "Front"  # the deployments' names, as a Serve config has them
TICKET_S = 15
_ANSWER_S = 2


class ServeRoster:
    def __init__(
        self, replicas: Any, fronts: Any = None, check: Callable[[], None] = lambda: None
    ) -> None:
        """Those are deployments' handles. With no fronts there is no autoscaler to report to.

        `check` is called while no replica runs, and raises if none will.
        """
        self._replicas, self._fronts, self._check = replicas, fronts, check
        self._cards: list[Any] = []
        self._tickets: list[asyncio.Task[None]] = []

    async def find(self) -> list[Any]:
        cards = await asyncio.to_thread(ask_each, self._replicas, "introduce")
        if any(card not in cards for card in self._cards):  # its tickets would hold up its end
            self.report_load(0)
        self._cards = cards
        if not cards:
            await asyncio.to_thread(self._check)
        return cards

    def report_load(self, num_replies: int) -> None:
        """Serve scales by the calls under way, so one idle call stands for each reply."""
        while len(self._tickets) > num_replies:
            self._tickets.pop().cancel()
        while self._fronts and len(self._tickets) < num_replies:
            self._tickets.append(asyncio.create_task(self._keep_ticket()))

    def tallies(self, client: Any) -> dict[str, Any]:
        """Of every front, by its id. It waits, so it is not for an event loop."""
        return dict(ask_each(self._fronts, "tally", client))

    async def _keep_ticket(self) -> None:
        """Each call ends by itself, so that a front which dies leaves no load behind."""
        while True:
            call = self._replicas.ticket.remote()
            try:
                await call
            except asyncio.CancelledError:
                call.cancel()
                raise
            except Exception:  # its replica has died, or none runs
                await asyncio.sleep(1)


def ask_each(handle: Any, method: str, *arguments: Any) -> list[Any]:
    """The answers of the running replicas of a deployment, without those that fail or are late."""
    with contextlib.suppress(RayServeException, TimeoutError):
        asked = handle.broadcast(method, *arguments)
        answers = asked.results(timeout_s=_ANSWER_S, return_exceptions=True)
        return [own for own in answers if not isinstance(own, BaseException | None)]
    return []
