"""Links, on loopback."""

import contextlib

import numpy as np
import pytest
import zmq

from cluster.calls import Local
from cluster.pipeline import Node
from cluster.transport.member import Member
from cluster.transport.ring import Network, join_ring, time_link
from cluster.transport.wire import pack
from stages.step import Fault, Pick, Sample, Span, Step, Timing, block_table
from tests.support.checks import refused

pytestmark = pytest.mark.quick


@pytest.fixture
def pair():
    """Two members that take each other for different nodes."""
    members = [Local(f"Member {name}", Node(name, "127.0.0.1", 1), Member()) for name in "ab"]
    yield members
    for member in members:
        member.target.leave()


@pytest.mark.parametrize("network", [Network(), Network(is_secure=False)])
def test_a_step_arrives_whole_though_its_array_is_reused(pair, network):
    assert all(inbox.startswith("tcp://") for inbox in join_ring(pair, network))
    hidden = np.arange(300 * 960, dtype=np.float32).reshape(300, 960)
    parts = (
        [Span((1, 2), 3, block_table([4, 1 << 30]), 1, block_table([0, 7]))],
        [Pick(1, 0.25, None, 0.7)],
        hidden,
        [Sample(5, -0.1, ((5, -0.1),))],
    )
    pair[0].target.links.send(Step(2, 9, *parts, [Timing(1.5, 2.5)], Fault("x", True)))
    expected, hidden[:] = hidden.copy(), 0
    got = pair[1].target.links.receive()
    np.testing.assert_array_equal(got.hidden, expected)
    assert (got.spans, got.picks, got.samples) == (parts[0], parts[1], parts[3])
    assert (got.epoch, got.sequence, got.timings, got.fault) == (2, 9, [(1.5, 2.5)], ("x", True, 0))


@pytest.mark.parametrize("knows", ["nothing", "the receiver's public key"])
def test_a_connection_without_the_runs_keys_can_neither_send_nor_receive(pair, knows):
    inbox = join_ring(pair, Network())[1]
    sender, receiver = (member.target.links for member in pair)
    with zmq.Context() as context, contextlib.ExitStack() as sockets:
        push, pull = (sockets.enter_context(context.socket(kind)) for kind in (zmq.PUSH, zmq.PULL))
        monitor = sockets.enter_context(push.get_monitor_socket(zmq.EVENT_DISCONNECTED))
        for stranger in (push, pull):
            stranger.linger = 0
            if knows != "nothing":
                stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
                stranger.curve_serverkey = receiver._setup.keys[0]
            stranger.connect(inbox)
        push.send_multipart(pack(Step(6, 66)))
        assert monitor.poll(10_000)  # it was turned away
        for sequence in range(4):
            sender.send(Step(0, sequence))
        assert [receiver.receive().sequence for _ in range(4)] == [0, 1, 2, 3]
        assert not receiver.inbox.poll(200) and not pull.poll(0)


def test_links_keep_to_the_given_ports_and_can_be_timed(pair):
    ports = range(20_000, 20_100)
    assert all(
        int(inbox.rpartition(":")[2]) in ports for inbox in join_ring(pair, Network(ports=ports))
    )
    assert min(time_link(*pair, Network())) > 0


def test_a_link_that_carries_nothing_is_named_by_both_ends(pair, monkeypatch):
    monkeypatch.setattr("cluster.transport.member.HELLO_S", 0.3)
    monkeypatch.setattr(pair[0].target, "connect", lambda address: True)
    with refused("Member a cannot reach member b", "tcp://127.0.0.1:", "link_ports"):
        join_ring(pair, Network())
