"""Drains and restores a node for an operator."""

import logging
import threading

from coordinator.coordinator import Coordinator, awaits_node, failure_of
from stageline.server.body import Json
from stageline.server.errors import ApiError
from stages.errors import StagelineError

logger = logging.getLogger("stageline")


class Maintenance:
    def __init__(self, llm: Coordinator) -> None:
        self._llm, self._moving = llm, threading.Lock()

    def move(self, body: Json, is_drained: bool) -> Json:
        """On a worker thread, for as long as the layers take to load."""
        node = body.get("node")
        if not isinstance(node, str) or len(body) > 1:
            raise StagelineError(f'The body is {body!r:.80}; send {{"node": ADDRESS}}.')
        has_turn = self._moving.acquire(blocking=False)
        if not has_turn and (is_drained or not awaits_node(self._llm)):  # that move waits too
            raise ApiError(409, "Another drain or restore is under way. Try again after it.")
        try:
            before = self._stages()
            (self._llm.drain if is_drained else self._llm.restore)(node)
            stages = self._stages()
        except StagelineError as error:
            raise ApiError(400 if failure_of(self._llm) is None else 503, str(error)) from None
        finally:
            if has_turn:
                self._moving.release()
        logger.info("%s is %s.", node, "drained" if is_drained else "restored")
        return {"node": node, "drained": is_drained, "moved": stages != before, "stages": stages}

    def _stages(self) -> list[Json]:
        status = self._llm.status()
        return [
            {
                "pipeline": name,
                "index": stage.index,
                "node": stage.node,
                "first_layer": stage.layers[0],
                "last_layer": stage.layers[-1],
            }
            for name, stages in (("prefill", status.prefill_stages), ("main", status.stages))
            for stage in stages
        ]
