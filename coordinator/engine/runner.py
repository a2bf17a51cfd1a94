"""The thread that owns an engine's core, and does its I/O. Others reach it through one queue."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Protocol, TypeVar

from cluster.pipeline import CLOSED
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.repair import BeyondRepairError, repair
from coordinator.engine import recovery
from coordinator.engine.core import Aborted, Drafted, EngineCore, Recovered, Sampled, State
from coordinator.engine.kv_ops import ControlOp
from coordinator.engine.snapshot import Snapshot
from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.logits_edits import LogitsEdits
from coordinator.frontend.output_processor import OutputProcessor, Outputs
from coordinator.results import StepRecord
from coordinator.scheduler.request import Request
from stages.errors import StagelineError, first_line
from stages.step import Step

logger = logging.getLogger("stageline")

T = TypeVar("T")
Command = Callable[[EngineCore], object]

_CANCEL_WAIT_S = 1.0
_NAP_S = 0.05
_STORING_S = 2.0


class Routing(Protocol):
    """Stands before the core, and may have a prompt read elsewhere first."""

    def add(self, request: Request) -> None: ...

    def cancel(self, request: Request) -> None: ...

    def turn(self) -> float | None:
        """Returns the time within which it wants another turn, if it does."""


class Drafting(Protocol):
    """A draft model, which works beside the core."""

    def follow(self, request: Request, tell: Callable[[Command], None]) -> None:
        """Carry out the request's order, and send the guesses as commands."""

    def forget(self, request: Request) -> None: ...


