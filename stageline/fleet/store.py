"""The Responses API's store in a fleet. It lies on the replicas, so that every front has it."""

import asyncio
import contextlib
import random
from collections.abc import Iterable, Mapping

from stageline.fleet.members import Members
from stageline.fleet.peer import Peer, ask_all
from stageline.loop_thread import LoopThread

_NUM_COPIES = 2
_ANSWER_S = 10
_SLICE_BYTES = 4 << 20


class SharedStore:
    def __init__(self, members: Members, loop: LoopThread) -> None:
        self._members, self._loop = members, loop

    async def put(self, salt: str, entries: Mapping[str, bytes]) -> None:
        await asyncio.wrap_future(self._loop.submit(self._put(salt, entries)))

    async def get(self, salt: str, ids: Iterable[str]) -> dict[str, bytes]:
        return await asyncio.wrap_future(self._loop.submit(self._get(salt, [*ids])))

    async def take_over(self, leaving: Peer) -> None:
        """On the front's loop. With no replica that stays, the entries are lost."""
        with contextlib.suppress(OSError):
            while self._members.staying:
                salt, entries = await leaving.ask("take", _SLICE_BYTES, timeout_s=_ANSWER_S)
                if not entries:
                    return
                await self._put(salt, entries)

    async def _put(self, salt: str, entries: Mapping[str, bytes]) -> None:
        peers = self._members.usable
        peers.sort(key=lambda peer: (peer.standing, random.random()), reverse=True)
        chosen = [peer for peer in peers[:_NUM_COPIES] if peer.standing == peers[0].standing]
        await ask_all(chosen, "put", salt, entries, timeout_s=_ANSWER_S)

    async def _get(self, salt: str, ids: list[str]) -> dict[str, bytes]:
        """A silent replica may only be busy, so it is waited for if no other has an entry."""
        peers, found = self._members.usable, dict[str, bytes]()
        silent = [peer for peer in peers if peer.is_silent]
        for asked in ([peer for peer in peers if peer not in silent], silent):
            if missing := [own_id for own_id in ids if own_id not in found]:
                answers = await ask_all(asked, "get", salt, missing, timeout_s=_ANSWER_S)
                found.update(entry for own in answers.values() for entry in own.items())
        return found
