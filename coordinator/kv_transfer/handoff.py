"""Has a second pipeline read long prompts, and gives each to the main one once its KV is there.

A prompt stays out of the main scheduler until every decode stage has its part. So a transfer that
is late, lost or cancelled holds no block there, and the main pipeline can always read the prompt.
"""

import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from coordinator.engine.runner import Engine
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.sampling import Sampling
from coordinator.scheduler.kv_manager import first_in_window
from coordinator.scheduler.request import Request, Transfer
from coordinator.scheduler.scheduler import Work
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE, Awaited, KVOps, KVRange, Route, Span, Step, blocks_for

_POLL_S = 0.02
_REST_S = 60  # after a transfer that never arrived


@dataclass(eq=False)
class _Journey:
    job: OutputProcessor
    reader: OutputProcessor  # on the prefill side
    transfer: Transfer
    first_window: int
    epochs: tuple[int, int]
    next_block: int  # to be exported
    due_s: float | None = None  # set once it is computed
    is_delivered: bool = False  # its job is in the main scheduler

    @property
    def awaited(self) -> Awaited:
        stop = blocks_for(self.transfer.stop)
        return Awaited(
            self.transfer.number, stop - self.transfer.first_block, stop - self.first_window
        )


class Handoff:
    """Its state is guarded by the main engine's lock, which is taken before the other's."""

    def __init__(self, main: Engine, prefill: Engine) -> None:
        self.main, self.prefill = main, prefill
        self.num_handed = 0
        self.thread = threading.Thread(target=self._run, name="stageline-handoff", daemon=True)
        self._settings, self._clock = main.deployment.settings, main.deployment.clock
        self._queue: deque[OutputProcessor] = deque()
        self._journeys: dict[Request, _Journey] = {}  # by the reader's request
        self._routes: tuple[Route, ...] = ()
        self._newest = -1
        self._survey: Future[Step | None] | None = None
        self._asked_s = self._surveyed_s = 0.0  # when that one left, and when the one before did
        # Blocks of closed transfers, which count until the stages have heard: not yet told, told.
        self._num_untold = self._num_told = 0
        self._rest_until_s, self._num_rests = 0.0, 0
        self._bell = threading.Event()
        main.route, prefill.dress = self._route, self._dress

    @property
    def num_waiting(self) -> int:
        journeys = [j.job for j in self._journeys.values() if not j.is_delivered]
        return sum(not job.future.done() for job in (*self._queue, *journeys))

    def _route(self, jobs: Iterable[OutputProcessor]) -> None:
        self._bell.set()
        for job in jobs:
            if self._first_block(job.request) is None:
                self.main.add([job])
            else:
                job.future.add_done_callback(self._ring)
                self._queue.append(job)

    def stop(self) -> None:
        """Once the main engine has stopped."""
        self._bell.set()
        self.thread.join()

    def turn(self) -> None:
        with self.main.lock:
            if self.main.error is not None:
                for job in (*self._queue, *(journey.job for journey in self._journeys.values())):
                    job.fail(StagelineError(self.main.error))
                return
            arrived = self._hear_survey()
            for journey in [*self._journeys.values()]:
                self._advance(journey, journey.transfer.number in arrived)
            while self._queue and self._start(self._queue[0]):
                self._queue.popleft()
            self._send_survey()

    def _run(self) -> None:
        has_stopped = False
        while not has_stopped:
            self._bell.wait(_POLL_S if self._queue or self._journeys or self._num_untold else None)
            self._bell.clear()
            has_stopped = self.main.error is not None
            self.turn()

    def _ring(self, _: object) -> None:
        self._bell.set()

    def _first_block(self, request: Request) -> int | None:
        """The first that the main pipeline lacks, or None if it should read the prompt itself."""
        stop, plan = _handed_tokens(request), self.prefill.deployment.plan
        if not self.prefill.is_serving or self._clock() < self._rest_until_s:
            return None
        if request.is_scoring or not request.needs_computing or stop > plan.longest_sequence:
            return None
        first = self.main.scheduler.memory.count_cached(request, stop // BLOCK_SIZE)
        is_long = stop - first * BLOCK_SIZE >= self._settings.handoff_tokens
        fits = blocks_for(stop) - first <= self.main.deployment.staging_blocks
        return first if is_long and fits else None

    def _start(self, job: OutputProcessor) -> bool:
        """False if it must wait for room in the staging area."""
        request, main = job.request, self.main
        if job.future.done():
            return True
        if (first := self._first_block(request)) is None:
            main.add([job])
            return True
        stop, staged = _handed_tokens(request), self._num_untold + self._num_told
        staged += sum(journey.awaited.num_blocks for journey in self._journeys.values())
        if not main.is_ready or staged + blocks_for(stop) - first > main.deployment.staging_blocks:
            return False
        reader = OutputProcessor(request.for_kv(stop), Sampling(), None)
        reader.future.add_done_callback(self._ring)
        first_window = max(first, first_in_window(stop, main.scheduler.memory.window))
        self._newest += 1
        self._routes = tuple(r._replace(attempt=self._num_rests) for r in main.deployment.routes)
        transfer, epochs = Transfer(self._newest, first, stop), (main.epoch, self.prefill.epoch)
        self._journeys[reader.request] = _Journey(
            job, reader, transfer, first_window, epochs, first
        )
        try:
            self.prefill.submit([reader])
        except StagelineError as error:
            reader.fail(error)
        return True

    def _advance(self, journey: _Journey, has_arrived: bool) -> None:
        job, reader, now_s = journey.job, journey.reader.future, self._clock()
        if job.future.done() or journey.is_delivered:
            if job.future.done() or job.request.transfer is None:
                self._close(journey)
            return
        job.request.started_s = journey.reader.request.started_s
        is_lost = journey.epochs != (self.main.epoch, self.prefill.epoch)
        is_lost |= not self.prefill.is_serving  # its epoch may have ended just before this set out
        if has_arrived and journey.epochs[0] == self.main.epoch:
            job.request.transfer, journey.is_delivered = journey.transfer, True
            self.num_handed += 1
            self.main.add([job])
        elif is_lost or (reader.done() and reader.exception()) or self._is_overdue(journey, now_s):
            self._close(journey)
            self.main.add([job])
        elif reader.done() and journey.due_s is None:  # it may travel as long as it took to compute
            journey.due_s = now_s + reader.result().prefill_s + 2 * self._settings.stage_timeout_s

    def _is_overdue(self, journey: _Journey, now_s: float) -> bool:
        """Only a survey that has come back can tell, since the ring itself may be slow."""
        if journey.due_s is None or self._surveyed_s < journey.due_s:
            return False
        if now_s >= self._rest_until_s:
            self._rest_until_s, self._num_rests = now_s + _REST_S, self._num_rests + 1
            self.main.deployment.events.add(
                "link",
                f"KV from the prefill side has not arrived, so for {_REST_S} s the decode side "
                "reads prompts itself. Allow TCP from every prefill node to every decode node.",
            )
        return True

    def _close(self, journey: _Journey) -> None:
        del self._journeys[journey.reader.request]
        self.prefill.cancel(journey.reader)
        self._num_untold += journey.awaited.num_blocks

    def _hear_survey(self) -> set[int]:
        if self._survey is None or not self._survey.done():
            return set()
        step, self._survey, self._num_told = self._survey.result(), None, 0
        self._surveyed_s = self._asked_s
        return (
            {awaited.number for awaited in step.kv_ops.awaited} if step and step.kv_ops else set()
        )

    def _send_survey(self) -> None:
        """It tells the stages what is still wanted, and asks which transfers they have whole."""
        journeys, now_s = self._journeys.values(), self._clock()
        awaited = [j.awaited for j in journeys if j.due_s is not None and not j.is_delivered]
        is_due = self._survey is None and now_s >= self._asked_s + _POLL_S / 2
        if is_due and self.main.is_ready and (awaited or self._num_untold):
            live = [journey.transfer.number for journey in journeys]
            self._survey = self.main.errands.add(
                KVOps(newest=self._newest, live=live, awaited=awaited)
            )
            self._survey.add_done_callback(self._ring)
            self._num_untold, self._num_told, self._asked_s = 0, self._num_untold, now_s

    def _dress(self, work: Work) -> dict[str, Any]:
        """On the prefill engine's thread: export the blocks that a Step completes, and pad it."""
        exports = []
        for span, (request, _, end, _) in zip(work.spans, work.shares):
            if journey := self._journeys.get(request):
                is_last, first = end == journey.transfer.stop, journey.next_block
                stop = max(first, blocks_for(end) if is_last else end // BLOCK_SIZE)
                sliding, journey.next_block = max(first, journey.first_window), stop
                tables = (span.blocks[first:stop], sliding, span.window_blocks[sliding:stop])
                exports.append((journey.transfer.number, KVRange(first, *tables)))
        spans, shape = work.spans, self._settings.prefill_shape
        if shape and (missing := shape - sum(len(span.token_ids) for span in spans)):
            capacity = self.prefill.scheduler.memory.capacity  # one more block lies past each pool
            padding = Span.into(capacity.num_blocks, missing)
            window_blocks = [capacity.num_window_blocks] * len(padding.blocks)
            spans = [*spans, padding._replace(window_blocks=window_blocks)]
        return {"spans": spans, "kv_ops": KVOps(exports=exports, routes=self._routes)}


def _handed_tokens(request: Request) -> int:
    """The main pipeline computes the last one, because it samples from it."""
    return min(request.num_prompt, request.max_length - 1) - 1
