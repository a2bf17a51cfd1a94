"""A server's backend that is several replicas."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Protocol

from coordinator.frontend.output_processor import OutputProcessor
from coordinator.frontend.portable import Terms
from coordinator.settings import Settings
from stageline.fleet.affinity import marks_of
from stageline.fleet.dispatcher import Dispatcher, no_replica
from stageline.fleet.edition import Edition
from stageline.fleet.members import Members
from stageline.fleet.messages import Card
from stageline.fleet.peer import Peer, ask_all
from stageline.fleet.reply import Reply
from stageline.fleet.store import SharedStore
from stageline.loop_thread import LoopThread
from stageline.server.backend import Wait
from stageline.server.body import Json
from stageline.server.errors import ApiError
from stageline.server.telemetry.figures import Reading, merged
from stages.errors import StagelineError, first_line

logger = logging.getLogger("stageline")
_FIND_EVERY_S, _REVIEW_EVERY_S = 1.0, 0.2
_FIGURES_S = 2


class Roster(Protocol):
    """Ray Serve's side. It is called on the front's loop."""

    async def find(self) -> list[Card]:
        """The replicas that run. It raises StagelineError if there will be no more."""

    def report_load(self, num_replies: int) -> None:
        """For the autoscaler."""


@dataclass(eq=False)
class _Hold:
    """A request that is being prepared. The last replica of its edition waits for it."""

    until_s: float
    future: Future[Edition] = field(default_factory=Future)
    edition: Edition | None = None


class Fleet:
    """Any thread may call it. Its private methods belong to its loop, unless they say not."""

    def __init__(self, roster: Roster, settings: Settings) -> None:
        self.failure: str | None = None
        self._roster, self._settings, self._loop = roster, settings, LoopThread("stageline-front")
        self._members = Members(self._submit, self._changed)
        self._dispatcher = Dispatcher(self._members, self._loop, settings.recovery_wait_s)
        self.store = SharedStore(self._members, self._loop)
        self._holds: set[_Hold] = set()
        self._parting: set[Peer] = set()

    def start(self) -> None:
        self._loop.start()
        self._loop.call(self._loop.spawn, self._keep_finding())
        self._loop.call(self._loop.spawn, self._keep_reviewing())

    def close(self) -> None:
        self._loop.call(self._give_up, "The server is stopping.")
        self._loop.call(self._members.close)
        self._loop.stop()

    @property
    def context(self) -> int | None:
        return next((edition.context for edition in reversed(self._members.editions)), None)

    @property
    def max_running(self) -> int:
        total = sum(peer.profile.max_running for peer in self._members.staying)
        return total or self._settings.max_running

    @property
    def num_elsewhere(self) -> int:
        return sum(peer.state.num_others for peer in self._members.usable)

    @property
    def num_replicas(self) -> int:
        return len(self._members.staying)

    def warm_up(self) -> None:
        """Each replica has done so before Ray Serve lists it."""

    def check_takes_requests(self) -> None:
        if self.failure is not None:
            raise ApiError(503, self.failure)
        if (usable := self._members.usable) and all(peer.state.awaits_node for peer in usable):
            raise ApiError(
                503, "Each replica has lost a node, and waits for one to join. Try again later."
            )

    @contextlib.asynccontextmanager
    async def model(self, wait: Wait) -> AsyncIterator[Edition]:
        hold = _Hold(time.monotonic() + self._settings.recovery_wait_s)
        self._loop.call(self._add_hold, hold)
        try:
            yield await wait(asyncio.wrap_future(hold.future))
        finally:
            self._loop.call(self._holds.discard, hold)

    def error(self) -> str | None:
        return self.failure

    def health(self) -> str:
        if self.failure is not None:
            return "stopped"
        return "ok" if any(all(peer.standing) for peer in self._members.peers) else "recovering"

    def figures(self, num_steps: int) -> Reading:
        return self._loop.submit(self._figures(num_steps)).result()

    def move(self, body: Json, is_drained: bool) -> Json:
        raise StagelineError(
            "With replicas, Ray Serve decides where they run, so the server cannot drain or "
            "restore a node. Stop Ray on that node, or start it there: the streams move."
        )

    def _submit(self, edition: Edition, outputs: Sequence[OutputProcessor], n: int) -> None:
        """On the thread that has prepared the request."""
        terms, replies = Terms(outputs[0].sampling, outputs[0].grammar).pack(), list[Reply]()
        for index in range(0, len(outputs), n):
            request = outputs[index].request
            marks = marks_of(request.token_ids, request.cache_salt)
            replies += (Reply(own, edition, terms, marks) for own in outputs[index : index + n])
        self._loop.call(self._add_replies, replies)

    def _add_replies(self, replies: list[Reply]) -> None:
        for reply in replies:  # weakly, or each reply would be left for the cycle collector
            reply.output.future.add_done_callback(partial(self._ended, weakref.ref(reply)))
        self._dispatcher.place(replies)
        if self.failure is not None:
            self._give_up(self.failure)

    def _ended(self, ref: "weakref.ref[Reply]", future: Future[Any]) -> None:
        """On any thread."""
        if future.cancelled() and (reply := ref()):
            self._loop.call(self._dispatcher.cancel, reply)

    def _add_hold(self, hold: _Hold) -> None:
        self._holds.add(hold)
        self._serve(hold)

    def _serve(self, hold: _Hold) -> None:
        """During an update, each edition gets as much as its replicas have room for."""
        with contextlib.suppress(InvalidStateError):  # its client has left
            if self.failure is not None:
                hold.future.set_exception(ApiError(503, self.failure))
            elif staying := self._members.staying:
                hold.edition = max(staying, key=lambda p: (p.standing, -p.num_replies)).edition
                hold.future.set_result(hold.edition)
            elif time.monotonic() > hold.until_s:
                hold.future.set_exception(no_replica(self._settings.recovery_wait_s))

    async def _keep_finding(self) -> None:
        while True:
            try:
                for card in filter(self._members.is_new, await self._roster.find()):
                    self._loop.spawn(self._members.join(card))
            except StagelineError as error:
                if not self._members.usable:
                    self._give_up(str(error))
            except Exception as error:  # or no replica would ever be found again
                logger.warning("Ray Serve has not listed the replicas: %s", first_line(error))
            await asyncio.sleep(_FIND_EVERY_S if self._members.staying else _REVIEW_EVERY_S)

    async def _keep_reviewing(self) -> None:
        while True:
            await asyncio.sleep(_REVIEW_EVERY_S)
            self._review()
            num_placed = sum(len(peer.replies) for peer in self._members.peers)
            self._roster.report_load(num_placed + self._num_waiting)

    @property
    def _num_waiting(self) -> int:
        return len(self._dispatcher.unplaced) + sum(not own.future.done() for own in self._holds)

    def _changed(self, peer: Peer) -> None:
        if not peer.is_usable:
            self._members.remove(peer)
            num_moved = self._dispatcher.rescue(peer)
            error, is_expected = peer.state.error, peer.state.is_leaving
            fate = f"has stopped: {error}" if error else "has died, or cannot be reached."
            if error or num_moved or not is_expected:
                news = f"Replica {peer.id} {fate} Replies that move: {num_moved}."
                self._members.events.add("replica", news)
        self._review()

    def _review(self) -> None:
        for hold in self._holds:
            if not hold.future.done():
                self._serve(hold)
        self._dispatcher.review()
        for peer in self._members.peers:
            if peer.state.is_leaving and peer not in self._parting:
                self._parting.add(peer)
                self._loop.spawn(self._part_with(peer))
        self._members.drop_editions(self._is_needed)

    def _is_needed(self, edition: Edition) -> bool:
        is_held = any(hold.edition is edition for hold in self._holds)
        return is_held or self._dispatcher.needs(edition)

    async def _part_with(self, peer: Peer) -> None:
        """A replica that leaves ends when all fronts have hung up."""

        def is_wanted() -> bool:
            has_heir = any(other.edition is peer.edition for other in self._members.staying)
            return bool(peer.replies) or (not has_heir and self._is_needed(peer.edition))

        logger.info("Replica %s is leaving.", peer.id)
        while peer.is_usable:
            was_wanted = is_wanted()
            await self.store.take_over(peer)
            if peer.is_usable and not (was_wanted or is_wanted()):
                self._members.remove(peer)
            await asyncio.sleep(_REVIEW_EVERY_S)
        self._parting.discard(peer)

    def _give_up(self, reason: str) -> None:
        self.failure = reason
        self._dispatcher.fail_all(ApiError(503, reason))
        self._review()

    async def _figures(self, num_steps: int) -> Reading:
        peers = [peer for peer in self._members.usable if not peer.is_silent]
        answers = await ask_all(peers, "figures", num_steps, timeout_s=_FIGURES_S)
        replicas = dict(sorted((peer.id, own) for peer, own in answers.items()))
        whole = merged(replicas)
        events = [*whole["events"], *map(asdict, self._members.events.latest)]
        whole |= {
            "ready": self.health() == "ok",
            "error": self.failure,
            "waiting": whole["waiting"] + self._num_waiting,
            "events": sorted(events, key=lambda event: event["time"]),
            "replicas": [*replicas],
        }
        return Reading(whole, replicas)
