"""Which requests hold KV, which prompt is served next, and who is preempted."""

from collections import Counter
from collections.abc import Callable, Iterator

from coordinator.scheduler.deferral import Deferral
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.order import MOST_YIELDS, rank, yielding_to
from coordinator.scheduler.request import Request
from coordinator.scheduler.restorer import Outcome, Restorer
from coordinator.scheduler.waiting import Waiting
from stages.step import BLOCK_SIZE

# A look at the cache hashes a prompt, so these keep a flood of arrivals from holding a Step up.
_MOST_LOOKUPS = 256
_MOST_NEW_FOLLOWERS = 32


class Admission:
    def __init__(
        self,
        kv: KVManager,
        restorer: Restorer,
        max_running: int,
        chunk: int,
        clock: Callable[[], float],
    ) -> None:
        self._kv, self._max_running, self._chunk, self._clock = kv, max_running, chunk, clock
        self._restorer, self.waiting = restorer, Waiting()
        self._deferral = deferral = Deferral(kv, restorer, self.waiting, chunk)
        self._defer, self._rank = deferral.defer, deferral.rank_of
        # The dicts are sets that keep their order.
        self.running: dict[Request, None] = {}  # each holds KV
        self.readers: dict[Request, None] = {}  # running, with a prompt to send
        self.ready: dict[Request, None] = {}  # running, with a sampled token to send
        self.ending: dict[Request, None] = {}  # running, and to end with its prompt, which is sent
        self.num_preemptions = 0
        self._priorities: Counter[int] = Counter()  # of those running
        self._isolated: Request | None = None
        self._spared_from: Request | None = None  # the isolated one, once the pools know of it
        self._num_lookups = 0  # since the last Step

    @property
    def is_recovering(self) -> bool:
        """Some request is still getting back what a failure or a move took."""
        return bool(self._deferral.resuming) or self._restorer.is_recovering

    def add(self, request: Request) -> None:
        """What the cache or a transfer holds is no work."""
        self._num_lookups += 1
        num_held = request.transfer.stop if request.transfer else 0
        if not num_held and self._num_lookups <= _MOST_LOOKUPS:
            num_held = self._kv.num_hits(request) * BLOCK_SIZE
        self.waiting.put(request, rank(request, request.num_unsent - num_held))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self._release(request)
        self._restorer.cancel(request)
        self._deferral.resuming.pop(request, None)
        self.waiting.remove(request)

    def interrupt(self) -> None:
        """All KV is in doubt, and no job of the store will end."""
        for request in reversed([*self.running]):
            request.is_interrupted = True
            self.send_back(request)
        self._deferral.interrupt()
        self._spared_from = None

    def take(self, outcome: Outcome) -> None:
        request = outcome.request
        if outcome.has_failed:
            self.send_back(request)
        elif request in self.running:  # its followers may have found more than it has loaded
            self._deferral.dismiss(request, request.max_length)
        else:
            self._deferral.end_search(request)

    def send_back(self, request: Request) -> None:
        self._release(request)
        self.waiting.put(request, rank(request, request.num_unsent))
        if request.is_interrupted:
            self._deferral.resuming[request] = None

    def isolate(self, request: Request | None) -> None:
        """The others cannot hold their pages meanwhile, so those are evicted last."""
        self._isolated = request
        for other in reversed([*self.running] if request else []):
            if other is not request:
                self.send_back(other)
        if request is not self._spared_from:
            self._spared_from, waiting = request, self.waiting.ranks if request else ()
            self._kv.spare(r for r in waiting if r is not request and r.started_s is not None)

    def upcoming(self) -> Iterator[Request]:
        return self.waiting.front(self._max_running - len(self.running))

    def oldest_prompt(self) -> Request | None:
        oldest = self.waiting.oldest
        for request in self.readers:
            if not request.is_held_up and (oldest is None or request.id < oldest.id):
                oldest = request
        return oldest

    def prompts(self, due: Request | None, is_overdue: bool) -> Iterator[Request]:
        """Those with tokens to send: `due`, then by rank. A new one is admitted when asked for.

        If `due` does not fit and is overdue, no other is admitted, so that room comes free for it.
        """
        readers = [r for r in self.readers if r is not due and not r.is_held_up]
        if alone := self._isolated:
            is_waiting = alone in self.waiting.ranks and not self.waiting.is_aside(alone)
            if is_waiting and not self._deferral.search(alone):
                self._deferral.resuming.pop(alone, None)
                self._admit(alone)
            yield from [request for request in self.readers if not request.is_held_up]
            return
        num_tries = 0 if self._deferral.resuming else _MOST_NEW_FOLLOWERS
        if num_tries and due and due not in self.running and not self._defer(due):
            first = self.waiting.first
            if not self._admit(due):
                num_tries *= not is_overdue
            elif first and first.priority < due.priority:  # which would only preempt it
                due.num_yields = MOST_YIELDS
        if due and due in self.running and not due.is_held_up:
            yield due
        while True:
            reader = min(readers, key=self._rank) if readers else None
            first = self.waiting.first if num_tries else None
            if first and (reader is None or self.waiting.ranks[first] < self._rank(reader)):
                if self._defer(first):
                    num_tries = 0 if first is self.waiting.first else num_tries - 1
                elif not self._admit(first):
                    num_tries = 0
                elif not first.is_held_up:
                    yield first
            elif reader:
                readers.remove(reader)
                yield reader
            else:
                return

    def begin_step(self) -> None:
        """Followers whose prefix is there go back into the line, and the interrupted go on."""
        self._num_lookups = 0
        for leader in [*self.waiting.followers]:
            self._deferral.dismiss(leader, self._kv.num_offered(leader))
        if self._deferral.resuming and not self._isolated:
            for request in self._deferral.resumable():
                self._admit(request, has_fitted=True)

    @property
    def has_urgent(self) -> bool:
        """Whether the first in line has a lower priority than one that runs."""
        first = self.waiting.first
        return bool(first and self._priorities and first.priority < max(self._priorities))

    def make_room(self) -> None:
        """Admit the urgent requests that the next Step can serve, preempting others if need be."""
        if self._isolated or self._deferral.resuming:
            return
        while self.has_urgent and (first := self.waiting.first):
            ahead = (r for r in self.readers if self._rank(r) < self.waiting.ranks[first])
            if sum(request.num_unsent for request in ahead) >= self._chunk or self._defer(first):
                return
            victims = yielding_to(first, self.running)
            if not self._kv.could_admit(first, victims, len(self.running) - len(victims)):
                return
            while not self._admit(first):
                if not victims:
                    return
                victims[-1].num_yields += 1
                self._preempt(victims.pop())

    def preempt_last(self) -> None:
        """The newest of the highest priority. One that has yielded enough counts as the lowest."""
        lowest = min(self._priorities)
        victim = max(
            self.running, key=lambda r: (r.priority if r.num_yields < MOST_YIELDS else lowest, r.id)
        )
        victim.num_yields += victim.priority > lowest
        self._preempt(victim)

    def _preempt(self, request: Request) -> None:
        """It is first in line for its priority, or new requests would take what it needs."""
        self._release(request)
        self.waiting.put(request, rank(request, 0))
        self.num_preemptions += 1

    def _admit(self, request: Request, has_fitted: bool = False) -> bool:
        """One that has run beside the others needs to leave them no room to grow."""
        num_running = len(self.running)
        room = (0, ()) if has_fitted else (num_running, self.readers)
        if num_running >= self._max_running or not self._kv.admit(request, *room):
            return False
        self._restorer.note_admitted(request)
        self.waiting.remove(request)
        self.running[request] = self.readers[request] = None
        self._priorities[request.priority] += 1
        if request.started_s is None:
            request.started_s = self._clock()
        return True

    def _release(self, request: Request) -> None:
        for requests in (self.running, self.readers, self.ready, self.ending):
            requests.pop(request, None)
        self._priorities[request.priority] -= 1
        if not self._priorities[request.priority]:
            del self._priorities[request.priority]
        self._deferral.dismiss(request, request.max_length)
        self._restorer.cancel(request)
        self._restorer.keep(request)
        self._kv.release(request)
        request.drafts, request.num_sent = [], 0
        request.generation += 1
