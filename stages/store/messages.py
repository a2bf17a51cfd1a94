"""What a Step asks of the KV store. Wherever there are three of a thing, they are by pool."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple


class Tier(IntEnum):
    """Where pages were found, from the nearest."""

    POOL = 0  # the prefix cache
    MEMORY = 1  # the node's, after a failure or a move
    DISK = 2
    NETWORK = 3  # another node's memory or disk


class Entries(NamedTuple):
    """Pages of one pool, and the key of what each holds."""

    pool: int
    pages: Sequence[int]
    keys: Sequence[bytes]  # of 16 bytes


class Job(NamedTuple):
    """A search for pages, or with `targets` a load of them. It takes several Steps.

    In a search, each pool's keys are those of consecutive blocks, and all end at the same one.
    """

    number: int
    keys: Sequence[Sequence[bytes]]
    hints: Sequence[Sequence[int | None]]  # where each was before a failure, if it has stayed
    targets: Sequence[Sequence[int]] | None = None
    limit_s: float = 0.0  # after so long with the stores, the rest counts as missing
    transfer: int | None = None  # it looks in the staging area, for that transfer's pages


class Progress(NamedTuple):
    """Of a job, on all the stages so far."""

    number: int
    is_done: bool = True
    found: Sequence[bytes] | None = None  # a flag for each key; None is all
    tier: int = Tier.MEMORY  # the farthest that was needed


class Route(NamedTuple):
    """Where a decode stage takes in KV. Routes come in the order of the stages."""

    stop_state: int  # the one after its last
    address: Any  # its staging area, or the `Endpoint` of that
    attempt: int = 0  # when it rises, whatever is still queued for the address is dropped


class Shipment(NamedTuple):
    """Consecutive pages of a transfer, which the Step's tokens complete."""

    transfer: int
    first: int  # where they begin among the transfer's pages in their pool
    total: int  # how many those are
    entries: Entries


class StoreOps(NamedTuple):
    """All but shipments come before the Step's tokens. A page that is named here is final."""

    seals: Sequence[Entries] = ()  # new in the prefix cache
    passing: Sequence[Entries] = ()  # likewise, but soon to be replaced, and so not worth a copy
    keeps: Sequence[Entries] = ()  # what the disk should have, from the most wanted
    jobs: Sequence[Job] = ()  # new ones
    # Of all that are still wanted, in a Step with no tokens. Only such a Step fills any page, so
    # the pages of a job that is given up are free at once.
    progress: Sequence[Progress] | None = None
    patience_s: float = 0.0  # how long a stage may wait for them
    shipments: Sequence[Shipment] = ()  # along the routes
    routes: Sequence[Route] = ()
    staged: tuple[int, Sequence[int]] | None = None  # the newest transfer, and those still wanted
    writes: Sequence[Sequence[int]] = ()  # pages to fill from the Step's own
    reads: Sequence[Sequence[int]] = ()  # and to copy into them
