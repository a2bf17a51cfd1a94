"""A stage's incoming Steps, and the recalls that overtake them."""

from collections import deque

import zmq

from cluster.transport.links import Links
from stages.step import Step


class Inbox:
    """For the thread that serves Steps. A recall is passed on as soon as it is seen."""

    def __init__(self, links: Links, is_last: bool) -> None:
        self._links, self._is_last = links, is_last
        self._waiting: deque[Step] = deque()
        self._recalled: set[int] = set()

    def take(self) -> Step:
        while not self._waiting:
            self._receive()
        step = self._waiting.popleft()
        if self._recalled:
            self._recalled = {own for own in self._recalled if own >= step.sequence}
        return step

    def is_recalled(self, step: Step) -> bool:
        """It looks at all that has arrived meanwhile, and does not wait."""
        try:
            while self._links.has_arrived():
                self._receive()
        except zmq.ContextTerminated:  # the epoch has ended, which is no fault of the stage's
            return True
        return step.sequence in self._recalled

    def _receive(self) -> None:
        step = self._links.receive()
        if not step.recalls:
            self._waiting.append(step)
            return
        self._recalled.update(step.recalls)
        if not self._is_last:
            self._links.send(step)
