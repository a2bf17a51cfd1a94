"""A Step as a message: a msgpack header and raw array frames, never a pickle."""

from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from stages.step import Fault, LogitsEdit, Pick, Sample, Span, Step, Timing, block_table
from stages.store.messages import Entries, Job, Progress, Route, Shipment, StoreOps

_HIDDEN = -1  # among the arrays, which are otherwise numbered by state


def pack(step: Step) -> list:
    arrays = dict(step.pages)
    if step.hidden is not None:
        arrays[_HIDDEN] = np.asarray(step.hidden)
    layouts = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
    fields = (step.spans, step.picks, layouts, step.samples, step.timings, step.fault)
    extras = (step.store_ops, step.is_trial, step.is_guessed, step.recalls)
    header = msgpack.packb((step.epoch, step.sequence, *fields, extras), default=memoryview)
    return [header, *map(np.ascontiguousarray, arrays.values())]


def unpack(header: bytes, next_frame: Callable[[], Any]) -> Step:
    fields = msgpack.unpackb(header, use_list=False)
    epoch, sequence, spans, picks, layouts, samples, timings, fault, extras = fields
    store_ops, is_trial, is_guessed, recalls = extras
    arrays = {
        key: np.frombuffer(next_frame(), dtype).reshape(shape) for key, dtype, shape in layouts
    }
    return Step(
        epoch,
        sequence,
        spans=[_span(*span) for span in spans],
        picks=[
            Pick._make(p if p[-1] is None else (*p[:-1], LogitsEdit._make(p[-1]))) for p in picks
        ],
        hidden=arrays.pop(_HIDDEN, None),
        samples=_each_as(Sample, samples),
        timings=_each_as(Timing, timings),
        fault=fault and Fault._make(fault),
        pages=arrays,
        store_ops=store_ops and _store_ops(*store_ops),
        is_trial=is_trial,
        is_guessed=is_guessed,
        recalls=recalls,
    )


def _span(ids: Any, start: int, blocks: Any, variant: int, window: Any, *rest: Any) -> Span:
    fields = (ids, start, block_table(blocks), variant, window and block_table(window), *rest)
    return tuple.__new__(Span, fields)


def _store_ops(*fields: Any) -> StoreOps:
    seals, passing, keeps, jobs, progress, patience_s, shipments, routes, *rest = fields
    entries = (_each_as(Entries, own) for own in (seals, passing, keeps))
    polled = (_each_as(Job, jobs), progress and _each_as(Progress, progress), patience_s)
    shipments = [Shipment._make((*own[:-1], Entries._make(own[-1]))) for own in shipments]
    return StoreOps._make((*entries, *polled, shipments, _each_as(Route, routes), *rest))


def _each_as(kind: type, items: Sequence[tuple]) -> list:
    """As `kind._make`, with no Python frame for each item."""
    new: Any = tuple.__new__
    return [new(kind, item) for item in items]
