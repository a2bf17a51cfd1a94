"""What stands behind a server: one pipeline in its own process, or a fleet of replicas."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

from coordinator.coordinator import Coordinator, awaits_node, cross_every_stage, failure_of
from stageline.server.apis.model import Model
from stageline.server.apis.store import Keeping, Store
from stageline.server.body import Json
from stageline.server.errors import ApiError
from stageline.server.maintenance import Maintenance
from stageline.server.telemetry.figures import PipelineFigures, Reading

Wait = Callable[[Awaitable[Any]], Awaitable[Any]]  # it awaits that, unless the client leaves


class Backend(Protocol):
    """`error`, `health`, `figures` and `move` may wait, so they are not for the event loop."""

    @property
    def store(self) -> Keeping: ...

    @property
    def context(self) -> int | None: ...

    @property
    def max_running(self) -> int: ...

    @property
    def num_elsewhere(self) -> int:
        """Replies under way that came through other fronts."""

    @property
    def failure(self) -> str | None:
        """Why it has given up for good, if it has."""

    def warm_up(self) -> None:
        """Returns once a token has crossed every stage."""

    def check_takes_requests(self) -> None: ...

    def model(self, wait: Wait) -> AbstractAsyncContextManager[Model]:
        """For one request, until its replies have been submitted. A fleet may have to wait."""

    def error(self) -> str | None:
        """Why it has stopped, also if it was closed."""

    def health(self) -> str:
        """One of "ok", "recovering" and "stopped"."""

    def figures(self, num_steps: int) -> Reading: ...

    def move(self, body: Json, is_drained: bool) -> Json: ...


class LocalBackend:
    num_elsewhere = 0

    def __init__(self, llm: Coordinator) -> None:
        self.store, self.context, self.max_running = Store(), llm.context, llm.settings.max_running
        self._llm, self._figures, self._maintenance = llm, PipelineFigures(llm), Maintenance(llm)

    @property
    def failure(self) -> str | None:
        return failure_of(self._llm)

    def warm_up(self) -> None:
        cross_every_stage(self._llm)

    def check_takes_requests(self) -> None:
        if awaits_node(self._llm):
            raise ApiError(
                503, "The pipeline has lost a node, and waits for one to join. Try again later."
            )

    def model(self, wait: Wait) -> AbstractAsyncContextManager[Model]:
        return nullcontext(self._llm)

    def error(self) -> str | None:
        return self._llm.status().error

    def health(self) -> str:
        status = self._llm.status()
        return "ok" if status.is_ready else "recovering" if status.error is None else "stopped"

    def figures(self, num_steps: int) -> Reading:
        return Reading(self._figures.read(num_steps))

    def move(self, body: Json, is_drained: bool) -> Json:
        return self._maintenance.move(body, is_drained)
