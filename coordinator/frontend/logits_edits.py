"""Has logits processors work outside the core. A slow or failing one affects only its request."""

from collections.abc import Callable
from concurrent.futures import Future, wait

from coordinator.engine.core import EngineCore
from coordinator.frontend.draft_edits import DraftEdits
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.frontend.output_processor import as_reply_error
from coordinator.scheduler.request import Request

# Masks that are usually quick get so long, or their streams would each need a Step of their own.
_PATIENCE_S = 0.05


class LogitsEdits:
    """For the runner's thread."""

    def __init__(
        self, core: EngineCore, wake: Callable[[], None], clock: Callable[[], float]
    ) -> None:
        self._core, self._wake = core, wake
        # An edit can be large, so a request gets its first only when its turn is near.
        self._backlog: dict[Request, LogitsProcessor] = {}
        self._active: dict[Request, LogitsProcessor] = {}
        self._masks: dict[Request, Future[bytes] | None] = {}  # of those whose edit is under way
        self._has_aborted = False
        self._drafts = DraftEdits(core, wake, clock, self._active)

    def add(self, request: Request, processor: LogitsProcessor | None) -> None:
        if processor:
            self._backlog[request] = processor

    def remove(self, request: Request) -> None:
        self._masks.pop(request, None)
        self._backlog.pop(request, None)
        self._drafts.remove(request)
        if processor := self._active.pop(request, None):
            processor.close()

    def update(self) -> None:
        """Give the core every edit that it awaits and that can be had now."""
        self._update()
        while self._has_aborted:  # that brings another request's turn near
            self._has_aborted = False
            self._update()
        if self._active:
            self._drafts.update()

    def follow_up(self) -> None:
        """After Steps were planned. A request that was admitted out of turn has no edit yet."""
        if self._backlog and not self._backlog.keys().isdisjoint(self._core.scheduler.readers):
            self._wake()
        self._drafts.follow_up()

    def _update(self) -> None:
        scheduler = self._core.scheduler
        for request in (*scheduler.readers, *scheduler.upcoming()) if self._backlog else ():
            if request in self._backlog:
                self._active[request] = self._backlog.pop(request)
        if not self._active:
            return
        due = [
            request
            for request in self._active
            if request.awaits_edit and not request.finish_reason and request not in self._masks
        ]
        for request in due:
            self._guarded(self._begin, request)
        masks = {request: mask for request in due if (mask := self._masks.get(request))}
        wait([mask for r, mask in masks.items() if self._active[r].is_quick], _PATIENCE_S)
        for mask in masks.values():
            if not mask.done():
                mask.add_done_callback(lambda _: self._wake())
        for request in [r for r, mask in self._masks.items() if mask is None or mask.done()]:
            self._guarded(self._finish, request)

    def _begin(self, request: Request) -> None:
        self._masks[request] = self._active[request].read(request.token_ids)

    def _finish(self, request: Request) -> None:
        del self._masks[request]
        self._core.set_logits_edit(request, self._active[request].edit())

    def _guarded(self, action: Callable[[Request], None], request: Request) -> None:
        try:
            action(request)
        except Exception as error:
            self.remove(request)
            self._core.abort(request, as_reply_error(error))
            self._has_aborted = True