class Runner:
    """`turn` and the private methods belong to its thread. Any thread may use the rest."""

    def __init__(
        self,
        deployment: Deployment,
        core: EngineCore,
        callbacks: Callbacks,
        router: Routing | None = None,
        draft_model: Drafting | None = None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.deployment, self.watchers = deployment, list[Callable[[StepRecord], None]]()
        name = f"stageline-{deployment.role.name}"
        self.thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._core, self._pipeline, self._callbacks = core, deployment.pipeline, callbacks
        self._router, self._draft_model, self._sleep = router, draft_model, sleep
        self._outputs = Outputs(callbacks)
        self._edits = LogitsEdits(core, self._pipeline.wake, deployment.clock)
        self._commands: queue.SimpleQueue[tuple[Command, Callable[[StagelineError], object]]]
        self._commands = queue.SimpleQueue()
        self._answers: list[Callable[[], None]] = []  # given once the snapshot shows their effect
        self._ops: dict[ControlOp, Future[Step | None]] = {}
        self._awaiting_service: list[Future[None]] = []
        self._must_retire = False  # the stores still have what only a recovery needs
        self._router_s: float | None = None
        self._submitting, self._num_submitted, self._num_heard = threading.Lock(), 0, 0
        self._last_cancel: tuple[Future[None], float] | None = None
        self._is_closing, self._is_abandoned = False, False
        self.snapshot = Snapshot.of(core, 0, 0)

    def turn(self) -> None:
        """Take one Step back, send all that can be sent, and only then turn tokens into text."""
        core, pipeline = self._core, self._pipeline
        try:
            if core.state is State.REPAIRING:
                self._repair()
            elif step := pipeline.receive(self._patience_s()):
                core.record(step)
            self._run_commands()
            self._router_s = self._router.turn() if self._router else None
            if core.state is State.SERVING:
                self.deployment.keep_store_exact()
            self._edits.update()
            while step := core.next_step():
                pipeline.send(step)
            self._edits.follow_up()
            if self._must_retire and core.is_settled:
                self._must_retire = False
                pipeline.retire_stores()
        except BeyondRepairError as error:
            self._give_up(error)
        except StagelineError as error:
            self._recover(error)
        self._report()

    # For any thread.

    @property
    def error(self) -> str | None:
        """Why it has stopped, if it has."""
        return self.snapshot.error

    @property
    def is_serving(self) -> bool:
        return self.snapshot.state is State.SERVING

    def submit(self, outputs: Sequence[OutputProcessor]) -> None:
        """To cancel one, cancel its future."""
        if self.error is not None:
            raise StagelineError(self.error)
        for output in outputs:
            output.future.add_done_callback(partial(self._cancel_if_cancelled, output.request))
        with self._submitting:
            total = self._num_submitted + len(outputs)
            self._put(partial(self._add, outputs, total), partial(_fail_all, outputs))
            self._num_submitted = total

    def tell(self, command: Command) -> None:
        """Have the thread call this with the core. It must be quick, and never raise."""
        self._put(command, lambda error: None)

    def ask(self, question: Callable[[EngineCore], T]) -> Future[T]:
        """As `tell`, with a future for what it returns or raises."""
        future: Future[T] = Future()

        def answer(core: EngineCore) -> None:
            try:
                self._answers.append(partial(future.set_result, question(core)))
            except Exception as error:
                future.set_exception(error)

        self._put(answer, future.set_exception)
        return future

    def control(self, op: ControlOp) -> Future[Step | None]:
        future: Future[Step | None] = Future()

        def send(core: EngineCore) -> None:
            self._ops[op] = future
            core.control(op)

        self._put(send, future.set_exception)
        return future

    def when_serving(self) -> Future[None]:
        """A prefill side never gives up on a node, so it is not waited for while it lacks one."""
        future: Future[None] = Future()
        self._put(lambda core: self._awaiting_service.append(future), future.set_exception)
        return future

    def renew(self) -> None:
        """Have a new epoch, in which the deployment makes its move, and wait for it."""
        self.tell(EngineCore.renew)
        self.when_serving().result()

    def current(self) -> Snapshot:
        """With the requests that are on their way, and soon without those that were cancelled."""
        if (last := self._last_cancel) and not last[0].done():
            wait([last[0]], max(0, last[1] + _CANCEL_WAIT_S - time.monotonic()))
        snapshot = self.snapshot
        num_unheard = 0 if snapshot.error else max(0, self._num_submitted - snapshot.num_submitted)
        return snapshot._replace(waiting=snapshot.waiting + num_unheard)

    def finish_storing(self) -> None:
        """Give the stages a moment to hear of the last pages."""
        deadline_s = time.monotonic() + _STORING_S
        with contextlib.suppress(StagelineError, TimeoutError):
            while self.ask(lambda core: core.is_storing).result(deadline_s - time.monotonic()):
                time.sleep(_NAP_S / 10)

    def stop(self, reason: str) -> None:
        """Fail every waiting caller with the reason, and end the thread if no device holds it."""
        self._is_closing = True
        self.tell(lambda core: core.stop(reason))
        while self.thread.is_alive() and not self._is_abandoned:
            self.thread.join(_NAP_S)

    def _put(self, command: Command, refuse: Callable[[StagelineError], object]) -> None:
        """It takes no lock, so a finaliser may call it."""
        self._commands.put((command, refuse))
        self._pipeline.wake()
        self._refuse_if_stopped()

    def _refuse_if_stopped(self) -> None:
        with contextlib.suppress(queue.Empty):
            while self.error is not None:
                self._commands.get_nowait()[1](StagelineError(self.error))

    def _cancel_if_cancelled(self, request: Request, future: Future[Any]) -> None:
        if future.cancelled():
            self._last_cancel = self.ask(lambda core: self._drop(request)), time.monotonic()

    # On its own thread.

    def _run(self) -> None:
        try:
            self._pipeline.guard(lambda: self._is_closing, self._abandon)
            while self._core.state is not State.STOPPED:
                self.turn()
        except BaseException as error:
            logger.exception("The engine failed")
            self._core.stop(f"The engine failed with {type(error).__name__}: {first_line(error)}.")
            self._report()

    def _patience_s(self) -> float | None:
        waits_s = (self._core.patience_s(self._pipeline.can_break), self._router_s)
        return min(filter(None, waits_s), default=None)

    def _run_commands(self) -> None:
        """Those that come meanwhile wait for the next turn, so a flood cannot hold Steps up."""
        for _ in range(self._commands.qsize()):
            if self._core.state is not State.STOPPED:
                self._commands.get_nowait()[0](self._core)

    def _add(self, outputs: Sequence[OutputProcessor], total: int, core: EngineCore) -> None:
        self._num_heard = total
        wanted = [output for output in outputs if not output.future.done()]
        for output in wanted:  # all first, so that a fault below leaves no caller waiting
            self._outputs.add(output)
        for output in wanted:
            self._edits.add(output.request, output.logits_processor)
            (self._router or core).add(output.request)

    def _drop(self, request: Request) -> None:
        self._outputs.remove(request)
        self._edits.remove(request)
        self._core.cancel(request)
        if self._router:
            self._router.cancel(request)
        if self._draft_model:
            self._draft_model.forget(request)

    def _report(self, is_stalled: bool = False) -> None:
        """Pass the core's events on. No caller hears of an end before the snapshot shows it."""
        core, outputs = self._core, self._outputs
        for event in core.take_events():
            match event:
                case StepRecord():
                    for watcher in self.watchers:
                        self._callbacks.call(watcher, event)
                case Sampled(news, at_s):
                    outputs.feed(news, at_s)
                case Drafted(request) if self._draft_model and request in core.scheduler:
                    self._draft_model.follow(request, self.tell)
                case Aborted(request, error):
                    outputs.fail(request, error)
                case ControlOp() if event in self._ops:
                    self._answers.append(partial(self._ops.pop(event).set_result, event.answer))
                case Recovered(after_s):
                    recovery.announce(after_s, len(outputs), self.deployment)
        if core.stop_reason is not None:
            outputs.fail_all(core.stop_reason)
        for output in outputs.ended:
            if output.request in core.scheduler:  # its text ended it, and others may have its place
                self._pipeline.wake()
            self._drop(output.request)
        self.snapshot = Snapshot.of(core, len(outputs), self._num_heard)
        outputs.settle()
        self._answer(is_stalled)

    def _answer(self, is_stalled: bool) -> None:
        answers, self._answers = self._answers, []
        for answer in answers:
            answer()
        is_excused = is_stalled and not self.deployment.role.is_awaited
        while self._awaiting_service and (self._core.is_settled or is_excused):
            self._awaiting_service.pop().set_result(None)
        if self.error is not None:
            while self._awaiting_service:
                self._awaiting_service.pop().set_exception(StagelineError(self.error))
            self._refuse_if_stopped()

    def _recover(self, error: StagelineError) -> None:
        if self._core.state is State.STOPPED:
            return
        if self.deployment.pipeline.has_lost_owner():
            self._core.stop(CLOSED)
            return
        verdict = self._core.fail(error)
        self._report()
        try:
            recovery.carry_out(verdict, error, self._core, self.deployment)
        except BeyondRepairError as last:
            self._give_up(last)

    def _give_up(self, error: BeyondRepairError) -> None:
        if self._core.state is not State.STOPPED:
            self.deployment.events.add("stopped", str(error))
            self._core.stop(str(error))
            self._report()
            self._pipeline.close()

    def _abandon(self, reason: str) -> None:
        """On the pipeline's guard thread, in place of this one."""
        advice = "Start the program again. With runtime='ray', a stage that hangs is replaced."
        try:
            self._give_up(BeyondRepairError(f"{reason}. {advice}"))
        finally:
            self._is_abandoned = True

    def _repair(self) -> None:
        deployment = self.deployment
        repair(deployment, self._pause)
        sizes = (deployment.pools, len(deployment.stages), self._pipeline.num_parallel)
        self._core.begin_epoch(*sizes)
        if self._core.state is State.TRYING:
            deployment.begin_epoch(self._core.epoch)
            self._must_retire = True

    def _pause(self, seconds: float) -> None:
        """Commands are still heard during a repair."""
        until_s = self.deployment.clock() + seconds
        while True:
            self._run_commands()
            self._report(is_stalled=seconds > 0)
            if self.error is not None:
                raise BeyondRepairError(self.error)
            if self.deployment.clock() >= until_s:
                return
            self._sleep(_NAP_S)


def _fail_all(outputs: Sequence[OutputProcessor], error: StagelineError) -> None:
    for output in outputs:
        output.outcome = error
        output.settle()
