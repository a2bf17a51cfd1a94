"""The ports of a node that `stageline head` or `stageline join` starts. The manual lists them."""

import socket
from collections.abc import Iterable

from stages.errors import StagelineError

# By the flag of `ray start`, or the variable, that sets each.
NODE_FLAGS = {
    "node-manager-port": 6380,
    "object-manager-port": 6381,
    "runtime-env-agent-port": 6382,
    "dashboard-agent-grpc-port": 6383,
    "dashboard-agent-listen-port": 6384,
    "metrics-export-port": 6385,
    "min-worker-port": 6400,
    "max-worker-port": 6999,
}
HEAD_FLAGS = {"ray-client-server-port": 6386}
HEAD_VARIABLES = {"AUTOSCALER_METRIC_PORT": 6387, "DASHBOARD_METRIC_PORT": 6388}
DASHBOARD_PORT = 8265
RESERVED = range(6380, 7000)


def check_free(ports: Iterable[int], remedy: str) -> None:
    """Ray itself would take a minute to give up, and would not name the port."""
    for port in ports:
        try:
            socket.create_server(("", port)).close()
        except OSError as error:
            reason = str(error.strerror).partition(" (")[0]
            raise StagelineError(f"Cannot listen on port {port}: {reason}. {remedy}") from None
