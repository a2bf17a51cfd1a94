"""A small model that runs ahead of each stream, on a thread and a pipeline of its own."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coordinator.deployment.deployment import Deployment
from coordinator.deployment.repair import BeyondRepairError, repair
from coordinator.engine.in_flight import InFlight
from coordinator.engine.runner import Command
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Guesses, Order, Request, sureness_of
from coordinator.scheduler.speculation.follower import Follower
from coordinator.scheduler.speculation.timing import DraftSpeed
from stages.errors import StagelineError, first_line
from stages.step import Pick, Sample, Span

Tell = Callable[[Command], None]

_READ_ROWS = 16  # of a Step that reads on a stage's device, which that stage may soon want back
_LEARNING = 0.1  # the weight of the latest Step, in its speed
_FADE_S = 30  # unused for so long, it is taken to be twice as fast, and so is timed again
_MOST_FAILURES, _CALM_S = 3, 60  # it is started again after so many, with no such calm between
_NAP_S = 0.05


@dataclass(eq=False)
class _Stream:
    follower: Follower
    tell: Tell
    stop: int = 0  # it guesses until it has so many tokens


class DraftModel:
    """Its guesses reach the main core as commands. If it fails, streams go on without them.

    It samples with the stream's own random numbers, which makes the two agree more often.
    """

    def __init__(self, deployment: Deployment, vocab_size: int, is_sharing: bool) -> None:
        self.deployment, self._vocab_size, self._is_sharing = deployment, vocab_size, is_sharing
        self._thread = threading.Thread(target=self._run, name="stageline-draft", daemon=True)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._streams: dict[Request, _Stream] = {}  # the one that has waited longest comes first
        self._followed: set[Request] = set()  # the main runner's own list of them
        self._speed: DraftSpeed | None = None
        self._busy_since_s: float | None = None
        self._timed_s = self._failed_s = time.monotonic()
        self._epoch, self._num_failures, self._is_closing = 0, 0, False

    def start(self) -> None:
        self._begin_epoch()
        self._thread.start()

    def close(self) -> None:
        self._is_closing = True
        self._inbox.put(lambda: None)
        self.deployment.pipeline.wake()
        self._thread.join(self.deployment.settings.stage_timeout_s)

    def speed(self) -> DraftSpeed | None:
        """For any thread. A Step that takes long counts before it has ended."""
        speed, since_s = self._speed, self._busy_since_s
        if speed is None:
            return None
        if since_s is None:
            is_old = time.monotonic() > self._timed_s + _FADE_S
            return speed._replace(guess_s=speed.guess_s / 2) if is_old else speed
        late_s = time.monotonic() - since_s - self._chunk * speed.token_s
        return speed._replace(guess_s=max(speed.guess_s, late_s))

    def follow(self, request: Request, tell: Tell) -> None:
        """On the main runner's thread. The request's order replaces the one before."""
        order = request.order
        if self._speed and (order or request in self._followed):
            self._followed.add(request)
            self._inbox.put(lambda: self._take(request, order, tell))

    def forget(self, request: Request) -> None:
        """On the main runner's thread."""
        if request in self._followed:
            self._followed.remove(request)
            self._inbox.put(lambda: self._drop(request))

    # On its own thread.

    def _run(self) -> None:
        self._serve()
        if not self._is_closing:  # it stays off, so others may have its memory and its cores
            self.deployment.stages = ()
            self.deployment.pipeline.close()
        while not self._is_closing:  # so that no request is kept
            self._inbox.get()

    def _serve(self) -> None:
        while not self._is_closing:
            try:
                while not (due := self._due()) or not self._inbox.empty():
                    self._inbox.get()()
                    if self._is_closing:
                        return
                self._advance(due)
            except Exception as error:
                if not self._recover(error):
                    return

    def _due(self) -> list[Request]:
        return [r for r, own in self._streams.items() if own.follower.length < own.stop]

    def _take(self, request: Request, order: Order | None, tell: Tell) -> None:
        stream = self._streams.get(request)
        if order is None:
            if stream:
                stream.stop = 0
            return
        if stream is None:
            stream = self._streams[request] = _Stream(self._follower(request), tell)
        follower = stream.follower
        new_ids = request.token_ids[len(follower.own.token_ids) : order.num_known]
        follower.follow(self._own_ids(new_ids), self._own_ids(order.tail))
        length = order.num_known + len(order.tail)
        stream.stop = min(length + order.num_guesses, follower.own.max_length - 1)
        if length >= stream.stop:
            self._give_up(request)

    def _own_ids(self, token_ids: Sequence[int]) -> list[int]:
        """A larger model of the family may have a few more tokens."""
        last = self.deployment.checkpoint.spec.vocab_size - 1
        return [min(token_id, last) for token_id in token_ids]

    def _follower(self, request: Request) -> Follower:
        spec, plan = self.deployment.checkpoint.spec, self.deployment.plan
        own = Request(
            self._own_ids(request.token_ids[: request.num_prompt]),
            max_length=min(request.max_length, plan.longest_sequence),
            pick=request.pick._replace(logprobs=True, num_top=0, logits_edit=None),
            seed=request.seed,
            uniforms=request.uniforms,
            rope_switch=spec.rope_switch,
            cache_salt=request.cache_salt,
        )
        return Follower(self._kv, own)

    def _advance(self, due: list[Request]) -> None:
        """One Step, with a guess or a chunk for each of these streams that there is room for."""
        spans: list[Span] = []
        picks: list[Pick] = []
        parts: list[tuple[Request, bool]] = []
        num_rows = 0
        for request in sorted(due, key=lambda r: self._streams[r].follower.own.num_unsent):
            follower = self._streams[request].follower
            if num_rows == self._chunk:
                break
            if work := follower.admit() and follower.next_span(num_rows, self._chunk - num_rows):
                spans.append(work[0])
                picks += work[1]
                parts.append((request, bool(work[1])))
                num_rows += len(work[0].token_ids)
            elif not spans:
                self._make_room(request)
        if not spans:
            return
        samples = iter(self._compute(spans, picks))
        for request, has_pick in parts:
            stream = self._streams[request] = self._streams.pop(request)
            stream.follower.publish()
            if has_pick and not self._add_guess(stream.follower, next(samples)):
                self._give_up(request)
                continue
            if self._is_sharing:  # the core says whether a stage is still idle
                stream.stop = 0
            _tell(stream.tell, request, stream.follower.guesses)

    def _add_guess(self, follower: Follower, sample: Sample) -> bool:
        if sample.token_id is None or sample.logprob is None:
            return False
        token_id = min(sample.token_id, self._vocab_size - 1)
        follower.add_guess(token_id, sureness_of(math.exp(sample.logprob)))
        return True

    def _make_room(self, request: Request) -> None:
        """Streams that want no guesses now give up their KV, before this one does."""
        others = (own for own in self._streams.values() if own.follower.length >= own.stop)
        stream = self._streams[request]
        if idle := next((own for own in others if own.follower.is_admitted), None):
            idle.follower.release()
        elif stream.follower.is_admitted and stream.follower.own.drafts:
            stream.stop = 0  # its tail holds the room, and will soon be known
        else:
            self._give_up(request)

    def _give_up(self, request: Request) -> None:
        _tell(self._streams[request].tell, request, Guesses(has_ended=True))
        self._drop(request)

    def _drop(self, request: Request) -> None:
        if stream := self._streams.pop(request, None):
            stream.follower.release()

    def _compute(self, spans: Sequence[Span], picks: Sequence[Pick]) -> Sequence[Sample]:
        pipeline, in_flight = self.deployment.pipeline, self._in_flight
        self._busy_since_s = began_s = time.monotonic()
        self._kv.note_sent()
        pipeline.send(in_flight.add(self, spans=spans, picks=picks))
        while True:
            step = pipeline.receive(in_flight.patience_s(can_break=False))
            if step and in_flight.take(step)[0] is self:
                break
            self._pause(0)
            if probe := in_flight.probe():
                pipeline.send(probe)
        self._kv.note_returned()
        self._busy_since_s = None
        self._learn(sum(len(span.token_ids) for span in spans), time.monotonic() - began_s)
        return step.samples

    def _learn(self, num_rows: int, seconds: float) -> None:
        if (speed := self._speed) is None:
            return
        guess_s, token_s, _ = speed
        if num_rows <= 2:  # one that was held up counts for little
            guess_s += _LEARNING * (min(seconds, 2 * guess_s) - guess_s)
            guess_s, self._timed_s = min(guess_s, 1.5 * seconds), time.monotonic()
        elif num_rows >= _READ_ROWS:
            token_s += _LEARNING * (min(seconds / num_rows, 2 * token_s) - token_s)
        self._speed = DraftSpeed(guess_s, token_s, self._is_sharing)

    def _begin_epoch(self) -> None:
        """With empty KV, and a speed from a few Steps of no request."""
        deployment, spec = self.deployment, self.deployment.checkpoint.spec
        deployment.begin_epoch(self._epoch)
        self._in_flight = InFlight(self._epoch, deployment.role, time.monotonic)
        chunk = deployment.plan.chunk
        self._kv = KVManager(deployment.pools, spec.window, chunk, True, spec.lookback)
        num_read = min(chunk, _READ_ROWS)
        self._chunk = num_read if self._is_sharing else min(chunk, 4 * _READ_ROWS)

        def time_s(count: int) -> float:
            began_s = time.monotonic()
            self._compute([self._kv.scratch_span(count)], [Pick(0, logprobs=True)])
            return time.monotonic() - began_s

        guess_s, read_s = (min(time_s(count) for _ in range(3)) for count in (1, num_read))
        self._speed = DraftSpeed(guess_s, read_s / num_read, self._is_sharing)

    def _recover(self, error: Exception) -> bool:
        """Returns whether it works again. Meanwhile it has no speed, so no Step waits for it."""
        self._speed = self._busy_since_s = None
        self._streams.clear()
        self._num_failures *= time.monotonic() < self._failed_s + _CALM_S
        while not self._is_closing:
            self._num_failures += 1
            can_mend = isinstance(error, StagelineError) and not isinstance(
                error, BeyondRepairError
            )
            if self._num_failures > _MOST_FAILURES or not can_mend:
                line = "The draft model has stopped, and replies go on without it"
                self.deployment.events.add("draft", f"{line}: {first_line(error)}")
                return False
            try:
                repair(self.deployment, self._pause)
                self._epoch += 1
                self._begin_epoch()
                self._failed_s = time.monotonic()
                return True
            except Exception as later:
                error = later
        return False

    def _pause(self, seconds: float) -> None:
        until_s = time.monotonic() + seconds
        while not self._is_closing:
            if time.monotonic() >= until_s:
                return
            time.sleep(_NAP_S)
        raise BeyondRepairError("It is closed.")


def _tell(tell: Tell, request: Request, guesses: Guesses) -> None:
    tell(lambda core: core.set_guesses(request, guesses))
