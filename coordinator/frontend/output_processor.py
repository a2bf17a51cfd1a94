"""A request as its caller sees it: samples turn into text, deltas and a Completion."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError

from coordinator.chat_reply import ChatReply
from coordinator.frontend.logits_processor import LogitsProcessor
from coordinator.results import Completion, Delta
from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from coordinator.text.reply import ReplyText
from stages.errors import StagelineError
from stages.step import Sample


class OutputProcessor:
    """The engine's thread feeds it. Any thread may wait on `future`."""

    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        reply: ReplyText | None,
        chat: ChatReply | None = None,
    ) -> None:
        self.request = request
        self.future: Future[Completion] = Future()
        self.owner: object = None  # kept alive meanwhile: a Coordinator closes once it is dropped
        self.on_delta: Callable[[Delta], None] | None = None
        self.scores: list[Sample] = []
        self._sampling = sampling
        self._reply, self._chat = reply, chat
        self._echo = self._reply.echo() if self._reply and sampling.echo else ""
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._samples: list[Sample] | None = [] if sampling.wants_logprobs else None
        self._first_token_s: float | None = None

    def feed(self, samples: Sequence[Sample], finish_reason: str | None, now_s: float) -> bool:
        """Returns whether it has ended. Tokens are read one by one, however many came at once."""
        if finish_reason == "error":
            self.fail(self._explain_error())
            return True
        if len(samples) == 1 and self._token_ids:  # the usual case
            finish_reason = self._take(samples[0], finish_reason)
        else:
            finish_reason = self._take_each(samples, finish_reason, now_s)
        if finish_reason:
            with contextlib.suppress(InvalidStateError):  # cancelled by the caller just now
                self.future.set_result(self._completion(finish_reason, now_s))
        return bool(finish_reason)

    def fail(self, error: StagelineError) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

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

    def _explain_error(self) -> StagelineError:
        steer = self.request.steer
        return (isinstance(steer, LogitsProcessor) and steer.error) or StagelineError(
            f"The logits after {len(self.request.token_ids)} tokens are not finite. "
            "Check that the model file is intact, or try dtype='float32'."
        )

    def _take(self, sample: Sample | None, finish_reason: str | None) -> str | None:
        """Pass on at most one token. Returns why the reply ends, if it does."""
        reply, text = self._reply, ""
        if sample and (token_id := sample.token_id) is not None:
            self._token_ids.append(token_id)
            if self._samples is not None:
                self._samples.append(sample)
            if reply and finish_reason != "stop":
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
        if self.on_delta is not None:
            self.on_delta(delta)
        return delta.finish_reason

    def _completion(self, finish_reason: str, now_s: float) -> Completion:
        request, first_token_s = self.request, self._first_token_s or now_s
        has_scores = request.scores_prompt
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
            prompt_logprobs=self._logprobs(self.scores) if has_scores else None,
            prompt_top_logprobs=self._top(self.scores) if has_scores else None,
        )
        if self._chat is None or self._reply is None:
            return completion
        return self._chat.complete(completion, self._reply.stop_string)

    def _logprobs(self, samples: Sequence[Sample]) -> list[float] | None:
        if self._samples is None:
            return None
        return [sample.logprob for sample in samples if sample.logprob is not None]

    def _top(self, samples: Sequence[Sample]) -> list[dict[int, float]] | None:
        return [dict(sample.top) for sample in samples] if self._sampling.top_logprobs else None
