"""The replicas that a front is linked to, and their editions."""

import asyncio
import logging
from collections.abc import Callable

import stageline
from coordinator.deployment.events import Events
from stageline.fleet.edition import Edition, SubmitChoices
from stageline.fleet.messages import Card, Profile, State
from stageline.fleet.peer import Peer
from stageline.server.telemetry.log import start_logger

logger = logging.getLogger("stageline")
_PROFILE_S, _TEXT_SIDE_S = 10, 120


class Members:
    """It belongs to the front's loop, but any thread may read `peers`, which is only replaced."""

    def __init__(self, submit: SubmitChoices, on_change: Callable[[Peer], None]) -> None:
        self.peers: tuple[Peer, ...] = ()
        self.editions: list[Edition] = []  # that of the newest replica last
        self.events = Events()
        self._submit, self._on_change = submit, on_change
        self._joining: set[str] = set()
        self._complained_of: set[str] = set()
        self._loading = asyncio.Lock()

    @property
    def usable(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.is_usable]

    @property
    def staying(self) -> list[Peer]:
        return [peer for peer in self.peers if peer.is_staying]

    def is_new(self, card: Card) -> bool:
        return card.id not in self._joining and all(card.id != peer.id for peer in self.peers)

    async def join(self, card: Card) -> None:
        """A replica that fails to is tried again when it is next found."""
        if card.version != stageline.__version__:
            return self._complain(card, f"it runs Stageline {card.version}. Install one version")
        self._joining.add(card.id)
        peer = Peer(card, self._changed)
        try:
            profile, state = await peer.ask("profile", timeout_s=_PROFILE_S)
            peer.profile, peer.state = Profile(*profile), State(*state)
            peer.edition = await self._edition_of(peer)
            if peer.is_usable:
                self._add(peer)
        except OSError:
            where = card.invitation.address
            self._complain(card, f"{where} does not answer. If that lasts, open link_ports")
        finally:
            self._joining.discard(card.id)
            if peer not in self.peers:
                peer.close()

    def remove(self, peer: Peer) -> None:
        peer.close()
        self.peers = tuple(other for other in self.peers if other is not peer)
        self._fit(peer.edition)

    def drop_editions(self, is_needed: Callable[[Edition], bool]) -> None:
        """The last is kept, for the replicas to come."""
        for edition in self.editions[:-1]:
            if not (any(peer.edition is edition for peer in self.peers) or is_needed(edition)):
                self.editions.remove(edition)
                edition.close()

    def close(self) -> None:
        for peer in self.peers:
            self.remove(peer)
        for edition in self.editions:
            edition.close()

    async def _edition_of(self, peer: Peer) -> Edition:
        if edition := self._find_edition(peer):
            return edition
        async with self._loading:
            if edition := self._find_edition(peer):
                return edition
            text_side = await peer.ask("text_side", timeout_s=_TEXT_SIDE_S)
            edition = await asyncio.to_thread(Edition, peer.profile, text_side, self._submit)
            self.editions = [*self.editions, edition]
            return edition

    def _find_edition(self, peer: Peer) -> Edition | None:
        return next((own for own in self.editions if own.is_of(peer.profile)), None)

    def _add(self, peer: Peer) -> None:
        self.peers += (peer,)
        self.editions = sorted(self.editions, key=lambda own: own is peer.edition)
        self._fit(peer.edition)
        for index, line in enumerate(peer.profile.split):
            start_logger.info("%s", line if index else f"replica {peer.id}, {line}")
        self._on_change(peer)

    def _fit(self, edition: Edition) -> None:
        if profiles := [peer.profile for peer in self.peers if peer.edition is edition]:
            edition.fit(profiles)

    def _changed(self, peer: Peer) -> None:
        if peer in self.peers:
            self._on_change(peer)

    def _complain(self, card: Card, reason: str) -> None:
        if card.id not in self._complained_of:
            self._complained_of.add(card.id)
            self.events.add("replica", f"Replica {card.id} is left out, because {reason}.")
