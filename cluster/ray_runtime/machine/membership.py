"""Keeps this machine in a cluster, as its head or as a member, until the process is stopped."""

import importlib.util
import ipaddress
import logging
import math
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from cluster.ray_runtime.machine import ports
from cluster.ray_runtime.machine.auth_token import VARIABLE, keep_token, token_file
from cluster.ray_runtime.machine.node_process import NodeProcess, ray_node
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_POLL_S = 1
_CONNECT_S = 3
_REMIND_S = 60
_RETRY_S = 5
_NUM_REFUSALS = 3
_ONE_NODE = "A machine runs one `stageline head` or `stageline join`; stop what has the port."


@dataclass(frozen=True)
class Offer:
    """What this machine tells Ray about itself. Ray finds out whatever is None."""

    ip: str | None
    num_cpus: int | None
    num_gpus: int | None

    def check(self) -> None:
        if self.ip is not None:
            _check_ip(self.ip)

    def flags(self) -> dict[str, object]:
        own = {"node-ip-address": self.ip, "num-cpus": self.num_cpus, "num-gpus": self.num_gpus}
        return {**own, **ports.NODE_FLAGS}


def run_head(
    offer: Offer, port: int, has_dashboard: bool, token: str, on_ready: Callable[[str], None]
) -> NoReturn:
    """`on_ready` is given the address that the others join."""
    _check_head_ports(port, has_dashboard)
    ip = offer.ip or _default_ip()
    keep_token(token)
    flags = offer.flags() | ports.HEAD_FLAGS | {"head": True, "port": port, "node-ip-address": ip}
    flags |= {"include-dashboard": str(has_dashboard).lower(), "dashboard-host": "127.0.0.1"}
    flags |= {"dashboard-port": ports.DASHBOARD_PORT, "disable-usage-stats": True}
    with ray_node(flags, token, ports.HEAD_VARIABLES) as node:
        if not node.wait_until_started():
            raise _failure("Ray's head did not start", node)
        on_ready(_address(ip, port))
        while node.is_running():
            time.sleep(_POLL_S)
        raise StagelineError(
            "Ray's head has ended. Start it again, and the other machines join by themselves. "
            "Ray's logs are in ray/session_latest/logs, under the temporary folder."
        )


def run_member(offer: Offer, host: str, port: int, token: str) -> NoReturn:
    address = _address(host, port)
    has_joined = False
    while True:
        ports.check_free(_node_ports(), _ONE_NODE)
        _wait_for_head(host, port)
        with ray_node(offer.flags() | {"address": address}, token, {}) as node:
            if node.wait_until_started():
                keep_token(token)
                has_joined = True
                logger.warning("Joined the cluster at %s.", address)
                _stay(node, host, port)
                logger.warning("This machine has lost the cluster at %s.", address)
            elif "AuthenticationError" in node.output():
                raise StagelineError(
                    f"The head at {address} refused the token. Set {VARIABLE} to what "
                    f"~/.ray/auth_token holds there, and delete {token_file()} here if it exists."
                )
            elif _knock(host, port) is None:  # otherwise the head went away meanwhile
                failure = _failure(f"Cannot join the cluster at {address}", node)
                if not has_joined:
                    raise failure
                logger.warning("%s\nTrying again in %d s.", failure, _RETRY_S)
                time.sleep(_RETRY_S)


def _stay(node: NodeProcess, host: str, port: int) -> None:
    """A head that refuses connections has forgotten this node, and Ray takes a minute to see it.

    A silent head may only be cut off for a while, so that is left to Ray.
    """
    num_refusals = 0
    while node.is_running() and num_refusals < _NUM_REFUSALS:
        time.sleep(_POLL_S)
        is_refused = isinstance(_knock(host, port), ConnectionRefusedError)
        num_refusals = num_refusals + 1 if is_refused else 0


def _wait_for_head(host: str, port: int) -> None:
    said_s = -math.inf
    while (error := _knock(host, port)) is not None:
        if time.monotonic() - said_s > _REMIND_S:
            said_s = time.monotonic()
            logger.warning(
                "Waiting for the head at %s: %s. It needs `stageline head` there, and that port "
                "open.",
                *(_address(host, port), error.strerror or error),
            )
        time.sleep(_POLL_S)


def _knock(host: str, port: int) -> OSError | None:
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except OSError as error:
        return error
    return None


def check_head(port: int, has_dashboard: bool) -> None:
    """What would fail whenever it ran, even if a head runs now."""
    if port in ports.RESERVED or port == ports.DASHBOARD_PORT:
        raise StagelineError(
            f"--port {port} is one of the node's other ports. Choose one outside "
            f"{ports.RESERVED[0]}-{ports.RESERVED[-1]} and {ports.DASHBOARD_PORT}."
        )
    extra = ("aiohttp_cors", "grpc", "opencensus")
    if has_dashboard and not all(map(importlib.util.find_spec, extra)):
        raise StagelineError(
            "--dashboard needs the `jobs` extra. In Stageline's checkout, on every machine, run "
            "`pip install -c constraints.txt '.[jobs]'`."
        )


def _check_head_ports(port: int, has_dashboard: bool) -> None:
    own = [*ports.HEAD_FLAGS.values(), *ports.HEAD_VARIABLES.values()]
    ports.check_free([*_node_ports(), *own], _ONE_NODE)
    ports.check_free([port], "Stop the Ray or Redis that has it, or choose another with --port.")
    if has_dashboard:
        ports.check_free([ports.DASHBOARD_PORT], "Stop what has it, or leave --dashboard out.")


def _node_ports() -> list[int]:
    """Ray passes over a worker's port that is taken."""
    return [port for flag, port in ports.NODE_FLAGS.items() if "worker" not in flag]


def _default_ip() -> str:
    import ray.util

    ip = ray.util.get_node_ip_address()
    if ipaddress.ip_address(ip).is_loopback:
        raise StagelineError(
            f"Ray takes this machine's address to be {ip}, which no other can reach. Give the "
            "right one with --node-ip-address."
        )
    return ip


def _check_ip(ip: str) -> None:
    try:
        parsed = ipaddress.ip_address(ip)
        with socket.socket(socket.AF_INET if parsed.version == 4 else socket.AF_INET6) as trial:
            trial.bind((ip, 0))
        if not parsed.is_unspecified:
            return
    except (ValueError, OSError):
        pass
    raise StagelineError(
        f"--node-ip-address {ip!r:.80} is not an IP address of this machine. `ip address` lists "
        "them."
    )


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _failure(what: str, node: NodeProcess) -> StagelineError:
    return StagelineError(
        f"{what}. Every machine needs the same Python and Ray, and ports {ports.RESERVED[0]}-"
        f"{ports.RESERVED[-1]} open to the others. `ray start` said:{node.last_words()}"
    )
