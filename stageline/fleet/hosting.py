"""Starts a replica or a front in the process that Ray Serve has made for it."""

import contextlib
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from starlette.types import Message, Receive, Scope, Send

from coordinator.coordinator import Coordinator, cross_every_stage
from coordinator.settings import Settings
from stageline.fleet.fleet import Fleet
from stageline.fleet.replica import Replica
from stageline.server.access import Client
from stageline.server.app import make_app
from stageline.server.keys import KEY_VARIABLE, read_api_key, read_key_file
from stageline.server.service import Options, Service
from stageline.server.telemetry.log import start_log
from stageline.server.telemetry.metrics import Fronts, Tally
from stages.errors import StagelineError

if TYPE_CHECKING:
    from cluster.ray_runtime.serve_roster import ServeRoster


class Log(NamedTuple):
    level: str
    as_json: bool


class Keys(NamedTuple):
    """Where a front finds them. Serve shows and logs its arguments, so no key is among those."""

    file: str | None
    wants_none: bool
    is_expected: bool  # the variable was set where the application was built

    def read(self) -> tuple[str, ...]:
        if self.file or self.wants_none:
            return read_key_file(self.file) if self.file else ()
        if (key := read_api_key(None)) is None and self.is_expected:
            raise StagelineError(
                f"{KEY_VARIABLE} is set where the application was built, but not on this front's "
                "node. Set it where Ray is started on each node, or use api_key_file."
            )
        return (key,) if key else ()


def start_replica(model: str, settings: Settings, log: Log, own_id: str, host: str) -> Replica:
    start_log(*log)
    with contextlib.ExitStack() as cleanup:
        llm = cleanup.enter_context(Coordinator(model, **dict(settings)))
        cross_every_stage(llm)
        replica = Replica(llm, own_id, host)
        replica.start()
        cleanup.pop_all()
    return replica


class ProxiedFront:
    """The server's application, for Serve's proxy to call."""

    def __init__(self, fleet: Fleet, options: Options, fronts: Fronts) -> None:
        self._fleet, self._service = fleet, Service(fleet, options, fronts)
        self._app = make_app(self._service)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, partial(_send_without_id, send))

    def tally(self, client: Client) -> Tally:
        return self._service.metrics.tally(client)

    def close(self) -> None:
        self._service.close()
        self._fleet.close()


def start_front(
    options: Options, keys: Keys, settings: Settings, log: Log, own_id: str, roster: "ServeRoster"
) -> ProxiedFront:
    """Serve's config says where its proxy listens, so with no key it answers loopback alone."""
    start_log(*log)
    api_keys = keys.read()
    is_local = not (api_keys or keys.wants_none)
    access = replace(options.access, api_keys=api_keys, is_local=is_local)
    (fleet := Fleet(roster, settings)).start()
    return ProxiedFront(fleet, replace(options, access=access), Fronts(own_id, roster.tallies))


async def _send_without_id(send: Send, message: Message) -> None:
    """The proxy adds that header itself."""
    if message["type"] == "http.response.start":
        headers = [header for header in message["headers"] if header[0] != b"x-request-id"]
        message = {**message, "headers": headers}
    await send(message)
