"""Has the prefill side read long prompts, and gives each to the main core once its KV is there.

A prompt stays out of the main scheduler until every decode stage has its part. So a transfer that
is late, lost or cancelled holds no block there, and the main pipeline can always read the prompt.
"""

import logging
import math
from dataclasses import dataclass

from coordinator.deployment.deployment import Deployment
from coordinator.engine.core import EngineCore, State
from coordinator.engine.kv_ops import ControlOp
from coordinator.engine.runner import Runner
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.sampling import Sampling
from coordinator.scheduler.order import Debt, rank, yielding_to
from coordinator.scheduler.request import Export, Request, Transfer
from coordinator.scheduler.waiting import Waiting
from coordinator.scheduler.window_manager import first_in_window
from stages.errors import StagelineError
from stages.step import BLOCK_SIZE, Addressing, blocks_for
from stages.store.messages import StoreOps

logger = logging.getLogger("stageline")

_POLL_S = 0.02
_REST_S = 60  # after a transfer that never arrived
_SAMPLING = Sampling()


@dataclass(eq=False)
class _Handoff:
    reader: OutputProcessor  # of the request that the prefill side computes
    transfer: Transfer
    epochs: tuple[int, int]  # the main side's and the prefill side's
    due_s: float | None = None  # set once it is computed
    asked_s: float = -math.inf  # when the last search for it began
    is_delivered: bool = False  # its request is in the main scheduler


