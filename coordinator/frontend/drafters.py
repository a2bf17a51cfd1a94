"""Where drafts come from: the request's own text, or a small model."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle
from weakref import WeakKeyDictionary

from coordinator.engine.runner import Engine
from coordinator.frontend.input_processor import InputProcessor
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.results import Delta
from coordinator.sampling import Sampling
from coordinator.scheduler.request import Request
from coordinator.scheduler.speculation import HORIZON, Guess
from stages.errors import StagelineError

_MATCHES = (2, 3, 4, 8)  # tokens that must match, for each level of sureness
_LOGPROBS = tuple(map(math.log, (0.3, 0.6, 0.9)))  # likewise, from the second level on
_MOST_BEHIND = 4


class NgramDrafter:
    """Guesses that the text goes on as it did the last time that it ended this way.

    A token is one character of a string, so the search runs in C and needs no index.
    """

    def __init__(self) -> None:
        self._texts: WeakKeyDictionary[Request, str] = WeakKeyDictionary()

    def __call__(self, request: Request) -> Iterator[Guess]:
        text = self._texts.get(request, "")
        self._texts[request] = text = text + "".join(map(chr, request.token_ids[len(text) :]))
        text += "".join(map(chr, request.drafts))
        start = length = 0
        for size in _MATCHES:
            if size >= len(text) or (at := text.rfind(text[-size:], 0, len(text) - 1)) < 0:
                break
            start, length = at + size, size
        for index, character in enumerate(cycle(text[start : start + HORIZON] if length else "")):
            yield ord(character), bisect_right(_MATCHES, length + index) - 1


@dataclass
class _Run:
    """The small model's own continuation. Its engine's thread appends to `guesses`."""

    job: OutputProcessor
    first: int  # the position of the first guess
    guesses: list[Guess] = field(default_factory=list)


class ModelDrafter:
    """Runs ahead of each stream on an engine of its own, so that no Step waits for a draft.

    It samples with the stream's own uniform numbers, which makes the two agree more often.
    """

    def __init__(self, engine: Engine, input_processor: InputProcessor, vocab_size: int) -> None:
        self.on_guess: Callable[[], None] = lambda: None
        self._engine, self._input_processor, self._vocab_size = engine, input_processor, vocab_size
        self._runs: WeakKeyDictionary[Request, _Run] = WeakKeyDictionary()

    def __call__(self, request: Request) -> list[Guess]:
        run, stop = self._runs.get(request), len(request.token_ids) + len(request.drafts)
        if run is None:
            self._start(request, [])
            return []
        is_done, guesses = run.job.future.done(), run.guesses[:]
        known = request.tokens(run.first, stop)
        is_wrong = any(guess != truth for (guess, _), truth in zip(guesses, known))
        ahead = [] if is_wrong else guesses[len(known) :]
        is_behind = bool(guesses) and len(known) > len(guesses) + _MOST_BEHIND
        is_spent = is_done and bool(guesses) and len(ahead) < HORIZON // 2
        if is_wrong or is_behind or is_spent:
            self._engine.cancel(run.job)
            self._start(request, ahead)
        return ahead

    def _start(self, request: Request, ahead: list[Guess]) -> None:
        """It keeps the guesses that are still ahead, and its prefix cache has most of the rest."""
        guesses = [(token_id, len(_LOGPROBS)) for token_id in request.drafts] + ahead
        input_processor, token_ids = (
            self._input_processor,
            request.token_ids + [token for token, _ in guesses],
        )
        limit = min(request.max_length - 1, input_processor.plan.longest_sequence)
        own = Request(
            token_ids,
            max_length=min(len(token_ids) + HORIZON // 2, limit),
            pick=request.pick._replace(logprobs=True, num_top=0),
            uniform_at=request.uniform_at,
            rope_switch=input_processor.rope_switch,
            cache_salt=request.cache_salt,
        )
        job = OutputProcessor(own, Sampling(logprobs=True), None)
        run = self._runs[request] = _Run(job, len(request.token_ids), guesses)

        def note(delta: Delta) -> None:
            for token_id, logprob in zip(delta.token_ids, delta.logprobs or ()):
                guesses.append(
                    (min(token_id, self._vocab_size - 1), bisect_right(_LOGPROBS, logprob))
                )
                self.on_guess()

        run.job.on_delta = note
        if max(token_ids) < input_processor.vocab_size:
            try:
                self._engine.submit([run.job])
            except StagelineError as error:  # the stream goes on without drafts
                run.job.fail(error)
