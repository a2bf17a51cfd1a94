"""The replies to a client of the server, whose figures are kept and whose failures get a status."""

import asyncio
import time
from collections.abc import AsyncIterator

from coordinator.frontend.logits_processor import ReplyGrammarError
from coordinator.results import Delta
from coordinator.streams import AsyncStream
from stageline.server.access import Client
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies
from stageline.server.backend import Backend
from stageline.server.errors import ApiError
from stageline.server.telemetry.metrics import Metrics
from stageline.server.telemetry.request_log import Outcome, RequestRecord
from stages.errors import StagelineError


class Generation(Replies):
    def __init__(
        self, llm: Model, backend: Backend, metrics: Metrics, client: Client, record: RequestRecord
    ) -> None:
        super().__init__(llm, metrics.model, client.salt)
        self.client, self._backend = client, backend
        self._metrics, self._record = metrics, record
        self._first_token_s: float | None = None
        self._num_generated, self._has_failed = 0, False

    def close(self) -> None:
        """Call it once. It also accounts for the replies, if any were submitted."""
        super().close()
        if not (streams := self.streams):
            return
        unfinished = "error" if self._has_failed else "cancelled"
        reasons = [s.completion.finish_reason if s.completion else unfinished for s in streams]
        queues_s = [s.queue_s for s in streams if s.queue_s is not None]
        self._metrics.saw_request(time.monotonic() - self._record.arrived_s, queues_s, reasons)
        firsts = streams[:: self._num_choices]
        self._record.outcome = Outcome(
            prompt_tokens=sum(len(s.prompt_ids) for s in firsts),
            cached_tokens=sum(s.completion.cached_tokens for s in firsts if s.completion),
            generated_tokens=self._num_generated,
            finish_reason=",".join(sorted({*reasons})),
            queue_s=max(queues_s, default=None),
            first_token_s=self._first_token_s,
        )

    async def _read(self, stream: AsyncStream) -> AsyncIterator[Delta]:
        is_first = True
        try:
            async for delta in stream:
                if is_first:
                    wait_s = time.monotonic() - self._record.arrived_s
                    self._metrics.saw_first_token(wait_s)
                    self._first_token_s = self._first_token_s or wait_s
                is_first = False
                self._num_generated += len(delta.token_ids)
                yield delta
        except StagelineError as error:
            self._has_failed = True
            if isinstance(error, ReplyGrammarError | ApiError):
                raise
            reason = await asyncio.to_thread(self._backend.error)
            raise ApiError(500 if reason is None else 503, str(error)) from None
        if stream.completion is not None:
            self._metrics.saw_completion(stream.completion, self.client)
