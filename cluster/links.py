"""ZeroMQ links. A message is a msgpack header and perhaps one raw array frame, never a pickle."""

import msgpack
import numpy as np
import zmq

from stages.step import Fault, Pick, Sample, Span, Step, Timing


def pack(step: Step) -> list:
    shape = None if step.hidden is None else step.hidden.shape
    fields = (step.spans, step.picks, shape, step.samples, step.timings, step.fault)
    header = msgpack.packb((step.epoch, step.sequence, *fields))
    return [header] if step.hidden is None else [header, step.hidden]


def unpack(frames: list[bytes]) -> Step:
    header = msgpack.unpackb(frames[0], use_list=False)
    epoch, sequence, spans, picks, shape, samples, timings, fault = header
    return Step(
        epoch,
        sequence,
        spans=[*map(Span._make, spans)],
        picks=[*map(Pick._make, picks)],
        hidden=shape and np.frombuffer(frames[1], np.float32).reshape(shape),
        samples=[*map(Sample._make, samples)],
        timings=[*map(Timing._make, timings)],
        fault=fault and Fault._make(fault),
    )


class Links:
    """One member's two links in one epoch of the ring. The receiving side binds.

    ZeroMQ's own thread moves the bytes, so receiving and sending overlap with computing.
    """

    def __init__(self, folder: str, name: str) -> None:
        self.address = f"ipc://{folder}/{name}"
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, 0)
        # The scheduler bounds what is in flight. With no limit here, a send never blocks.
        self._context.setsockopt(zmq.SNDHWM, 0)
        self._context.setsockopt(zmq.RCVHWM, 0)
        self.inbox = self._context.socket(zmq.PULL)
        self._outbox = self._context.socket(zmq.PUSH)
        self.inbox.bind(self.address)

    def connect(self, address: str) -> None:
        self._outbox.connect(address)

    def send(self, step: Step) -> None:
        self._outbox.send_multipart(pack(step))  # copies, so the caller may reuse the array

    def receive(self) -> Step:
        return unpack(self.inbox.recv_multipart())

    def close_sockets(self) -> None:
        """For the thread that uses them."""
        self.inbox.close()
        self._outbox.close()

    def terminate(self) -> None:
        """Make `send` and `receive` raise ContextTerminated, and wait for `close_sockets`."""
        self._context.term()