class Router:
    """It belongs to the main runner's thread. The prefill side it reaches as any caller does."""

    def __init__(self, core: EngineCore, deployment: Deployment, prefill: Runner) -> None:
        self.prefill, self.num_handed = prefill, 0
        self._core, self._deployment = core, deployment
        self._settings, self._clock = deployment.settings, deployment.clock
        self._queue, self._debt = Waiting(), Debt()  # they wait for room in the staging area
        self._handoffs: dict[Request, _Handoff] = {}
        self._newest, self._slot_blocks = -1, _slot_blocks(deployment)
        self._notice: ControlOp | None = None  # on its way to say which transfers are still wanted
        # Blocks of closed transfers, which count until the stages have heard: not yet told, told.
        self._num_untold = self._num_told = 0
        self._rest_until_s, self._num_rests = -math.inf, 0

    @property
    def is_idle(self) -> bool:
        return not (self._queue.ranks or self._handoffs or self._num_untold or self._num_told)

    def add(self, request: Request) -> None:
        if (first := self._first_block(request)) is None:
            self._core.add(request)
        else:
            self._queue.put(request, rank(request, request.num_prompt - first * BLOCK_SIZE))

    def cancel(self, request: Request) -> None:
        self._queue.remove(request)
        if request in self._handoffs:
            self._close(request)

    def turn(self) -> float | None:
        if self.is_idle or self._core.state is State.STOPPED:
            return None
        try:
            if self._notice and self._notice.has_ended:
                self._notice, self._num_told = None, 0
            for request, handoff in [*self._handoffs.items()]:
                self._advance(request, handoff)
            self._start_in_turn()
            self._send_notice()
        except Exception:
            logger.exception("The hand-off failed, so the decode side reads all prompts itself")
            self._give_up()
        return _POLL_S

    def _first_block(self, request: Request) -> int | None:
        """The first that the main pipeline lacks, or None if it should read the prompt itself."""
        stop, plan = _handed_tokens(request), self.prefill.deployment.plan
        if self.prefill.snapshot.state is not State.SERVING or self._clock() < self._rest_until_s:
            return None
        if request.is_scoring or not request.needs_computing or stop > plan.longest_sequence:
            return None
        kv = self._core.scheduler.kv
        num_cached = kv.count_cached(request, stop // BLOCK_SIZE) * BLOCK_SIZE
        if stop - num_cached < self._settings.handoff_tokens:
            return None
        first = kv.count_unmoved(request, stop)
        return first if blocks_for(stop) - first <= self._deployment.staging_blocks else None

    def _start_in_turn(self) -> None:
        """In the scheduler's order, with whole prompts in place of chunks."""
        while (oldest := self._queue.oldest) and (first := self._queue.first):
            request = oldest if self._debt.owed_to(oldest) >= oldest.num_prompt else first
            if not self._start(request):
                self._make_room(request)
                return
            self._queue.remove(request)
            self._debt.settle(oldest, {request: request.num_prompt})

    def _is_far_shorter(self, request: Request) -> bool:
        """Than all that the prefill side is reading, and of their priority."""
        unread = self._unread()
        return bool(unread) and all(
            other.priority == request.priority and other.num_prompt >= 4 * request.num_prompt
            for other in unread
        )

    def _unread(self) -> list[Request]:
        return [request for request, handoff in self._handoffs.items() if handoff.due_s is None]

    def _make_room(self, request: Request) -> None:
        """One at a time, since its room is free only once the stages have heard.

        The prefill side's cache keeps what it has computed of the one that yields.
        """
        if self._core.state is State.SERVING and not (self._num_untold or self._num_told):
            for victim in yielding_to(request, self._unread())[-1:]:
                victim.num_yields += 1
                self._close(victim)
                self._queue.put(victim, rank(victim, 0))

    def _start(self, request: Request) -> bool:
        """False if it must wait for room in the staging area."""
        core, deployment = self._core, self._deployment
        if (first := self._first_block(request)) is None:
            core.add(request)
            return True
        stop, staged = _handed_tokens(request), self._num_untold + self._num_told
        staged += sum(map(self._room_of, self._handoffs.values()))
        count = blocks_for(stop)
        if core.state is not State.SERVING or staged + count - first > deployment.staging_blocks:
            if is_short := self._is_far_shorter(request):
                core.add(request)
            return is_short
        self._newest += 1
        own, kv = request.for_kv(stop), core.scheduler.kv
        first_window = max(first, first_in_window(stop, kv.window)) if kv.window else count
        first_slot = count - 1 if kv.slots.num_blocks else count
        indices = (range(first, count), range(first_window, count), range(first_slot, count))
        routes = tuple(route._replace(attempt=self._num_rests) for route in deployment.routes)
        own.export = Export(transfer := Transfer(self._newest, stop, indices, routes))
        reader = OutputProcessor(own, _SAMPLING)
        reader.future.add_done_callback(lambda _: deployment.pipeline.wake())
        epochs = (core.epoch, self.prefill.snapshot.epoch)
        try:
            self.prefill.submit([reader])
        except StagelineError:
            core.add(request)
        else:
            self._handoffs[request] = _Handoff(reader, transfer, epochs)
        return True

    def _advance(self, request: Request, handoff: _Handoff) -> None:
        if handoff.is_delivered:
            if request.transfer is None:  # it has been loaded, or the epoch has ended
                self._close(request)
            return
        outcome = handoff.reader.outcome  # its future is settled behind users' callbacks
        prefill, now_s = self.prefill.snapshot, self._clock()
        is_lost = handoff.epochs != (self._core.epoch, prefill.epoch)
        is_lost |= prefill.state is not State.SERVING  # it may have failed just before this set out
        restorer, due_s = self._core.scheduler.restorer, handoff.due_s
        is_searching = request in restorer.jobs  # a slow ring must not make KV seem late
        if handoff.transfer.has_arrived and handoff.epochs[0] == self._core.epoch:
            request.started_s = handoff.reader.request.started_s
            handoff.is_delivered = True
            self.num_handed += 1
            self._core.add(request)
        elif is_lost or isinstance(outcome, StagelineError):
            self._close(request)
            self._core.add(request)
        elif due_s is not None and handoff.asked_s >= due_s and not is_searching:
            self._rest(now_s)
            self._close(request)
            self._core.add(request)
        elif outcome and not is_searching and now_s >= handoff.asked_s + _POLL_S / 2:
            if due_s is None:  # it may travel as long as it took to compute
                handoff.due_s = now_s + outcome.prefill_s + 2 * self._settings.stage_timeout_s
            handoff.asked_s = now_s
            restorer.search_staged(request, handoff.transfer)

    def _rest(self, now_s: float) -> None:
        if now_s >= self._rest_until_s:
            self._rest_until_s, self._num_rests = now_s + _REST_S, self._num_rests + 1
            self._deployment.events.add(
                "link",
                f"KV from the prefill side has not arrived, so for {_REST_S} s the decode side "
                "reads prompts itself. Allow TCP from every prefill node to every decode node.",
            )

    def _close(self, request: Request) -> None:
        handoff = self._handoffs.pop(request)
        handoff.reader.future.cancel()
        if not handoff.is_delivered:
            self._core.scheduler.restorer.cancel(request)
            request.transfer = None
        self._num_untold += self._room_of(handoff)

    def _room_of(self, handoff: _Handoff) -> int:
        """In blocks. A new transfer's slot is not counted yet, so the area has one to spare."""
        return len(handoff.transfer.indices[0]) + self._slot_blocks

    def _give_up(self) -> None:
        """What is staged stays so, since a delivered request may still load it."""
        for request in (*self._handoffs, *self._queue.ranks):
            if request in self._handoffs:
                self._close(request)
            if request not in self._core.scheduler and not request.finish_reason:
                self._core.add(request)
        self._queue, self._rest_until_s = Waiting(), math.inf
        self._num_untold = self._num_told = 0

    def _send_notice(self) -> None:
        if self._num_untold and self._notice is None and self._core.state is State.SERVING:
            live = [handoff.transfer.number for handoff in self._handoffs.values()]
            self._notice = ControlOp(self._core.epoch, StoreOps(staged=(self._newest, live)))
            self._core.control(self._notice)
            self._num_untold, self._num_told = 0, self._num_untold


def _slot_blocks(deployment: Deployment) -> int:
    """What a slot counts as in the staging area: blocks of its size, up to half of the area."""
    checkpoint = deployment.checkpoint
    layers = range(checkpoint.spec.num_layers)
    block, window, slot = (sum(checkpoint.page_bytes(i, a) for i in layers) for a in Addressing)
    return min(-(-slot // max(1, block + window)), deployment.staging_blocks // 2)


def _handed_tokens(request: Request) -> int:
    """The main pipeline computes the last one, because it samples from it."""
    return min(request.num_prompt, request.max_length - 1) - 1
