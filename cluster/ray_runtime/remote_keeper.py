"""The actor that keeps one node's KV store, and what the coordinator knows of it."""

from concurrent.futures import Future

import zmq
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.keeper import Belongings
from cluster.pipeline import Node
from cluster.ray_runtime.actor import Remote
from cluster.ray_runtime.handshake import last_on_path
from cluster.ray_runtime.owner import actor_name
from cluster.transport.links import LinkSetup
from cluster.transport.ring import Network
from cluster.transport.store_links import Endpoint
from stages.store.node_store import Usage


class RemoteKeeper:
    def __init__(self, remote: Remote, started: Future) -> None:
        self.remote, self.node, self.started = remote, remote.node, started
        self.near: Endpoint | None = None  # for its own node, once it is open
        self.far: Endpoint | None = None  # for the others
        self.held, self.usage = Belongings(), Usage()
        self._asked: Future[None] | None = None  # for its usage

    @classmethod
    def launch(cls, node: Node, environment: dict[str, str], model: str) -> "RemoteKeeper":
        """It does not wait."""
        strategy = NodeAffinitySchedulingStrategy(node.id, soft=False)
        label = actor_name(model, "KV store")
        remote = Remote.launch(f"The KV store on {node.address}", node, strategy, label=label)
        return cls(remote, remote.actor.start_keeper.remote(environment, last_on_path()).future())

    def listen_far(self, network: Network) -> Future[Endpoint]:
        keys = zmq.curve_keypair() if network.is_secure else None
        sender = keys and network.kv_sender_keys[0]
        return self.remote.call("listen", LinkSetup(self.node.address, network.ports, keys, sender))

    def refresh_usage(self) -> Future[None] | None:
        """None while it has yet to answer the last time."""
        if self._asked and not self._asked.done():
            return None
        self._asked = noted = Future[None]()

        def note(answer: Future[Usage]) -> None:
            if not answer.exception():
                self.usage = answer.result()
            noted.set_result(None)

        self.remote.call("usage").add_done_callback(note)
        return noted
