"""Carries out a Step's store operations. Whatever could wait for a store runs on other threads."""

import hashlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

import numpy as np

from stages.step import Addressing
from stages.store.background import Background
from stages.store.fetching import Fetch, Piece, Stores
from stages.store.holders import Holder, Later, as_rows
from stages.store.messages import Entries, Job, Progress, Route, Shipment, StoreOps
from stages.store.query import Store
from stages.store.shelf import Column, Layout
from stages.store.staging import Staging

_MOST_BATCHES = 4  # of pages, that all loads together may hold at a time
_MOST_COPIES = 8  # that are on their way from a device; more are dropped

Dial = Callable[[Sequence[Route]], Sequence[Store]]  # gives the staging area of each


def model_folder(model: str, kernels: str) -> str:
    return hashlib.sha256(f"{model} {kernels}".encode()).hexdigest()[:32]


class StageStore:
    def __init__(self, holder: Holder, start: Callable[[str], Background] = Background) -> None:
        self.holder, self.stores = holder, Stores()
        self._loader, self._sealer, self._noter = map(start, ("loader", "sealer", "noter"))
        self._shipper, self.staging = start("shipper"), Staging(holder, 0)
        self.dial: Dial = lambda routes: [route.address for route in routes]  # within one process
        self._fetches: dict[int, Fetch] = {}
        self._pending: dict[int, Future[list[Piece]]] = {}
        self._ended: dict[int, bool] = {}  # with whether it went well

    def join(self, stores: Sequence[Store], model: str, takes_notes: bool) -> None:
        """Any thread may. See `Stores`."""
        own = model_folder(model, self.holder.shelf.layout.kind)
        self.stores = Stores(stores, own, takes_notes and bool(stores))

    def open_staging(self, max_blocks: int) -> Staging:
        """An empty one, in place of the last."""
        self.staging.close()
        self.staging = Staging(self.holder, max_blocks)
        return self.staging

    def begin_epoch(self) -> None:
        self._fetches, self._pending, self._ended = {}, {}, {}

    def run(self, ops: StoreOps) -> StoreOps:
        for entries in ops.passing:
            self._seal(entries, is_copied=False)
        for entries in ops.seals:
            self._note(entries, self._seal(entries, is_copied=True), is_kept=False)
        for entries in ops.keeps:  # blocks were copied as they came
            is_copied = entries.pool != Addressing.BLOCKS
            self._note(entries, self._seal(entries, True) if is_copied else None, is_kept=True)
        if ops.staged:
            self.staging.keep(*ops.staged)
        if ops.progress is None:
            return ops
        self._fetches |= {job.number: self._fetch(job) for job in ops.jobs}
        self._advance([progress.number for progress in ops.progress], ops.patience_s)
        return ops._replace(progress=[*map(self._joined, ops.progress)])

    def exchange(self, ops: StoreOps, pages: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """The pages that the Step goes on with: less those written here, and with those read."""
        left = dict(pages)
        for state, pool, _, _ in self.holder.shelf.layout.columns:
            if ops.writes and ops.writes[pool]:
                self.holder.pages[state].write(ops.writes[pool], left.pop(state))
            if ops.reads and ops.reads[pool]:
                left[state] = self.holder.pages[state].read(ops.reads[pool])
        return left

    def ship(self, ops: StoreOps) -> None:
        """After the Step's tokens. Each state's pages go to the decode stage that has it."""
        start = 0
        for route, store in zip(ops.routes, self.dial(ops.routes)):
            for shipment in ops.shipments:
                self._ship(shipment, range(start, route.stop_state), store)
            start = route.stop_state

    def flush(self, timeout_s: float) -> None:
        """Wait until the node's store has heard of all that was sealed."""
        if self.stores.takes_notes:
            wait([self._sealer.submit(lambda: None)], timeout_s)
            wait([self._noter.submit(lambda: None)], timeout_s)

    def close(self) -> None:
        self.stores = Stores()
        self.staging.close()
        for background in (self._loader, self._sealer, self._noter, self._shipper):
            background.close()

    def _fetch(self, job: Job) -> Fetch:
        stores = self.stores if job.transfer is None else Stores([self.staging])
        return Fetch(job, self.holder, stores)

    def _ship(self, shipment: Shipment, states: range, store: Store) -> None:
        transfer, first, total, (pool, pages, keys) = shipment
        own = [column.state for column in self.holder.shelf.columns[pool] if column.state in states]
        if rows := [as_rows(self.holder.pages[state].read(pages)) for state in own]:
            columns = (Column(state, pool, total, r.shape[1]) for state, r in zip(own, rows))
            layout = Layout("exported", tuple(columns), transfer)
            entries = Entries(pool, [*range(first, first + len(keys))], keys)
            self._shipper.submit(partial(store.put, layout, entries, rows))

    def _seal(self, entries: Entries, is_copied: bool) -> Later | None:
        if not self.holder.shelf.columns[entries.pool]:
            return None
        return self.holder.seal(entries, is_copied and self._sealer.num_waiting < _MOST_COPIES)

    def _note(self, entries: Entries, later: Later | None, is_kept: bool) -> None:
        """After any copies before it. A slow store must not hold those up."""
        stores, shelf = self.stores, self.holder.shelf
        is_noted = stores.takes_notes and shelf.num_rows[entries.pool] > 0

        def finish() -> None:
            if later:
                later()
            if is_noted:
                note = partial(stores.each[0].note, shelf.layout, stores.model, entries, is_kept)
                self._noter.submit(note)

        if later or is_noted:
            self._sealer.submit(finish)

    def _advance(self, wanted: Sequence[int], patience_s: float) -> None:
        self._fetches = {number: self._fetches[number] for number in wanted}
        self._pending = {n: future for n, future in self._pending.items() if n in self._fetches}
        self._ended = {n: is_well for n, is_well in self._ended.items() if n in self._fetches}
        deadline_s = time.monotonic() + patience_s
        while self._submit():
            left_s = max(0, deadline_s - time.monotonic())
            done, _ = wait(self._pending.values(), left_s, FIRST_COMPLETED)
            pieces = []
            for number in [n for n, future in self._pending.items() if future in done]:
                future = self._pending.pop(number)
                if is_well := not future.exception():
                    pieces += future.result()
                if self._fetches[number].is_over or not is_well:
                    self._ended[number] = is_well
            self._submit()
            for piece in pieces:
                self.holder.write(*piece)
            if not (done and left_s):
                return

    def _submit(self) -> bool:
        """Whether any job is under way."""
        num_batches = 0.0
        for number, fetch in self._fetches.items():
            if number not in self._ended:
                num_batches += fetch.batch_share
                has_room = num_batches <= _MOST_BATCHES or not fetch.is_load
                if has_room and number not in self._pending:
                    self._pending[number] = self._loader.submit(fetch.advance)
        return bool(self._pending)

    def _joined(self, progress: Progress) -> Progress:
        """With this stage's part."""
        if not (progress.is_done and progress.number in self._ended):
            return Progress(progress.number, is_done=False)
        fetch = self._fetches[progress.number]
        found = [own & self._ended[progress.number] for own in fetch.found]
        for own, earlier in zip(found, progress.found or ()):
            own &= np.frombuffer(earlier, bool)
        flags = [own.tobytes() for own in found]
        return Progress(progress.number, True, flags, int(max(progress.tier, fetch.tier)))
