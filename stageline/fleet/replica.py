"""A coordinator that takes replies as tokens from any number of fronts, and sends samples back."""

import asyncio
import hashlib
import logging
from collections import defaultdict, deque
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import stageline
from cluster.transport.duplex import Listener
from coordinator.coordinator import Coordinator, awaits_node, parts_of
from coordinator.engine.core import State as EngineState
from coordinator.frontend.logits_processor import ReplyGrammarError
from coordinator.frontend.output_processor import as_reply_error
from coordinator.frontend.portable import Position, Terms
from coordinator.results import Event, Status
from coordinator.scheduler.request import Request
from stageline.fleet.affinity import Prefixes, marks_of
from stageline.fleet.edition import pack_text_side
from stageline.fleet.messages import Card, Offer, Profile, State
from stageline.fleet.relay import Relay
from stageline.loop_thread import LoopThread
from stageline.server.apis.store import Store
from stageline.server.telemetry.figures import PipelineFigures
from stageline.terminal import describe_split
from stages.errors import StagelineError

logger = logging.getLogger("stageline")

_STATE_EVERY_S = 0.5
_GATHER_S = 0.001  # in which the rest of a Step's samples come, to share one message


@dataclass
class _Front:
    replies: dict[int, Relay | None] = field(default_factory=dict)  # None while it is prepared
    last_event: Event | None = None  # that it was told of


