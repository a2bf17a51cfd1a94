"""One pool of blocks and its prefix cache. A block number means the same slot on every stage."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from stages.step import block_table


def root_key(rope_variant: int, salt: bytes) -> bytes:
    """The parent of a sequence's first block. No salt can make it another block's key."""
    return hashlib.blake2b(bytes([rope_variant]) + salt, digest_size=16, person=b"root").digest()


def block_key(parent: bytes, token_ids: Sequence[int]) -> bytes:
    """Names a full block's content: its tokens, and through `parent` everything before them."""
    return hashlib.blake2b(parent + array("i", token_ids).tobytes(), digest_size=16).digest()


class BlockPool:
    """A block is held by requests, or cached and held by none, or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._empty = list(reversed(range(num_blocks)))  # a stack, so untouched memory stays so
        self._holders = [0] * num_blocks
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._idle)

    def __contains__(self, key: bytes) -> bool:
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
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        """Safe to reuse at once, because every stage runs Steps in order."""
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._holders[block] -= 1
            if self._holders[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, key: bytes) -> None:
        """Offer a held block, whose positions are all computed and final, to later requests."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def discard(self, key: bytes) -> None:
        """Take a block out of the cache, if it is there and nobody holds it."""
        if (block := self._block_of.get(key, -1)) in self._idle:
            del self._idle[block], self._block_of[key], self._key_of[block]
            self._empty.append(block)
