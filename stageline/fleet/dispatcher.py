"""Puts each reply on a replica, and on another when that one dies or leaves."""

import random
import time
from collections import defaultdict
from collections.abc import Iterable

from stageline.fleet.affinity import Candidate, choose
from stageline.fleet.edition import Edition
from stageline.fleet.members import Members
from stageline.fleet.messages import Offer
from stageline.fleet.peer import Peer, ask_all
from stageline.fleet.reply import Reply
from stageline.loop_thread import LoopThread
from stageline.server.errors import ApiError

_MOST_DEATHS = 2
_OFFER_S = 1
_MARK_BYTES = 8
_NO_WEIGHTS = "The last replica with the weights that this reply began with has gone."
_NO_ROOM = "The last replica with room for this reply, in its context and KV, has gone."


def no_replica(wait_s: float) -> ApiError:
    return ApiError(503, f"No replica has been ready for {wait_s:g} s. Try again later.")


class Dispatcher:
    """It belongs to the front's loop."""

    def __init__(self, members: Members, loop: LoopThread, wait_s: float) -> None:
        self.num_moved = 0
        self._members, self._loop, self._wait_s = members, loop, wait_s
        self._placing: set[Reply] = set()  # the replicas are being asked about these
        self._stranded: dict[Reply, float] = {}  # with no replica to go to, each until a time

    @property
    def unplaced(self) -> list[Reply]:
        return [*self._placing, *self._stranded]

    def needs(self, edition: Edition) -> bool:
        return any(reply.edition is edition for reply in self.unplaced)

    def place(self, replies: Iterable[Reply]) -> None:
        requests = defaultdict(list)
        for reply in replies:
            self._placing.add(reply)
            requests[id(reply.terms), reply.edition].append(reply)
        for own in requests.values():
            self._loop.spawn(self._place(own))

    def cancel(self, reply: Reply) -> None:
        self._stranded.pop(reply, None)
        if reply.seat:
            peer, number = reply.seat
            peer.withdraw([number])

    def rescue(self, peer: Peer) -> int:
        """The replies of a replica that has died or stopped. Returns how many go on."""
        moved = []
        for reply in peer.withdraw([*peer.replies]):
            reply.num_deaths += not peer.state.is_leaving
            if reply.num_deaths < _MOST_DEATHS:
                moved.append(reply)
                continue
            reason = f"{_MOST_DEATHS} replicas died while they ran this request, so it is given up."
            reply.fail(ApiError(500, f"{reason} The server's log has their errors."))
        self.num_moved += len(moved)
        self.place(moved)
        return len(moved)

    def review(self) -> None:
        """After any change, and as time passes."""
        staying = self._members.staying
        for peer in self._members.usable:
            if peer.replies and not peer.is_staying:
                own = peer.replies.items()
                numbers = [n for n, reply in own if any(p.can_finish(reply) for p in staying)]
                self.num_moved += len(numbers)
                self.place(peer.withdraw(numbers) if numbers else ())
        placeable = []
        for reply, until_s in [*self._stranded.items()]:
            if self._candidates(reply):
                placeable.append(reply)
            elif staying:
                has_weights = any(peer.edition is reply.edition for peer in staying)
                reason = _NO_ROOM if has_weights else _NO_WEIGHTS
                reply.fail(ApiError(503, f"{reason} Send the request again."))
            elif time.monotonic() > until_s:
                reply.fail(no_replica(self._wait_s))
            else:
                continue
            del self._stranded[reply]
        self.place(placeable)

    def fail_all(self, error: ApiError) -> None:
        seated = [r for peer in self._members.peers for r in peer.withdraw([*peer.replies])]
        for reply in seated + self.unplaced:
            reply.fail(error)
        self._stranded.clear()

    def _candidates(self, reply: Reply) -> list[Peer]:
        able = [peer for peer in self._members.peers if peer.can_take(reply)]
        able = [peer for peer in able if peer.can_finish(reply)] or able
        best = max((peer.standing for peer in able), default=None)
        return [peer for peer in able if peer.standing == best]

    async def _place(self, replies: list[Reply]) -> None:
        """Those of one request. Each counts as load at once, so that a burst is spread out."""
        prompts = [*dict.fromkeys(reply.marks for reply in replies)]
        known: dict[Peer, dict[bytes, int]] = defaultdict(dict)
        fills: dict[Peer, float] = {}
        if len(asked := self._candidates(replies[0])) > 1:
            answers = await ask_all(asked, "offer", prompts, timeout_s=_OFFER_S)
            for peer, offer in zip(answers, map(Offer._make, answers.values())):
                known[peer], fills[peer] = dict(zip(prompts, offer.num_known)), offer.fill
                peer.state = peer.state._replace(num_others=offer.num_others)
        self._placing.difference_update(replies)
        batches = defaultdict(list)
        for reply in replies:
            if reply.is_over:
                continue
            if not (able := self._candidates(reply)):
                self._stranded[reply] = time.monotonic() + self._wait_s
                continue
            able = [peer for peer in able if peer in fills] or able
            random.shuffle(able)
            each = [(known[p].get(reply.marks, 0), p.num_replies, fills.get(p, 0)) for p in able]
            peer = able[choose([*map(Candidate._make, each)])]
            known[peer][reply.marks] = len(reply.marks) // _MARK_BYTES  # for its other choices
            peer.assign(reply)
            batches[peer].append(reply)
        for peer, batch in batches.items():
            peer.generate(batch)
