"""Decides what the stages look for in the KV store, what they load, and what they seal.

A request that may have more there than in the cache leaves the line for a search. It is then
admitted as if that were a hit, and held up until the stages have filled its pages. A transfer
from the prefill side is searched for and loaded in the same way, from the staging areas.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count, islice
from typing import NamedTuple

from coordinator.scheduler.block_pool import BlockPool
from coordinator.scheduler.kv_manager import KVManager, most_hits
from coordinator.scheduler.request import Hit, Request, Transfer
from coordinator.scheduler.window_manager import first_in_window
from stages.step import BLOCK_SIZE, blocks_for
from stages.store.messages import Entries, Job, Progress, StoreOps, Tier

_MOST_LOADS = 2  # after one that failed, a second search finds an earlier place
_MOST_BREAKS = 3  # failures during one request's jobs, which may be what causes them
_LEAST_BLOCKS = 2  # for which a disk is worth a trip round the ring
_MOST_SEALS = 256  # of each pool in one Step, which waits while they are hashed
_GRACE_S = 5.0  # the stores get this, and the time that computing the tokens would take
_IDLE_PATIENCE_S, _NEW_PATIENCE_S = 0.01, 0.001
_KEPT_WINDOW_MARGIN = 4  # blocks, since a hit ends at a snapshot a little before the end


class Outcome(NamedTuple):
    request: Request
    has_failed: bool  # a load has, so the request must be admitted anew


class Restorer:
    def __init__(self, kv: KVManager, has_disk: bool, cost: Callable[[int, int], float]) -> None:
        """`cost` gives the seconds for so many tokens from a position."""
        self._kv, self.has_disk, self._cost = kv, has_disk, cost
        self.hit_tokens = [0] * len(Tier)
        self._numbers = count()
        self.jobs: dict[Request, Job] = {}  # under way
        self._unsent: list[Job] = []
        self._kept: list[list[bytes]] = []
        self._owes_seals = False  # for pages that an interrupted request has taken back
        self._num_polls_sent = self._num_polls_returned = 0
        self._sealed_by = (0, 0)  # the last of those left within so many Steps, and so many polls

    def interrupt(self) -> None:
        """No job will end."""
        for request in self.jobs:
            request.num_broken_jobs += 1
        self.jobs, self._unsent = {}, []
        self._owes_seals, self._sealed_by = False, (0, 0)
        self._num_polls_sent = self._num_polls_returned = 0

    @property
    def is_recovering(self) -> bool:
        """Until loaded pages are sealed, only the store that they came from has them safe."""
        num_steps, num_polls = self._sealed_by
        is_sealing = self._kv.num_returned < num_steps or self._num_polls_returned < num_polls
        return self._owes_seals or is_sealing or any(own.is_interrupted for own in self.jobs)

    @property
    def has_news(self) -> bool:
        """For `take_seals`."""
        kv = self._kv
        unsealed = kv.blocks.unsealed or kv.window_blocks.unsealed or kv.slots.unsealed
        return bool(unsealed or self._kept or self._owes_seals)

    def wants_search(self, request: Request) -> bool:
        kv = self._kv
        has_hints = bool(kv.blocks.hints or kv.slots.hints)
        if not (self.has_disk or request.is_interrupted or has_hints) or not kv.has_cache:
            return False
        is_spent = request.has_searched or request.num_failed_loads >= _MOST_LOADS
        is_spent |= request.num_broken_jobs >= _MOST_BREAKS
        if request.is_scoring or request.transfer or is_spent:
            return False
        keys = [*request.block_keys(kv.num_hits(request), most_hits(request))]
        is_paused = len(request.token_ids) > request.num_prompt  # as when another replica began it
        if request.is_interrupted or (self.has_disk and (is_paused or len(keys) >= _LEAST_BLOCKS)):
            return bool(keys)
        return any(key in kv.blocks.hints or key in kv.slots.hints for key in keys)

    def search(self, request: Request) -> None:
        kv, keys = self._kv, [*request.block_keys(0, most_hits(request))]
        num_hits = kv.num_hits(request)
        wanted = (
            keys[len(kv.blocks.find(keys)) :],
            keys[first_in_window(num_hits * BLOCK_SIZE, kv.window) :] if kv.window else [],
            keys[num_hits:] if kv.slots.num_blocks else [],
        )
        hints = [[pool.hints.get(key) for key in own] for pool, own in zip(kv.pools, wanted)]
        request.has_searched = True
        self._start(request, wanted, hints, None, _GRACE_S)

    def search_staged(self, request: Request, transfer: Transfer) -> None:
        """For a request that the scheduler has yet to get. Its transfer may then have arrived."""
        keys = request.keys_to(transfer.stop)
        wanted = [keys[own.start : own.stop] for own in transfer.indices]
        hints: list[list[int | None]] = [[None] * len(own) for own in wanted]
        request.transfer = transfer
        self._start(request, wanted, hints, None, _GRACE_S)

    def note_admitted(self, request: Request) -> None:
        request.has_searched = False
        if not (missing := request.held.missing):
            self._note_hit(request, Tier.POOL)
            return
        keys = [[own.key for own in pool] for pool in missing]
        hints = [[own.block if own.is_hinted else None for own in pool] for pool in missing]
        targets = [[own.block for own in pool] for pool in missing]
        start = request.held.num_published * BLOCK_SIZE
        limit_s = _GRACE_S + self._cost(request.num_sent - start, start)
        self._start(request, keys, hints, targets, limit_s)

    def cancel(self, request: Request) -> None:
        self.jobs.pop(request, None)

    def keep(self, request: Request) -> None:
        """Have the disk hold what a hit on all of it would need."""
        if self.has_disk and (num_blocks := request.held.num_published):
            self._kept.append([*request.block_keys(0, num_blocks)])

    def take_seals(self) -> StoreOps:
        """For the very next Step, which must be planned already, since that may evict entries."""
        seals: list[Entries] = []
        passing: list[Entries] = []
        is_sealed = True
        for index, pool in enumerate(self._kv.pools):
            if unsealed := pool.unsealed:
                new = [(block, unsealed.pop(block)) for block in [*islice(unsealed, _MOST_SEALS)]]
                seals += _entries(index, pool, [block for block, lasts in new if lasts])
                passing += _entries(index, pool, [block for block, lasts in new if not lasts])
                is_sealed &= not unsealed
        if self._owes_seals and is_sealed:
            self._owes_seals, self._sealed_by = False, (self._kv.num_sent, self._num_polls_sent)
        if not (self._kept and is_sealed):
            return StoreOps(seals, passing)
        kept, self._kept = self._kept, []
        return StoreOps(seals, passing, [own for keys in kept for own in self._keeps(keys)])

    def take_poll(self, is_idle: bool) -> StoreOps:
        """For a Step with no tokens."""
        self._num_polls_sent += 1
        numbers = {job.number: None for job in self.jobs.values()}
        new, self._unsent = [job for job in self._unsent if job.number in numbers], []
        patience_s = _IDLE_PATIENCE_S if is_idle else _NEW_PATIENCE_S * bool(new)
        progress = [*map(Progress, numbers)]
        return self.take_seals()._replace(jobs=new, progress=progress, patience_s=patience_s)

    def record(self, progress: Sequence[Progress]) -> Iterator[Outcome]:
        """The jobs that a poll has ended. Each must be seen to before the next is taken."""
        self._num_polls_returned += 1
        requests = {job.number: request for request, job in self.jobs.items()}
        for number, is_done, found, tier in progress:
            request = requests.get(number)
            if is_done and request in self.jobs and self.jobs[request].number == number:
                assert found is not None
                job = self.jobs.pop(request)
                if job.targets is None and request.transfer:
                    request.transfer.has_arrived = all(map(all, found))
                elif job.targets is None:
                    self._end_search(request, job, found)
                    yield Outcome(request, has_failed=False)
                else:
                    yield Outcome(request, not self._end_load(request, found, Tier(tier)))

    def _start(
        self,
        request: Request,
        keys: Sequence[Sequence[bytes]],
        hints: Sequence[Sequence[int | None]],
        targets: Sequence[Sequence[int]] | None,
        limit_s: float,
    ) -> None:
        transfer = request.transfer.number if request.transfer else None
        job = self.jobs[request] = Job(next(self._numbers), keys, hints, targets, limit_s, transfer)
        self._unsent.append(job)

    def _end_search(self, request: Request, job: Job, found: Sequence[bytes]) -> None:
        keys, each = [*request.block_keys(0, most_hits(request))], zip(job.keys, found)
        pools = [{*compress(*own), *pool.cached(keys)} for own, pool in zip(each, self._kv.pools)]
        request.num_stored = self._kv.count_usable(keys, pools)

    def _end_load(self, request: Request, found: Sequence[bytes], tier: Tier) -> bool:
        held, transfer = request.held, request.transfer
        if transfer:  # it counts as computed here, and is cached with its first Step
            request.transfer, held.missing, tier = None, (), Tier.POOL
        for pool, missing, flags in zip(self._kv.pools, held.missing, found):
            for own in compress(missing, flags):
                pool.publish(own.block, own.key)
        held.missing = ()
        if not all(map(all, found)):
            request.num_failed_loads += 1
            return False
        self._note_hit(request, tier, transfer)
        return True

    def _note_hit(self, request: Request, tier: Tier, transfer: Transfer | None = None) -> None:
        """It goes on from where it was admitted. A transfer is a hit where the prefill side's was.

        But not after it has yielded there, since that side then finds the request's own tokens.
        """
        held = request.held
        num_cached = held.num_published * BLOCK_SIZE
        if tier is not Tier.POOL:
            self._kv.publish(request, request.num_sent // BLOCK_SIZE)
        hit = Hit(held.num_published * BLOCK_SIZE, num_cached, tier)
        if transfer and transfer.hit.num_tokens > num_cached and not request.num_yields:
            hit = transfer.hit._replace(num_pooled=max(num_cached, transfer.hit.num_pooled))
        self.hit_tokens[Tier.POOL] += hit.num_pooled
        self.hit_tokens[hit.tier] += hit.num_tokens - hit.num_pooled
        if request.num_cached is None:
            request.num_cached = hit.num_tokens
            if request.export:
                request.export.transfer.hit = hit
        self._owes_seals |= request.is_interrupted and held.num_published > 0
        request.num_failed_loads, request.num_broken_jobs, request.is_interrupted = 0, 0, False

    def _keeps(self, keys: list[bytes]) -> Iterator[Entries]:
        kv = self._kv
        num_window = blocks_for(kv.window or 0) + _KEPT_WINDOW_MARGIN
        for index, (pool, own) in enumerate(zip(kv.pools, (keys, keys[-num_window:], keys))):
            yield from _entries(index, pool, [*pool.cached(own).values()])


def _entries(index: int, pool: BlockPool, blocks: list[int]) -> list[Entries]:
    return [Entries(index, blocks, [*map(pool.key_of, blocks)])] if blocks else []
