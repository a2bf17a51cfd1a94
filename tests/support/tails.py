"""Checks that, with no fault in the stores, a recovery or a restart reads only a short tail again.

A request's tokens are safe once a Step has come back that left after their own had.
"""

from dataclasses import dataclass
from unittest.mock import patch

from coordinator.scheduler import slot_manager
from coordinator.scheduler.kv_manager import most_hits
from coordinator.scheduler.window_manager import first_in_window
from stages.step import BLOCK_SIZE

_STRIDE = 2 * BLOCK_SIZE


def with_short_strides():
    """So that short sequences have every kind of snapshot."""
    return patch.multiple(slot_manager, _PROMPT_STRIDE=_STRIDE, _LASTING_STRIDE=_STRIDE)


@dataclass(eq=False)
class _Run:
    """From one admission on."""

    start: int
    is_handed: bool
    epoch: int
    num_losses: int
    rope_variant: int
    num_returned: int = 0
    num_safe: int = 0
    is_cramped: bool = False  # there may have been no slot for a snapshot


@dataclass
class _Promise:
    least: int
    name: str
    num_losses: int


class Tails:
    def __init__(self, core, world):
        self._core, self._world, self._kv = core, world, core.scheduler.kv
        self._runs, self._promises, self._sent, self._evicted = {}, {}, {}, set()
        self._finished = []
        world.on_send = self._send
        _wrap(core, "record", self._record)
        _wrap(core.scheduler, "restart", self._restart)
        _wrap(core.scheduler._admission, "_preempt", self._preempt)
        _wrap(self._kv, "admit", self._admit)
        _wrap(self._kv, "span", self._span)
        _wrap(self._kv, "release", self._release)
        _wrap(self._kv, "reset", self._reset)
        self._watch_pools()

    def expect(self, request, least, name, run=None):
        """Its next span must start there or later."""
        num_losses = run.num_losses if run else len(self._world.stores.losses)
        self._promises[request] = _Promise(least, name, num_losses)

    def on_disk(self):
        """The requests that have finished, and the least hit for their next turns."""
        runs = [(r, run) for r, run in self._finished if run.epoch == self._core.epoch]
        # A last token that crosses the RoPE switch leaves no KV that a longer sequence can use.
        runs = [(r, run) for r, run in runs if run.rope_variant == r.rope_variant]
        found = [(r, self._least(r, run, len(r.token_ids) - 1)) for r, run in runs]
        return [(request, least) for request, least in found if least >= _STRIDE]

    def _least(self, request, run, num_safe):
        """Or 0, if a small pool has evicted what that would need."""
        kv, least = self._kv, num_safe // BLOCK_SIZE * BLOCK_SIZE
        if kv.slots.num_blocks:
            least = (num_safe - 1) // _STRIDE * _STRIDE
            least = max(least, run.start * (num_safe > 0))
        if run.is_handed and least <= run.start and (kv.window or kv.slots.num_blocks):
            return 0  # a transfer has only the state at its end
        keys = [*request.block_keys(0, least // BLOCK_SIZE)]
        needed = (keys, keys[first_in_window(least, kv.window) :], keys[-1:])
        is_evicted = any((i, key) in self._evicted for i, own in enumerate(needed) for key in own)
        return 0 if is_evicted or run.is_cramped else least

    def _watch_pools(self):
        for index, pool in enumerate(self._kv.pools):

            def take(take, index=index, pool=pool):
                block = None if pool.num_empty else pool._next_evicted()
                if block in pool._spared and pool._spared.issuperset(pool._idle):
                    self._excuse(pool._hinted.get(block) or pool.key_of(block))
                if block in pool._key_of and (index or block in pool.unsealed):
                    self._evicted.add((index, pool.key_of(block)))
                return take()

            _wrap(pool, "take", take)

    def _excuse(self, key):
        """One that runs alone needs a page, and the pool has none but those of the others."""
        for request in [*self._promises]:
            if key in request.block_keys(0, most_hits(request)):
                del self._promises[request]

    def _admit(self, admit, request, *arguments):
        is_handed, losses = request.transfer is not None, self._world.stores.losses
        if request.num_broken_jobs >= 3:  # the store may be what causes the failures
            self._promises.pop(request, None)
        if not request.is_interrupted and self._kv.num_hits(request) == most_hits(request) - 1:
            self._promises.pop(request, None)  # a disk is not asked for one block
        if is_admitted := admit(request, *arguments):
            facts = (self._core.epoch, len(losses), request.rope_variant)
            self._runs[request] = _Run(request.num_sent, is_handed, *facts)
        elif self._kv.window:  # its window may need more room than it did
            self._promises.pop(request, None)
        return is_admitted

    def _span(self, span, request, token_ids):
        slots = self._kv.slots
        self._runs[request].is_cramped |= slots.num_blocks > 0 and not slots.num_free
        return span(request, token_ids)

    def _release(self, release, request):
        if (run := self._runs.pop(request, None)) and request.finish_reason in ("stop", "length"):
            self._finished += [(request, run)] * (not request.is_for_kv)
        release(request)

    def _preempt(self, preempt, request):
        self._promises.pop(request, None)
        preempt(request)

    def _reset(self, reset, capacity):
        if capacity < self._kv.capacity:
            self._promises.clear()
        reset(capacity)
        self._watch_pools()

    def _send(self, step):
        if step.sequence and (step.spans or step.store_ops):
            self._sent[step.epoch, step.sequence] = [
                (r, r.num_returned) for r in self._runs.values()
            ]
        if step.spans and self._core.scheduler.flights:
            for request, _, start, _, _ in self._core.scheduler.flights[-1].shares:
                if promise := self._promises.pop(request, None):
                    self._check(promise, start)

    def _check(self, promise, start):
        losses = self._world.stores.losses[promise.num_losses :]
        if losses in ([], [True]):
            assert start >= promise.least, (start, promise)
            self._world.mishaps[
                f"short tail after {'a lost node' if losses else promise.name}"
            ] += 1

    def _record(self, record, step):
        flights = self._core.scheduler.flights
        flight = flights[0] if flights else None
        shares = [own for own in flight.shares if own[0].generation == own[1]] if flight else ()
        record(step)
        for run, num_returned in self._sent.pop((step.epoch, step.sequence), ()):
            run.num_safe = num_returned if run.epoch == self._core.epoch else run.num_safe
        for request, _, _, stop, _ in shares if not flights or flights[0] is not flight else ():
            if run := self._runs.get(request):
                run.num_returned = min(stop, request.num_sent)
        self._world.is_ripe = any(run.num_safe > _STRIDE for run in self._runs.values())

    def _restart(self, restart):
        kv, is_in_place = self._kv, self._world.stores.weather.is_in_place
        has_snapshots = is_in_place or kv._has_copies or not kv.slots.num_blocks
        for request, run in self._runs.items() if kv.has_cache and has_snapshots else ():
            if (least := self._least(request, run, run.num_safe)) and not request.is_scoring:
                where = "a prompt" if run.num_safe < request.num_prompt else "a reply"
                self.expect(request, least, f"a failure in {where}", run)
        restart()
        self._watch_pools()


def _wrap(owner, name, wrapper):
    """The wrapper gets the method first."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: wrapper(method, *arguments))
