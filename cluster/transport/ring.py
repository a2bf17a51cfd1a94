"""Joins members into a ring, and checks each link."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import zmq

from cluster.calls import Callee, gather
from cluster.pipeline import CutError, LinkSpeed
from cluster.transport.links import LinkSetup
from cluster.transport.member import HELLO_S


@dataclass(frozen=True)
class Network:
    """How links between nodes are made."""

    is_secure: bool = True
    ports: range | None = None
    # Every prefill stage of a run has these, and the KV receivers let in no others.
    kv_sender_keys: tuple[bytes, bytes] = field(default_factory=zmq.curve_keypair, repr=False)


def join_ring(
    members: Sequence[Callee], network: Network, gather: Callable[..., list] = gather
) -> list[str]:
    """Each member sends to the next, and the last to the first. Returns their inboxes."""
    count = len(members)
    crosses = [members[i - 1].node.id != members[i].node.id for i in range(count)]  # into i
    is_keyed = [network.is_secure and is_crossing for is_crossing in crosses]
    keys = [zmq.curve_keypair() if any(is_keyed) else None for _ in members]

    def public(index: int, link: int) -> bytes | None:
        pair = keys[index % count]
        return pair[0] if pair and is_keyed[link % count] else None

    calls = []
    for i, member in enumerate(members):
        host = member.node.address if crosses[i] else None
        setup = LinkSetup(host, network.ports, keys[i], public(i - 1, i), public(i + 1, i + 1))
        calls.append(member.call("listen", setup))
    inboxes = gather(members, calls)
    calls = [member.call("connect", inboxes[(i + 1) % count]) for i, member in enumerate(members)]
    for i, is_heard in enumerate(gather(members, calls)):
        if not is_heard:
            raise CutError(
                f"{members[i - 1].name} cannot reach {_lower(members[i].name)} at {inboxes[i]} "
                f"within {HELLO_S} s. Allow TCP between the two nodes, or set link_ports to a "
                "range that is open.",
                (members[i].node, members[i - 1].node),
            )
    return inboxes


def time_link(sender: Callee, receiver: Callee, network: Network) -> LinkSpeed:
    pair = [sender, receiver]
    join_ring(pair, network)
    return gather(pair, [sender.call("time_link"), receiver.call("echo")])[0]


def _lower(name: str) -> str:
    return name[0].lower() + name[1:]
