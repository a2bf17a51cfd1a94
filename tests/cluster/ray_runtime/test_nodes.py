"""A machine that has rebooted, while Ray still lists its former self. Ray's table is a stand-in."""

import socket

import pytest

from cluster.pipeline import Health, Node
from cluster.ray_runtime import nodes

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("old_port", "is_listed"), [("same", False), ("closed", False), ("open", True)]
)
def test_a_former_self_is_gone_but_a_second_node_on_the_machine_is_not(
    monkeypatch, old_port, is_listed
):
    here = ("127.0.0.1", 0)
    with socket.create_server(here) as new, socket.socket() as old:
        old.bind(here)
        if old_port == "open":
            old.listen()
        common = {"Alive": True, "NodeManagerAddress": here[0], "NodeManagerHostname": "here"}
        table = [
            common | {"NodeID": key, "NodeManagerPort": own.getsockname()[1], "Resources": {}}
            for key, own in (("old", new if old_port == "same" else old), ("new", new))
        ]
        monkeypatch.setattr(nodes.ray, "nodes", lambda: table)
        monkeypatch.setattr(nodes.private_api, "start_times", lambda: {"old": 1, "new": 2})
        monkeypatch.setattr(nodes.private_api, "free_resources", dict)
        monkeypatch.setattr(nodes.private_api, "draining_nodes", set)
        assert [node.id for node in nodes.list_nodes()] == ["new", "old"][: 1 + is_listed]
        health = nodes.health_of([Node(key, here[0], 1) for key in ("old", "new")])
    assert health == {"old": Health.WELL if is_listed else Health.NODE_GONE, "new": Health.WELL}
