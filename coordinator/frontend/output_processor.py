"""A request as its caller sees it: samples turn into text, deltas and a Completion."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.chat_reader import ChatReply
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.results import Completion, Delta
from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from coordinator.scheduler.scheduler import News
from coordinator.text.constraints.pool import GrammarText
from coordinator.text.reply import ReplyText
from stages.errors import StagelineError, first_line
from stages.step import Sample

logger = logging.getLogger("stageline")


def as_reply_error(error: Exception) -> StagelineError:
    """Whatever a reply's tokens set off outside the core ends that request alone."""
    if isinstance(error, StagelineError):
        return error
    logger.error("A reply could not be processed", exc_info=error)
    return StagelineError(
        f"This reply could not be processed: {type(error).__name__}: {first_line(error)}. That is "
        "a fault in Stageline; please report it."
    )


class OutputProcessor:
    """One request's. The runner's thread feeds it, and any thread may wait on `future`."""

    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        reply: ReplyText | None = None,
        chat: ChatReply | None = None,
    ) -> None:
        self.request = request
        self.future: Future[Completion] = Future()
        self.future.add_done_callback(_notify_waiters)
        self.logits_processor: LogitsProcessor | None = None
        self.grammar: GrammarText | None = None  # the one that the logits processor follows
        self.owner: object = None  # kept alive meanwhile: a Coordinator closes once it is dropped
        self.on_delta: Callable[[Delta], None] | None = None
        self.scores: list[Sample] = []
        self.outcome: Completion | StagelineError | None = None
        self.sampling = sampling
        self._reply, self._chat = reply, chat
        self._echo = self._reply.echo() if self._reply and sampling.echo else ""
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._samples: list[Sample] | None = [] if sampling.wants_logprobs else None
        self._first_token_s: float | None = None
        self._last_delta: Delta | None = None

    def feed(self, samples: Sequence[Sample], finish_reason: str | None, now_s: float) -> None:
        """Tokens are read one by one, however many came at once."""
        if finish_reason == "error":
            raise StagelineError(
                f"The logits after {len(self.request.token_ids)} tokens are not finite. "
                "Check that the model file is intact, or try dtype='float32'."
            )
        if len(samples) == 1 and self._token_ids:  # the usual case
            finish_reason = self._take(samples[0], finish_reason)
        else:
            finish_reason = self._take_each(samples, finish_reason, now_s)
        if finish_reason:
            self.outcome = self._completion(finish_reason, now_s)

    def settle(self) -> None:
        """Let the caller know the outcome. This runs the future's callbacks."""
        with contextlib.suppress(InvalidStateError):  # cancelled by the caller just now
            if isinstance(self.outcome, Completion):
                if self.on_delta and self._last_delta:
                    self.on_delta(self._last_delta)
                self.future.set_result(self.outcome)
            else:
                self.future.set_exception(self.outcome)

    def _take_each(self, samples: Sequence[Sample], ending: str | None, now_s: float) -> str | None:
        num_scores = self.request.num_scored - len(self.scores)
        self.scores += samples[:num_scores]
        new = samples[num_scores:]
        if (new or ending) and self._first_token_s is None:
            self._first_token_s = now_s
        for sample in new[:-1]:
            if reason := self._take(sample, None):
                return reason
        return self._take(new[-1] if new else None, ending) if new or ending else None

    def _take(self, sample: Sample | None, finish_reason: str | None) -> str | None:
        """Pass on at most one token. Returns why the reply ends, if it does."""
        reply, text = self._reply, ""
        if sample and (token_id := sample.token_id) is not None:
            self._token_ids.append(token_id)
            if self._samples is not None:
                self._samples.append(sample)
            if reply and (finish_reason != "stop" or self.sampling.include_stop_str_in_output):
                text = reply.push(token_id)
        if reply and (finish_reason or self._echo or reply.stop_string):
            text, self._echo = self._echo + text + (reply.flush() if finish_reason else ""), ""
            finish_reason = "stop" if reply.stop_string else finish_reason
        if self._chat is None and self.on_delta is None:
            self._pieces.append(text)
            return finish_reason
        new, token_ids = ([], []) if sample is None else ([sample], self._token_ids[-1:])
        delta = Delta(text, token_ids, self._logprobs(new), self._top(new), finish_reason)
        if self._chat is not None:
            delta = self._chat.read(delta)
        self._pieces.append(delta.text)
        if delta.finish_reason:
            self._last_delta = delta
        elif self.on_delta is not None:
            self.on_delta(delta)
        return delta.finish_reason

    def _completion(self, finish_reason: str, now_s: float) -> Completion:
        request, first_token_s = self.request, self._first_token_s or now_s
        scores, has_top = self.scores if request.scores_prompt else None, request.num_prompt_top > 0
        has_ids = self.sampling.return_token_ids
        completion = Completion(
            text="".join(self._pieces),
            token_ids=self._token_ids,
            finish_reason=finish_reason,
            prompt_tokens=request.num_prompt,
            cached_tokens=request.num_cached or 0,
            prefill_s=first_token_s - (request.started_s or first_token_s),
            decode_s=now_s - first_token_s,
            logprobs=self._logprobs(self._samples or ()),
            top_logprobs=self._top(self._samples or ()),
            prompt_logprobs=None if scores is None else _logprobs_of(scores),
            prompt_top_logprobs=_tops_of(scores) if scores is not None and has_top else None,
            prompt_token_ids=request.token_ids[: request.num_prompt] if has_ids else None,
        )
        if self._chat is None or self._reply is None:
            return completion
        return self._chat.complete(completion, self._reply.stop_string)

    def _logprobs(self, samples: Sequence[Sample]) -> list[float] | None:
        return None if self._samples is None else _logprobs_of(samples)

    def _top(self, samples: Sequence[Sample]) -> list[dict[int, float]] | None:
        return _tops_of(samples) if self.sampling.top_logprobs else None


class Outputs:
    """Those of one engine's live requests. It belongs to the runner's thread."""

    def __init__(self, callbacks: Callbacks) -> None:
        self.ended: list[OutputProcessor] = []  # and not yet settled
        self._callbacks = callbacks
        self._live: dict[int, OutputProcessor] = {}

    def __len__(self) -> int:
        return len(self._live)

    def add(self, output: OutputProcessor) -> None:
        self._live[output.request.id] = output

    def remove(self, request: Request) -> None:
        self._live.pop(request.id, None)

    def feed(self, news: News, at_s: float) -> None:
        for request, samples in news:
            if output := self._live.get(request.id):
                try:
                    output.feed(samples, request.finish_reason, at_s)
                except Exception as error:
                    output.outcome = as_reply_error(error)
                if output.outcome is not None:
                    self.ended.append(self._live.pop(request.id))

    def fail(self, request: Request, error: StagelineError) -> None:
        if output := self._live.pop(request.id, None):
            output.outcome = error
            self.ended.append(output)

    def fail_all(self, reason: str) -> None:
        for output in [*self._live.values()]:
            self.fail(output.request, StagelineError(reason))

    def settle(self) -> None:
        for output in self.ended:
            self._callbacks.call(output.settle)
        self.ended.clear()


def _logprobs_of(samples: Sequence[Sample]) -> list[float]:
    return [sample.logprob for sample in samples if sample.logprob is not None]


def _tops_of(samples: Sequence[Sample]) -> list[dict[int, float]]:
    return [dict(sample.top) for sample in samples]


def _notify_waiters(future: Future[Completion]) -> None:
    """Only after this does `concurrent.futures.wait` count a cancelled future as done."""
    if future.cancelled():
        future.set_running_or_notify_cancel()
