"""One pool of blocks and its prefix cache. A block number means the same slot on every stage."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

from stages.step import block_table


def root_key(rope_variant: int, salt: bytes) -> bytes:
    """The parent of a sequence's first block. No salt can make it another block's key."""
    return hashlib.blake2b(bytes([rope_variant]) + salt, digest_size=16, person=b"root").digest()


def block_key(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block's content: its tokens, and through `parent` everything before them."""
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=16).digest()


class Missing(NamedTuple):
    """A held block that must come from the store."""

    key: bytes
    block: int
    is_hinted: bool  # it had that key before a failure


class BlockPool:
    """A block is held by requests, or cached and held by none, or empty.

    A cache entry is provisional until the Step that computes it has come back. Later Steps may
    use it, since they run after that one and are lost with it. Nothing else may count on it.

    After a failure, entries are only hints: a stage may have lost them. A hint is evicted like an
    entry, and becomes one again once the stages have checked or refilled its block.
    """

    def __init__(self, num_blocks: int, hints: Mapping[bytes, int] | None = None) -> None:
        """The hints come with the least recently used first."""
        self.num_blocks, self.hints = num_blocks, dict(hints or {})
        self._hinted = {block: key for key, block in self.hints.items()}
        # A stack, so untouched memory stays so.
        self._empty = [block for block in reversed(range(num_blocks)) if block not in self._hinted]
        self._holders = [0] * num_blocks
        self._idle = OrderedDict.fromkeys(self._hinted)  # cached and unheld, oldest first
        self._spared: set[int] = set()  # evicted only if no other can be
        self.unsealed: dict[int, bool] = {}  # new entries, and whether each is worth a copy
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._awaited: dict[int, int] = {}  # for each provisional block, the number of its Step

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    @property
    def num_provisional(self) -> int:
        return len(self._awaited)

    def final_entries(self) -> dict[bytes, int]:
        """The cached blocks that are right whatever becomes of the Steps in flight."""
        return {key: block for key, block in self._block_of.items() if block not in self._awaited}

    def after_failure(self) -> "BlockPool":
        """A pool in which nothing is held, and the final entries are hints."""
        keys = self._hinted | {block: key for key, block in self.final_entries().items()}
        order = [*self._idle, *(block for block in keys if block not in self._idle)]
        return BlockPool(self.num_blocks, {keys[block]: block for block in order if block in keys})

    def known_keys(self) -> set[bytes]:
        """Of its entries and its hints."""
        return {*self._block_of, *self.hints}

    def spare(self, keys: Iterable[bytes]) -> None:
        """Evict these entries or hints last, in place of any that were spared before."""
        blocks = (self._block_of.get(key, self.hints.get(key)) for key in keys)
        self._spared = {block for block in blocks if block is not None}

    def key_of(self, block: int) -> bytes:
        return self._key_of[block]

    def cached(self, keys: Iterable[bytes]) -> dict[bytes, int]:
        """Those of the keys that it has, wherever they come. It takes no hold on them."""
        return {key: self._block_of[key] for key in keys if key in self._block_of}

    def __contains__(self, key: object) -> bool:
        return key in self._block_of

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest leading run of keys. It takes no hold on them."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def has_room(self, found: Iterable[int], num_new: int) -> bool:
        """For holding these cached blocks and so many more. An unused pool always has room."""
        num_idle = sum(block in self._idle for block in found)
        return not self.num_blocks or num_new + num_idle <= self.num_free

    def hold(self, found: Sequence[int], total: int, skipped: int = 0) -> "array[int]":
        """These cached blocks, then new ones, after a 0 for each block that is skipped."""
        for block in found:
            self._holders[block] += 1
            self._idle.pop(block, None)
        new = [self.take() for _ in range(total - len(found))]
        return block_table([0] * skipped + [*found, *new])

    def hold_keys(
        self, keys: Sequence[bytes], total: int, skipped: int = 0
    ) -> tuple["array[int]", list[Missing]]:
        """As `hold`, with a block for each key, and what has yet to be loaded into those."""
        blocks = self.cached(keys)
        hints = {
            key: self.hints.pop(key) for key in keys if key not in blocks and key in self.hints
        }
        for block in hints.values():
            del self._hinted[block]
        self.hold([*blocks.values(), *hints.values()], 0)
        missing = [
            Missing(key, hints[key] if key in hints else self.take(), key in hints)
            for key in keys
            if key not in blocks
        ]
        blocks |= {own.key: own.block for own in missing}
        table = block_table([0] * skipped + [blocks[key] for key in keys])
        return table + self.hold([], total - len(keys)), missing

    def give_hint_back(self, missing: Missing) -> None:
        """Its load was given up, and its block is about to be released."""
        if missing.is_hinted and missing.key not in self and missing.key not in self.hints:
            self.hints[missing.key], self._hinted[missing.block] = missing.block, missing.key

    def grow(self, blocks: "array[int]", total: int) -> bool:
        """Add new blocks to the table, or none if there are too few."""
        if total - len(blocks) > self.num_free:
            return False
        blocks.extend([self.take() for _ in range(total - len(blocks))])
        return True

    def take(self) -> int:
        """Hold an empty block, evicting the least recently used cached one if there is none."""
        if self._empty:
            block = self._empty.pop()
        else:
            del self._idle[block := self._next_evicted()]
            self._unpublish(block)
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        """Safe to reuse at once, because every stage runs Steps in order."""
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._key_of or block in self._hinted:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(
        self, block: int, key: bytes, awaited_step: int | None = None, is_lasting: bool = True
    ) -> None:
        """Offer a held block to later requests. No Step after `awaited_step` will write to it."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key
            self.unsealed[block] = is_lasting
            if key in self.hints:
                self._drop(self.hints[key])
            if awaited_step is not None:
                self._awaited[block] = awaited_step

    def seal_again(self, key: bytes) -> None:
        """If it is cached, it has become worth a copy."""
        if key in self._block_of:
            self.unsealed[self._block_of[key]] = True

    def confirm(self, step: int) -> None:
        """The Steps up to this one have come back."""
        if self._awaited:
            self._awaited = {block: own for block, own in self._awaited.items() if own > step}

    def discard(self, key: bytes) -> None:
        """Take a block out of the cache, if it is there and nobody holds it."""
        if (block := self._block_of.get(key, -1)) in self._idle:
            self._drop(block)

    def _next_evicted(self) -> int:
        oldest = next(iter(self._idle))
        return next(filterfalse(self._spared.__contains__, self._idle), oldest)

    def _drop(self, block: int) -> None:
        self._unpublish(block)
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)

    def _unpublish(self, block: int) -> None:
        self._spared.discard(block)
        if block in self._hinted:
            del self.hints[self._hinted.pop(block)]
            return
        del self._block_of[self._key_of.pop(block)]
        self.unsealed.pop(block, None)
        self._awaited.pop(block, None)
