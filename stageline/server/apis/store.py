"""What recent responses left behind, for later requests to refer to. It is in memory only."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from stageline.server.body import MAX_BODY_BYTES

MAX_STORED_BYTES = 128 << 20
_ENTRY_BYTES = 256  # what Python needs beside an entry's data


class Keeping(Protocol):
    """A `Store`, or those of a fleet's replicas. Entries are by id, apart for each salt."""

    async def put(self, salt: str, entries: Mapping[str, bytes]) -> None: ...

    async def get(self, salt: str, ids: Iterable[str]) -> dict[str, bytes]:
        """Those that are there. It may stop once they are more than a body may refer to."""


class Store:
    """The key that holds most gives up what it used longest ago. Only the event loop calls it."""

    def __init__(self) -> None:
        self._entries: dict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)  # by salt
        self._num_bytes: Counter[str] = Counter()

    async def put(self, salt: str, entries: Mapping[str, bytes]) -> None:
        for own_id, data in entries.items():
            if own_id not in self._entries[salt]:  # an id's data never changes
                self._entries[salt][own_id] = data
                self._num_bytes[salt] += len(data) + _ENTRY_BYTES
            while self._num_bytes.total() > MAX_STORED_BYTES:
                self._drop(self._num_bytes.most_common(1)[0][0])

    async def get(self, salt: str, ids: Iterable[str]) -> dict[str, bytes]:
        entries, found, num_bytes = self._entries[salt], {}, 0
        for own_id in ids:
            if own_id in entries and num_bytes <= MAX_BODY_BYTES:
                entries.move_to_end(own_id)
                found[own_id] = entries[own_id]
                num_bytes += len(found[own_id])
        return found

    def take(self, num_bytes: int) -> tuple[str, dict[str, bytes]]:
        """Removes about so much, all of one salt and the oldest first. Nothing once it is empty."""
        salt = next((salt for salt, entries in self._entries.items() if entries), "")
        taken, left_bytes = dict[str, bytes](), self._num_bytes[salt] - num_bytes
        while self._entries[salt] and self._num_bytes[salt] > left_bytes:
            taken.update([self._drop(salt)])
        return salt, taken

    def _drop(self, salt: str) -> tuple[str, bytes]:
        own_id, data = self._entries[salt].popitem(last=False)
        self._num_bytes[salt] -= len(data) + _ENTRY_BYTES
        return own_id, data


class Shelf(NamedTuple):
    """The part of the store that belongs to one API key."""

    store: Keeping
    salt: str

    async def put(self, entries: Mapping[str, bytes]) -> None:
        await self.store.put(self.salt, entries)

    async def get(self, ids: Iterable[str]) -> dict[str, bytes]:
        return await self.store.get(self.salt, ids)
