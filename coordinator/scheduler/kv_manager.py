"""Which KV each request uses, and what of it the prefix cache keeps.

There is a pool for each `Addressing`, and a model uses those that its states need. A request holds
one of `blocks` for every 16 tokens, `window_blocks` as `WindowManager` says, and one of `slots`, of
which `SlotManager` takes snapshots.

Blocks enter the cache when their Step has come back. A window block or a snapshot must enter as its
request moves on, which is often sooner, so it is provisional until then.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import takewhile

from coordinator.scheduler.block_pool import BlockPool, Missing
from coordinator.scheduler.request import Holding, Request
from coordinator.scheduler.slot_manager import SlotManager
from coordinator.scheduler.window_manager import WindowManager, first_in_window
from stages.step import BLOCK_SIZE, Capacity, Span, blocks_for

_UNSEALED_BLOCKS = 2  # a stream's last hints, which the stages may not have heard of


def most_hits(request: Request) -> int:
    return (request.num_unsent - 1) // BLOCK_SIZE  # the last token is always computed


class KVManager:
    def __init__(
        self,
        capacity: Capacity,
        window: int | None,
        chunk: int,
        has_cache: bool,
        lookback: int = 0,
        has_copies: bool = False,
    ) -> None:
        """Each Span brings `lookback` token ids from before its first.

        With `has_copies`, finished pages are copied off a device or a node.
        """
        self.window, self.has_cache, self._lookback = window, has_cache, lookback
        self._chunk, self._has_copies = chunk, has_copies
        self.reset(capacity)

    @property
    def pools(self) -> tuple[BlockPool, BlockPool, BlockPool]:
        return self.blocks, self.window_blocks, self.slots

    def reset(self, capacity: Capacity) -> None:
        """Forget every hold and the cache."""
        self.capacity = capacity
        self._begin(map(BlockPool, capacity))

    def doubt(self) -> None:
        """Forget every hold and every Step in flight. What was final is left as hints."""
        self._begin([pool.after_failure() for pool in self.pools])

    def _begin(self, pools: Iterable[BlockPool]) -> None:
        self.blocks, self.window_blocks, self.slots = pools
        self._windows = WindowManager(
            self.window_blocks, self.window or 0, self._chunk, self.has_cache
        )
        self.slot_manager = SlotManager(self.slots, self.has_cache, self._has_copies)
        self._promised: dict[bytes, Request] = {}  # the blocks of prompts that are being read
        self.num_sent = self.num_returned = 0  # Steps

    def note_sent(self) -> None:
        """The spans so far have left, in one Step."""
        self.num_sent = self.slot_manager.num_sent = self.num_sent + 1

    def note_returned(self) -> None:
        """The oldest Step has come back, so the entries that waited for it are final."""
        self.num_returned = self.slot_manager.num_returned = self.num_returned + 1
        self.window_blocks.confirm(self.num_returned)
        self.slots.confirm(self.num_returned)

    def scratch_span(self, count: int) -> Span:
        """Tokens of no request, for a Step that is sent at once."""
        pages = []
        for pool in self.pools:
            pages.append(pool.take() if pool.num_blocks else 0)
            pool.release(pages[-1:] if pool.num_blocks else ())
        block, window_block, slot = pages
        span = Span.into(block, count)
        return span._replace(window_blocks=[window_block] * len(span.blocks), slots=(slot, slot))

    def count_cached(self, request: Request, most: int, needs_snapshot: bool = True) -> int:
        """How many of its leading blocks it could skip: every pool must have its part."""
        if not self.has_cache or request.is_scoring:
            return 0
        return self.count_usable(request.block_keys(0, most), self.pools, needs_snapshot)

    def count_usable(
        self, keys: Iterable[bytes], pools: Sequence[Container[bytes]], needs_snapshot: bool = True
    ) -> int:
        """The same, if the pools had these keys."""
        blocks, window_blocks, slots = pools
        needs_snapshot = needs_snapshot and self.slots.num_blocks > 0
        best = run = 0  # a run of cached window blocks
        for count, key in enumerate(keys, 1):
            if key not in blocks:
                break
            run = run + 1 if not self.window or key in window_blocks else 0
            has_window = count - run <= first_in_window(count * BLOCK_SIZE, self.window)
            if has_window and (not needs_snapshot or key in slots):
                best = count
        return best

    def spare(self, requests: Iterable[Request]) -> None:
        """Until the next call or failure, what these would go on from is evicted last."""
        spared: list[list[bytes]] = [[], [], []]
        known = [pool.known_keys() for pool in self.pools]
        for request in requests:
            keys = [*request.block_keys(0, most_hits(request))]
            start = (self.count_usable(keys, known) - _UNSEALED_BLOCKS) * BLOCK_SIZE
            for own, more in zip(spared, (keys, keys[first_in_window(start, self.window) :], keys)):
                own += more
        for pool, own in zip(self.pools, spared):
            pool.spare(own)

    def count_unmoved(self, request: Request, stop: int) -> int:
        """The blocks that a transfer of so many tokens can leave out. It brings its own slot."""
        return self.count_cached(request, blocks_for(stop) - 1, needs_snapshot=False)

    def num_hits(self, request: Request) -> int:
        """The blocks that it would skip if it were admitted now."""
        return self.count_cached(request, most_hits(request))

    def find_leader(self, request: Request, least: int) -> tuple[Request, int] | None:
        """A request that will compute or load its next `least` blocks, and the tokens shared."""
        if not self._promised or request.is_scoring or request.transfer:
            return None
        first, most = self.num_hits(request) + least - 1, most_hits(request)
        keys = request.block_keys(first, most)
        if (leader := self._promised.get(next(keys, b""))) is None:
            return None
        num_more = sum(1 for _ in takewhile(lambda key: self._promised.get(key) is leader, keys))
        num_shared = (first + 1 + num_more) * BLOCK_SIZE
        num_stored = 0 if leader.held.missing else request.num_stored * BLOCK_SIZE
        is_ahead = num_shared > max(num_stored, self.num_offered(leader))
        return (leader, num_shared) if is_ahead else None

    def num_offered(self, request: Request) -> int:
        """The tokens that it has left to the cache. A snapshot is left only as it moves on."""
        return min(request.held.num_published * BLOCK_SIZE, request.num_sent - 1)

    def want_snapshot(self, request: Request, position: int) -> None:
        """Another will go on from there."""
        if self.slots.num_blocks:
            request.held.pauses = sorted({*request.held.pauses, position})

    def could_admit(self, request: Request, victims: Iterable[Request], headroom: int) -> bool:
        """Whether it might fit without these. What they share with others would not come free."""
        num_free = self.blocks.num_free + sum(len(victim.held.blocks) for victim in victims)
        return blocks_for(request.num_unsent) - self.num_hits(request) + headroom <= num_free

    def admit(self, request: Request, headroom: int, readers: Iterable[Request] = ()) -> bool:
        """Give it blocks for every token it knows, so that it cannot stall halfway.

        `headroom` blocks must stay free, or it would be preempted as soon as the others grow.
        So must the window blocks that `readers` have yet to take. What only the store or a
        transfer has is left in `held.missing`.
        """
        most = most_hits(request)
        num_hits = self.count_cached(request, most)
        if transfer := request.transfer:
            num_unmoved = self.count_unmoved(request, transfer.stop)
            if transfer.indices[0].start <= num_unmoved and num_hits < blocks_for(transfer.stop):
                num_hits = num_unmoved
            else:
                transfer = None  # the cache has changed meanwhile
        count = num_hits if transfer else max(num_hits, request.num_stored)
        start = transfer.stop if transfer else count * BLOCK_SIZE
        total, first = blocks_for(request.num_unsent), first_in_window(start, self.window)
        keys = request.keys_to(start)
        snapshot = keys[-1:] if self.slots.num_blocks and not transfer else []
        wanted = (keys, keys[first:] if self.window else [], snapshot)
        num_window = min(total - first, self._windows.most_blocks) if self.window else 0
        num_window += sum(map(self._windows.count_due, readers)) if self.window else 0
        sizes = (total + headroom, num_window + headroom, len(snapshot) + 1)
        for pool, own, size in zip(self.pools, wanted, sizes):
            if not pool.has_room((hits := pool.cached(own)).values(), size - len(hits)):
                return False

        blocks, missing = self.blocks.hold_keys(keys, total)
        held = request.held = Holding(blocks, num_published=num_hits)
        lacking = [missing, [], []]
        if self.window:
            num_own = blocks_for(start) - first
            held.window_blocks, lacking[1] = self.window_blocks.hold_keys(wanted[1], num_own, first)
            held.first_window, held.num_window_published = first, max(first, count)
        if self.slots.num_blocks:
            lacking[2] = self.slot_manager.admit(held, snapshot)
            if transfer and held.slot is not None:
                lacking[2] = [Missing(keys[-1], held.slot, False)]
            num_shared = len(self.blocks.find(request.block_keys(0, most)))
            self.slot_manager.plan_pauses(request, start, num_shared, transfer is not None)
        held.missing = lacking if any(lacking) else ()
        if self.has_cache:
            held.promised = [*request.block_keys(num_hits, most)]
            self._promised.update(dict.fromkeys(held.promised, request))
        request.num_sent, request.num_stored = start, 0
        request.transfer = transfer if held.missing else None
        return True

    def longest_span(self, request: Request) -> int:
        """Its unsent tokens, up to where a snapshot is due."""
        if request.held.slot is None:
            return request.num_unsent
        return self.slot_manager.longest_span(request)

    def extend(self, request: Request, stop: int) -> bool:
        """Make room for its next span, which ends before `stop`, if there is any."""
        held, count = request.held, blocks_for(stop)
        if self.window:
            self._windows.slide(request, self._awaited_step())
            if not self.window_blocks.grow(held.window_blocks, count):
                return False
        return len(held.blocks) >= count or self.blocks.grow(held.blocks, count)

    def span(self, request: Request, token_ids: Sequence[int]) -> Span:
        held, start = request.held, request.num_sent
        stop, slots = start + len(token_ids), (0, 0)
        count = (stop - 1) // BLOCK_SIZE + 1
        if held.slot is not None:
            slots = self.slot_manager.advance(request, stop, self._awaited_step())
        window = held.window_blocks[:count] if self.window else ()
        earlier = request.tokens(max(0, start - self._lookback), start) if self._lookback else ()
        blocks = held.blocks[:count]
        fields = (token_ids, start, blocks, request.rope_variant, window, slots, earlier)
        return tuple.__new__(Span, fields)  # Span() is slower

    def publish(self, request: Request, num_full: int) -> None:
        """Offer the cache its leading blocks, whose positions are all computed and final."""
        held = request.held
        if self.has_cache and held.num_published < num_full:
            if self.window:
                self._windows.publish(request, num_full)
            for key in request.block_keys(held.num_published, num_full):
                self.blocks.publish(held.blocks[held.num_published], key)
                held.num_published += 1
                if held.promised and key == held.promised[-1]:
                    self._end_promise(request)

    def release(self, request: Request) -> None:
        self._end_promise(request)
        held, request.held = request.held, Holding()
        for pool, missing in zip(self.pools, held.missing):
            for own in missing:
                pool.give_hint_back(own)
        self.blocks.release(held.blocks)
        self._windows.release(held)
        self.slot_manager.release(request, held)

    def _end_promise(self, request: Request) -> None:
        keys, request.held.promised = request.held.promised, []
        for key in keys:
            if self._promised.get(key) is request:
                del self._promised[key]

    def _awaited_step(self) -> int | None:
        """All that has been sent is computed once this Step is back. None if it is back already."""
        return self.num_sent if self.num_sent > self.num_returned else None
