"""Ray's nodes: which there are, what each has free, and whether it is really there."""

import math
import socket
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray

from cluster.pipeline import Health, Node
from cluster.ray_runtime import private_api
from stages.cards import Card

CLAIM = 0.51  # of a node's own resource, which only one pipeline can hold
_CONNECT_S = 1.5
_MOST_KNOCKS = 32  # at once

Entry = dict[str, Any]  # of `ray.nodes`


def list_nodes() -> list[Node]:
    """The live nodes by address, with Ray's counts alone. Its free GPUs are blank for now."""
    free, draining = private_api.free_resources(), private_api.draining_nodes()
    nodes = []
    for key, entry in _live_entries().items():
        total, own, address = entry["Resources"], free.get(key, {}), entry["NodeManagerAddress"]
        node = Node(
            key,
            address,
            cores=int(own.get("CPU", 0)) or math.ceil(total.get("CPU", 0)),  # else they are shared
            gpus=tuple(map(Card, range(int(own.get("GPU", 0))))),
            total_gpus=int(total.get("GPU", 0)),
            is_busy=own.get("CPU", 0) < 1 or own.get(f"node:{address}", 0) < CLAIM,
            hostname=entry["NodeManagerHostname"],
            is_draining=key in draining,
        )
        nodes.append(node.left_out("Ray is draining it.") if node.is_draining else node)
    return sorted(nodes, key=lambda node: (len(node.address), node.address, node.id))


def node_health(node: Node) -> Health:
    """Ray takes up to a minute to call a node dead, so try its raylet's port too."""
    return _knock(_live_entries().get(node.id))


def health_of(nodes: Sequence[Node]) -> dict[str, Health]:
    """By node id."""
    ids, entries = [node.id for node in nodes], _live_entries() if nodes else {}
    with ThreadPoolExecutor(_MOST_KNOCKS) as pool:
        return dict(zip(ids, pool.map(_knock, map(entries.get, ids))))


def _live_entries() -> dict[str, Entry]:
    """By node id. For a while after a reboot, Ray also lists a machine's former self as alive."""
    entries = {entry["NodeID"]: entry for entry in ray.nodes() if entry["Alive"]}
    counts = Counter(entry["NodeManagerAddress"] for entry in entries.values())
    twins = [key for key, entry in entries.items() if counts[entry["NodeManagerAddress"]] > 1]
    started = private_api.start_times() if twins else {}
    places: set[tuple[str, int]] = set()
    for key in sorted(twins, key=lambda key: -started.get(key, 0)):
        place = entries[key]["NodeManagerAddress"], entries[key]["NodeManagerPort"]
        is_newest = all(address != place[0] for address, _ in places)
        if place in places or (not is_newest and _knock(entries[key]) is Health.NODE_GONE):
            del entries[key]
        places.add(place)
    return entries


def _knock(entry: Entry | None) -> Health:
    if entry is None:
        return Health.NODE_GONE
    place = entry["NodeManagerAddress"], entry["NodeManagerPort"]
    try:
        socket.create_connection(place, _CONNECT_S).close()
    except ConnectionRefusedError:
        return Health.NODE_GONE
    except OSError:
        return Health.NODE_SILENT
    return Health.WELL
