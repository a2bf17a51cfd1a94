"""Ray's nodes: which there are, what each has free, and whether it is really there."""

import math
import socket

import ray

from cluster.pipeline import Health, Node
from cluster.ray_runtime import private_api
from stages.cards import Card

CLAIM = 0.51  # of a node's own resource, which only one pipeline can hold
_CONNECT_S = 1.5


def list_nodes() -> list[Node]:
    """The live nodes by address, with Ray's counts alone. Its free GPUs are blank for now."""
    free = private_api.free_resources()
    nodes = []
    for entry in ray.nodes():
        if entry["Alive"]:
            total, own = entry["Resources"], free.get(entry["NodeID"], {})
            cores = int(own.get("CPU", 0)) or math.ceil(total.get("CPU", 0))  # else they are shared
            gpus = tuple(map(Card, range(int(own.get("GPU", 0)))))
            address = entry["NodeManagerAddress"]
            is_busy = own.get("CPU", 0) < 1 or own.get(f"node:{address}", 0) < CLAIM
            counts = (cores, 0, gpus, int(total.get("GPU", 0)))
            nodes.append(Node(entry["NodeID"], address, *counts, is_busy=is_busy))
    return sorted(nodes, key=lambda node: (len(node.address), node.address, node.id))


def node_health(node: Node) -> Health:
    """Ray takes up to a minute to call a node dead, so try its raylet's port too."""
    entry = next((e for e in ray.nodes() if e["NodeID"] == node.id and e["Alive"]), None)
    if entry is None:
        return Health.NODE_GONE
    try:
        socket.create_connection((node.address, entry["NodeManagerPort"]), _CONNECT_S).close()
    except ConnectionRefusedError:
        return Health.NODE_GONE
    except OSError:
        return Health.NODE_SILENT
    return Health.WELL