class Replica:
    """Its private methods belong to its own loop, unless they say otherwise."""

    card: Card  # once it has started

    def __init__(self, llm: Coordinator, own_id: str, host: str) -> None:
        self._host, self._llm, self._id, self._parts = host, llm, own_id, parts_of(llm)
        self._text_side, status = pack_text_side(self._parts.inputs), self._status()
        self._profile = Profile(
            self._parts.fingerprint(),
            hashlib.sha256(self._text_side.encode()).hexdigest(),
            llm.settings.kv_dtype,
            *(llm.context, self._parts.inputs.plan.kv_tokens, llm.settings.max_running),
            describe_split(status),
        )
        self._figures, self._store = PipelineFigures(llm, self._status), Store()
        self._prefixes, self._loop = Prefixes(status.kv_tokens), LoopThread("stageline-replica")
        self._fronts: dict[bytes, _Front] = {}
        self._outbox: deque[tuple[Any, ...]] = deque()
        self._is_flush_due = self._is_leaving = False

    def start(self) -> None:
        self._loop.start()
        try:
            self._loop.submit(self._listen()).result()
        except BaseException:
            self._loop.stop()
            raise

    def check_health(self) -> None:
        """A pipeline that recovers is healthy: it needs less time than a new replica would."""
        if (error := self._parts.runner.error) is not None:
            raise StagelineError(f"The pipeline has stopped. {error}")

    def count_fronts(self) -> Future[int]:
        """Without one that has just hung up."""
        return self._loop.submit(self._count_fronts())

    def leave(self) -> Future[None]:
        """Done when each front has moved its replies or seen them end, and has hung up."""
        return self._loop.submit(self._leave())

    def close(self) -> None:
        self._loop.call(self._listener.close)
        self._loop.stop()
        self._llm.close()

    def _status(self) -> Status:
        """On any thread. Inline stages are on this node, which they do not know by address."""
        status = self._llm.status()
        if status.runtime == "ray":
            return status
        return replace(status, stages=tuple(replace(own, node=self._host) for own in status.stages))

    async def _listen(self) -> None:
        ports = self._llm.settings.link_ports
        allowed = ports and range(ports[0], ports[1] + 1)
        self._listener = Listener(self._host, allowed, self._receive)
        self.card = Card(self._id, self._listener.invitation, stageline.__version__)
        self._loop.spawn(self._keep_telling())

    async def _count_fronts(self) -> int:
        await asyncio.sleep(_STATE_EVERY_S)
        self._tell_state()
        return len(self._fronts)

    async def _leave(self) -> None:
        self._is_leaving = True
        while self._fronts:
            self._tell_state()
            await asyncio.sleep(_STATE_EVERY_S / 5)

    async def _keep_telling(self) -> None:
        """This also finds out that a front has died, if it is owed no samples."""
        while True:
            await asyncio.sleep(_STATE_EVERY_S)
            self._tell_state()

    def _tell_state(self) -> None:
        events = [*self._parts.runner.deployment.events.latest.copy()]
        for name, front in [*self._fronts.items()]:
            told = events.index(front.last_event) + 1 if front.last_event in events else 0
            front.last_event = events[-1] if events else None
            self._send(name, "state", self._state(name), [own.message for own in events[told:]])

    def _state(self, name: bytes) -> State:
        now = self._parts.runner.snapshot
        conditions = (now.state is EngineState.SERVING, awaits_node(self._llm), self._is_leaving)
        return State(*conditions, now.error, self._count_others(name))

    def _count_others(self, name: bytes) -> int:
        return sum(len(front.replies) for key, front in self._fronts.items() if key != name)

    def _send(self, name: bytes, *message: Any) -> None:
        """The replies of a front that has gone are cancelled, which frees their KV."""
        if not self._listener.send(name, message) and (front := self._fronts.pop(name, None)):
            self._cancel(front, [*front.replies])

    def _receive(self, name: bytes, message: list[Any]) -> None:
        front = self._fronts.setdefault(name, _Front())
        match message:
            case ["generate", terms, numbers, positions]:
                front.replies.update(dict.fromkeys(numbers))
                self._loop.spawn(self._generate(name, front, terms, numbers, positions))
            case ["cancel", numbers]:
                self._cancel(front, numbers)
            case ["ask", number, *question]:
                self._loop.spawn(self._answer(name, number, question))

    async def _answer(self, name: bytes, number: int, question: list[Any]) -> None:
        answer: Any = None
        match question:
            case ["profile"]:
                answer = self._profile, self._state(name)
            case ["text_side"]:
                answer = self._text_side
            case ["offer", prompts]:
                known = [*map(self._prefixes.count_known, prompts)]
                answer = Offer(known, self._count_others(name), self._prefixes.fill)
            case ["figures", num_steps]:
                answer = await asyncio.to_thread(self._figures.read, num_steps)
            case ["put", salt, entries]:
                await self._store.put(salt, entries)
            case ["get", salt, ids]:
                answer = await self._store.get(salt, ids)
            case ["take", num_bytes]:
                answer = self._store.take(num_bytes)
        self._send(name, "answer", number, answer)

    async def _generate(
        self, name: bytes, front: _Front, terms: str, numbers: list[int], positions: list[Any]
    ) -> None:
        try:
            relays = await asyncio.to_thread(self._prepare, name, terms, numbers, positions)
            wanted = {n: relay for n, relay in zip(numbers, relays) if n in front.replies}
            self._parts.runner.submit([*wanted.values()])
        except Exception as error:
            self._fail(name, front, numbers, as_reply_error(error))
            return
        front.replies.update(wanted)
        for number, relay in wanted.items():
            ended = partial(self._loop.call, self._end, name, front, number, relay.request)
            relay.future.add_done_callback(ended)

    def _prepare(
        self, name: bytes, terms: str, numbers: list[int], positions: list[Any]
    ) -> list[Relay]:
        """On a worker thread."""
        resumed = self._parts.inputs.resume(Terms.unpack(terms), map(Position.unpack, positions))
        for request, _ in resumed:
            self._prefixes.add(marks_of(request.token_ids, request.cache_salt), is_prompt=True)
        return [Relay(*own, partial(self._post, name, n)) for n, own in zip(numbers, resumed)]

    def _post(self, *entry: Any) -> None:
        """On the runner's thread."""
        self._outbox.append(entry)
        if not self._is_flush_due:
            self._is_flush_due = True
            self._loop.call(lambda: asyncio.get_running_loop().call_later(_GATHER_S, self._flush))

    def _flush(self) -> None:
        self._is_flush_due = False
        batches = defaultdict(list)
        while self._outbox:
            name, *entry = self._outbox.popleft()
            batches[name].append(entry)
        for name, batch in batches.items():
            self._send(name, "samples", batch)

    def _end(
        self, name: bytes, front: _Front, number: int, request: Request, future: Future[Any]
    ) -> None:
        self._prefixes.add(marks_of(request.token_ids, request.cache_salt), is_prompt=False)
        if not future.cancelled() and isinstance(error := future.exception(), StagelineError):
            self._fail(name, front, [number], error)
        front.replies.pop(number, None)

    def _fail(self, name: bytes, front: _Front, numbers: list[int], error: StagelineError) -> None:
        """If the whole pipeline has stopped, the front hears that instead, and moves them."""
        self._cancel(front, numbers)
        self._flush()
        if self._parts.runner.error is None:
            self._send(name, "failed", numbers, str(error), isinstance(error, ReplyGrammarError))
        else:
            self._send(name, "state", self._state(name), [])

    def _cancel(self, front: _Front, numbers: list[int]) -> None:
        for number in numbers:
            if relay := front.replies.pop(number, None):
                relay.future.cancel()
