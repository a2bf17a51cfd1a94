"""A fleet in the test's own process: real replicas, links and fronts, and no Ray."""

import contextlib
import itertools
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from stageline import Settings
from stageline.fleet.fleet import Fleet
from stageline.fleet.replica import Replica
from tests.support.checks import wait_until
from tests.support.serving import serving

CUT = 1000  # a request whose priority is CUT + k is heard only up to its first k samples


class Gated(Replica):
    """So that a test chooses where in each reply it dies. Its coordinator outlives it."""

    def __init__(self, llm, own_id, is_gated):
        super().__init__(llm, own_id, "127.0.0.1")
        self.is_gated, self.is_dead = is_gated, False
        self.requests, self.held, self.settled, self._passed = {}, [], set(), Counter()

    def _prepare(self, name, terms, numbers, positions):
        relays = super()._prepare(name, terms, numbers, positions)
        self.requests |= {(name, n): relay.request for n, relay in zip(numbers, relays)}
        return relays

    def _post(self, name, number, samples, finish_reason, start):
        key = (name, number)
        if self.is_gated and 0 <= self.requests[key].priority - CUT <= self._passed[key]:
            self.held.append((name, number, samples, finish_reason, start))
            self.settled.add(key)
        else:
            self._passed[key] += len(samples)
            super()._post(name, number, samples, finish_reason, start)
            self.settled.update([key] if finish_reason else [])

    def _end(self, name, front, number, request, future):
        """A reply that is held back still counts as its load."""
        if (name, number) not in {entry[:2] for entry in self.held}:
            self.settled.add((name, number))
            super()._end(name, front, number, request, future)

    def wait_for(self, count):
        """Until so many replies have been cut off or have ended, and the rest has been sent."""
        wait_until(lambda: len(self.settled) >= count and not self._outbox, 60)

    def open_gate(self):
        """Once its engine is idle."""
        wait_until(lambda: not (status := self._llm.status()).running + status.waiting)
        self.is_gated, held, self.held = False, self.held, []
        for entry in held:
            self._post(*entry)

    def kill(self):
        def cancel_all():
            for front in self._fronts.values():
                self._cancel(front, [*front.replies])

        if not self.is_dead:
            self.is_dead = True
            self._loop.call(cancel_all)
            self._loop.call(self._listener.close)
            self._loop.stop()


class Stable:
    """It stands in for Ray Serve."""

    def __init__(self, cleanup):
        self.replicas, self.fleets, self.load = [], [], 0
        self._cleanup, self._names = cleanup, itertools.count()
        self.callers = ThreadPoolExecutor(512)

    async def find(self):
        return [own.card for own in self.replicas if not (own.is_dead or own._is_leaving)]

    def report_load(self, num_replies):
        self.load = num_replies

    def add(self, llm, is_gated=False):
        replica = Gated(llm, f"r{next(self._names)}", is_gated)
        replica.start()
        self._cleanup.callback(replica.kill)
        self.replicas.append(replica)
        self._wait_for_links()
        return replica

    def front(self, settings=None, **options):
        fleet = Fleet(self, settings or Settings())
        fleet.start()
        self._cleanup.callback(fleet.close)
        self.fleets.append(fleet)
        server = self._cleanup.enter_context(serving(None, backend=fleet, **options))
        server.fleet = fleet
        self._wait_for_links()
        return server

    def _wait_for_links(self):
        live = [own for own in self.replicas if not own.is_dead and not own._parts.runner.error]
        wanted = {own.card.id for own in live if not own._is_leaving}
        for fleet in self.fleets:
            wait_until(lambda f=fleet: f.failure or wanted <= {p.id for p in f._members.peers})


@contextlib.contextmanager
def stable():
    with contextlib.ExitStack() as cleanup:
        yield (own := Stable(cleanup))
    own.callers.shutdown()


def outcome(server, path, body):
    """All that a client gets, but for ids, times and cache hits. Each choice's events are apart."""

    def stable_part(value):
        unstable = ("id", "item_id", "call_id", "created", "created_at")
        return {k: v for k, v in value.items() if k not in unstable and "cache" not in k}

    response = server.call(path, body)
    assert response.status == 200, response.text
    if not body.get("stream"):
        return json.loads(response.text, object_hook=stable_part)
    lines = (line[6:] for line in response.text.splitlines() if line.startswith("data: {"))
    events = [json.loads(line, object_hook=stable_part) for line in lines]
    assert not any("error" in event for event in events), events[-1]
    return sorted(events, key=lambda event: (event.get("choices") or [{}])[0].get("index", 0))
