"""Which replica gets a prompt: the one that has its prefix, unless that is much busier.

Replicas remember what they were given, and fronts ask them, so a front needs no memory.
"""

import threading
from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from stages.step import BLOCK_SIZE

_LEAST_MARKS = 1 << 17
_SLACK = 8  # replies, on top of twice the least busy replica's
_REPLIES_PER_BLOCK = 2  # a prefix of a few blocks is worth less slack than that


def marks_of(token_ids: Sequence[int], salt: bytes) -> bytes:
    """A hash for each full block, of the salt and all tokens up to its end."""
    data, size = memoryview(array("i", token_ids).tobytes()), 4 * BLOCK_SIZE
    running, marks = xxhash.xxh3_64(xxhash.xxh3_128_digest(salt)), []
    for start in range(0, len(data) - size + 1, size):
        running.update(data[start : start + size])
        marks.append(running.digest())
    return b"".join(marks)


class Prefixes:
    """The marks of the sequences that a replica has had lately. Any thread may call it.

    It outlasts the prefix cache, as the KV store does.
    """

    def __init__(self, kv_tokens: int) -> None:
        self._capacity = max(_LEAST_MARKS, 2 * kv_tokens // BLOCK_SIZE)
        self._lock = threading.Lock()
        # For each mark, the blocks of all prompts that have parted from the known ones just there.
        self._branches: OrderedDict[int, int] = OrderedDict()

    @property
    def fill(self) -> float:
        return len(self._branches) / self._capacity

    def count_known(self, packed: bytes) -> int:
        """Leading blocks. A prefix counts as none once its branches outweigh it.

        That is a system prompt, which every replica should get, or all would go to the first.
        """
        marks = array("Q", packed)
        with self._lock:
            count = self._count(marks)
            return count if count and self._branches[marks[count - 1]] < count else 0

    def add(self, packed: bytes, is_prompt: bool) -> None:
        marks, branches = array("Q", packed), self._branches
        with self._lock:
            if is_prompt and (count := self._count(marks)):
                branches[marks[count - 1]] += len(marks) - count
            for mark in reversed(marks):  # so a sequence is forgotten from its end
                branches.setdefault(mark, 0)
                branches.move_to_end(mark)
            while len(branches) > self._capacity:
                branches.popitem(last=False)

    def _count(self, marks: Sequence[int]) -> int:
        return bisect_left(marks, True, key=lambda mark: mark not in self._branches)


class Candidate(NamedTuple):
    num_known: int  # blocks of the prompt
    num_replies: int
    fill: float


def choose(candidates: Sequence[Candidate]) -> int:
    """An index. Of equals it is the least busy, then the one that has had least, then the first."""
    idlest = min(candidates, key=lambda own: own.num_replies)

    def rank(index: int) -> tuple[bool, int, int, float]:
        own = candidates[index]
        gain = max(0, own.num_known - idlest.num_known)
        slack = min(_SLACK + idlest.num_replies, _REPLIES_PER_BLOCK * gain)
        is_much_busier = own.num_replies > idlest.num_replies + slack
        return is_much_busier, -own.num_known, own.num_replies, own.fill

    return min(range(len(candidates)), key=rank)
