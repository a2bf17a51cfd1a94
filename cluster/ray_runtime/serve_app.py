"""A fleet's two Ray Serve deployments. Each is a thin shell around an ordinary object."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import ray
from ray import serve

from cluster.ray_runtime.private_api import keep_serve_port_on_loopback
from cluster.ray_runtime.serve_roster import FRONT, REPLICA, TICKET_S, ServeRoster

_NO_LIMIT = 1 << 20  # the server has limits of its own
_HEALTH_EVERY_S, _HEALTH_ANSWER_S = 2, 10  # Serve replaces a replica that fails three in a row
_CLOSE_S = 30  # for a pipeline to finish storing its KV
_MOST_STARTS = 3
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}  # that log has clients' own text


class Member(Protocol):
    @property
    def card(self) -> Any: ...

    def check_health(self) -> None: ...

    def count_fronts(self) -> Future[int]: ...

    def leave(self) -> Future[None]: ...

    def close(self) -> None: ...


class Front(Protocol):
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None: ...

    def tally(self, client: Any) -> Any: ...

    def close(self) -> None: ...


class ReplicaPlan(NamedTuple):
    start: Callable[[str, str], Member]  # given its id and its node's address
    num_replicas: int
    resources: Mapping[str, float]  # those of the actor itself; stages reserve their own
    drain_s: int


class _Replica:
    """No reply is a call to it. So Serve's drain is over at once, and ours is in the destructor."""

    def __init__(self, start: Callable[[str, str], Member], recipe: str) -> None:
        self._member: Member | None = None
        keep_serve_port_on_loopback()
        self._member, self._recipe = start(_own_id(), ray.util.get_node_ip_address()), recipe

    async def introduce(self) -> Any:
        return self._member and self._member.card

    async def recipe(self) -> str:
        return self._recipe

    async def count_fronts(self) -> int | None:
        return await asyncio.wrap_future(self._member.count_fronts()) if self._member else None

    async def ticket(self) -> None:
        await asyncio.sleep(TICKET_S)

    async def check_health(self) -> None:
        if self._member:
            self._member.check_health()

    async def __del__(self) -> None:
        if member := self._member:
            self._member = None
            await asyncio.wrap_future(member.leave())
            await asyncio.to_thread(member.close)


@serve.ingress()
class _Front:
    def __init__(self, start: Callable[[str, ServeRoster], Front], replicas: Any) -> None:
        self._front: Front | None = None
        keep_serve_port_on_loopback()
        self._id, app_name = _own_id(), serve.get_replica_context().app_name
        fronts = serve.get_deployment_handle(FRONT, app_name)
        self._front = start(self._id, ServeRoster(replicas, fronts))

    def __serve_build_asgi_app__(self) -> Any:
        return self._front

    async def tally(self, client: Any) -> Any:
        return self._front and (self._id, self._front.tally(client))

    async def __del__(self) -> None:
        if front := self._front:
            self._front = None
            await asyncio.to_thread(front.close)


def bind_replicas(
    plan: ReplicaPlan, recipe: str = "", environment: Mapping[str, str] | None = None
) -> Any:
    """A front that finds them running compares `recipe` with its own."""
    runtime_env = {"runtime_env": {"env_vars": dict(environment)}} if environment else {}
    deployment = serve.deployment(
        name=REPLICA,
        num_replicas=plan.num_replicas,
        ray_actor_options={"num_cpus": 0, **plan.resources, **runtime_env},
        health_check_period_s=_HEALTH_EVERY_S,
        health_check_timeout_s=_HEALTH_ANSWER_S,
        graceful_shutdown_timeout_s=TICKET_S + plan.drain_s + _CLOSE_S,
        max_constructor_retry_count=_MOST_STARTS,
        **_common(),
    )
    return deployment(_Replica).bind(plan.start, recipe)


def bind_fronts(
    start: Callable[[str, ServeRoster], Front], count: int, drain_s: int, replicas: Any
) -> Any:
    deployment = serve.deployment(
        name=FRONT,
        num_replicas=count,
        ray_actor_options={"num_cpus": 0},
        graceful_shutdown_timeout_s=drain_s,
        **_common(),
    )
    return deployment(_Front).bind(start, replicas)


def node_sizes() -> list[tuple[int, int]] | None:
    """Each live node's cores and GPUs, or None if this process has not joined a Ray."""
    if not ray.is_initialized():
        return None
    totals = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [(int(own.get("CPU", 0)), int(own.get("GPU", 0))) for own in totals]


def _common() -> dict[str, Any]:
    return {
        "max_ongoing_requests": _NO_LIMIT,
        "graceful_shutdown_wait_loop_s": 0.2,
        "logging_config": _QUIET,
    }


def _own_id() -> str:
    return serve.get_replica_context().replica_id.unique_id
