"""What a Step does with KV besides computing it: control operations, shipments and padding."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from coordinator.scheduler.scheduler import Work
from stages.step import BLOCK_SIZE, Capacity, Span, Step, blocks_for
from stages.store.messages import Entries, Shipment, StoreOps


@dataclass(eq=False)
class ControlOp:
    """A Step with store operations and no tokens. It is sent only in the epoch that it names."""

    epoch: int
    store_ops: StoreOps
    pages: Mapping[Any, Any] = field(default_factory=dict)
    has_ended: bool = False
    answer: Step | None = None  # as it came back, or None if its epoch ended first

    def end(self, answer: Step | None) -> "ControlOp":
        self.has_ended, self.answer, self.pages = True, answer, {}
        return self


def shipments_of(work: Work) -> Iterator[Shipment]:
    """The pages that this work completes, for the requests that are read for another pipeline."""
    for span, (request, _, _, end, _) in zip(work.spans, work.shares):
        if export := request.export:
            transfer, done = export.transfer, export.next_block
            is_last = end == transfer.stop
            export.next_block = stop = max(done, blocks_for(end) if is_last else end // BLOCK_SIZE)
            keys = request.keys_to(min(end, stop * BLOCK_SIZE), done)
            for pool, indices in enumerate(transfer.indices):
                if (first := max(done, indices.start)) < min(stop, indices.stop):
                    tables = (span.blocks[first:stop], span.window_blocks[first:stop])
                    pages = [*(*tables, span.slots[1:])[pool]]
                    entries = Entries(pool, pages, keys[first - done :])
                    yield Shipment(transfer.number, first - indices.start, len(indices), entries)


def padded(spans: list[Span], num_rows: int, capacity: Capacity) -> list[Span]:
    """The padding writes to one more page, which lies past each pool."""
    if not (missing := num_rows - sum(len(span.token_ids) for span in spans)):
        return spans
    padding = Span.into(capacity.num_blocks, missing)
    window_blocks = [capacity.num_window_blocks] * len(padding.blocks)
    slots = (capacity.num_slots, capacity.num_slots)
    return [*spans, padding._replace(window_blocks=window_blocks, slots=slots)]
