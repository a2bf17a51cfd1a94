"""Starts actors' Workers, once each is known to be reachable and to have our own Stageline."""

import os
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from cluster.calls import gather
from cluster.ray_runtime import private_api
from cluster.ray_runtime.actor import Remote, actor_class
from cluster.ray_runtime.machine.ports import NODE_FLAGS
from stages.errors import StagelineError

_CHECK_EVERY_S = 2.5
_WORKER_PORTS = f"{NODE_FLAGS['min-worker-port']} to {NODE_FLAGS['max-worker-port']}"
# Taken as the code is imported, since the files may be updated under a running coordinator.
_OWN = actor_class()().identify()[1]


def start_workers(
    remotes: Sequence[Remote],
    environment: dict[str, str],
    timeout_s: float,
    meanwhile: Callable[[], None] = lambda: None,
) -> list[tuple[str, str | None]]:
    """Each actor's versions, and what keeps it from running, if anything does."""
    if not remotes:
        return []
    calls = [remote.actor.identify.remote(last_on_path()).future() for remote in remotes]
    identities = gather(remotes, calls, timeout_s, _PortCheck(remotes, calls, meanwhile))
    problems = [_problem(origins, found) for origins, found in identities]
    fit = [remote for remote, problem in zip(remotes, problems) if problem is None]
    calls = [remote.actor.start.remote(environment).future() for remote in fit]
    gather(fit, calls, timeout_s, meanwhile)
    versions = [", ".join(f"{k} {v}" for k, v in found.items() if v) for _, found in identities]
    return list(zip(versions, problems))


def last_on_path() -> str | None:
    """Ray puts our working folder first on an actor's path. It may be a checkout of Stageline."""
    return None if os.getcwd() in map(os.path.abspath, sys.path) else os.getcwd()


class _PortCheck:
    """Ray waits for ever on an actor whose port is blocked, so try the port ourselves."""

    def __init__(
        self, remotes: Sequence[Remote], calls: Sequence[Future], also: Callable[[], None]
    ) -> None:
        self._also = also
        self._waiting = list(zip(remotes, calls))
        self._closed: set[tuple[str, int]] = set()
        self._next_s = time.monotonic() + _CHECK_EVERY_S

    def __call__(self) -> None:
        self._also()
        if time.monotonic() < self._next_s:
            return
        for remote, call in self._waiting:
            address = private_api.actor_address(remote.actor)
            if call.done() or address is None:
                continue
            try:
                socket.create_connection(address, _CHECK_EVERY_S).close()
            except OSError:
                if address in self._closed:  # once could be a worker that Ray is replacing
                    raise StagelineError(
                        f"{remote.name} cannot be reached on Ray's worker port {address[1]}. "
                        f"Open those ports between the nodes: {_WORKER_PORTS} with `stageline "
                        "head` and `join`, and by default 10002 to 19999 with `ray start`."
                    ) from None
                self._closed.add(address)
                break
        self._next_s = time.monotonic() + 1


def _problem(origins: Mapping[str, str | None], found: Mapping[str, str | None]) -> str | None:
    home = origins["stageline"]
    if home is None:
        return "Stageline is not installed. Install it in the Python that Ray was started with."
    if found["code"] != _OWN["code"]:
        return (
            f"Stageline is version {found['stageline']} with the code {found['code']}, and the "
            f"coordinator's is {_OWN['stageline']} with {_OWN['code']}. Install the same commit on "
            "every machine, and start the coordinator again."
        )
    for name, origin in origins.items():
        if origin is None or Path(origin).parent.parent != Path(home).parent.parent:
            return f"{origin or 'A folder'} hides Stageline's own {name!r} package. Rename it."
    return None
