"""A small model that runs ahead of each stream, on an engine of its own."""

import contextlib
import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary, ref

from coordinator.engine.core import EngineCore
from coordinator.engine.runner import Command, Runner
from coordinator.frontend.input_processor import InputProcessor
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.results import Delta
from coordinator.sampling import Sampling
from coordinator.scheduler.drafters import check_guesses
from coordinator.scheduler.request import Guess, Guesses, Request
from coordinator.scheduler.speculation import HORIZON
from stages.errors import StagelineError

_LOGPROBS = tuple(map(math.log, (0.3, 0.6, 0.9)))  # for each level of sureness but the first
_MOST_BEHIND = 4
_SAMPLING = Sampling(logprobs=True)


@dataclass(eq=False)
class _Run:
    """The small model's own continuation."""

    output: OutputProcessor
    has_ended: bool = False


class DraftModel:
    """Its guesses reach the main core as commands, so no Step waits for a draft.

    It samples with the stream's own seed, which makes the two agree more often. Its state belongs
    to the main runner's thread.
    """

    def __init__(self, runner: Runner, inputs: InputProcessor, vocab_size: int) -> None:
        self._runner, self._inputs, self._vocab_size = runner, inputs, vocab_size
        self._runs: WeakKeyDictionary[Request, _Run] = WeakKeyDictionary()

    def follow(self, request: Request, tell: Callable[[Command], None]) -> None:
        """Begin a new run if the last one has gone wrong, fallen behind or been used up."""
        ahead, is_wrong, num_behind = check_guesses(request)
        if run := self._runs.get(request):
            is_spent = run.has_ended and len(ahead) < HORIZON // 2
            if not (request.guesses.tokens and (is_wrong or num_behind > _MOST_BEHIND or is_spent)):
                return
            run.output.future.cancel()
        if not request.finish_reason:
            self._start(request, ahead, tell)

    def _start(self, request: Request, ahead: list[Guess], tell: Callable[[Command], None]) -> None:
        """It keeps the guesses that are still ahead, and its prefix cache has most of the rest."""
        kept = [(token_id, len(_LOGPROBS)) for token_id in request.drafts] + ahead
        inputs, token_ids = self._inputs, request.token_ids + [token for token, _ in kept]
        limit = min(request.max_length - 1, inputs.plan.longest_sequence)
        own = Request(
            token_ids,
            max_length=min(len(token_ids) + HORIZON // 2, limit),
            pick=request.pick._replace(logprobs=True, num_top=0, logits_edit=None),
            seed=request.seed,
            uniforms=request.uniforms[len(token_ids) - request.num_prompt :],
            rope_switch=inputs.rope_switch,
            cache_salt=request.cache_salt,
        )
        output, guesses = OutputProcessor(own, _SAMPLING), Guesses(len(request.token_ids), kept)
        self._runs[request] = _Run(output)
        tell(lambda core: core.set_guesses(request, guesses))
        followed = ref(request)  # or its run would keep it in `_runs` for ever
        output.on_delta = lambda delta: tell(partial(self._extend, followed, own, delta))
        if own.needs_computing and max(token_ids) < inputs.vocab_size:
            with contextlib.suppress(StagelineError):  # the stream goes on without drafts
                self._runner.submit([output])

    def _extend(self, followed: ref[Request], own: Request, delta: Delta, core: EngineCore) -> None:
        request = followed()
        if request is None or (run := self._runs[request]).output.request is not own:
            return
        new = [
            (min(token_id, self._vocab_size - 1), bisect_right(_LOGPROBS, logprob))
            for token_id, logprob in zip(delta.token_ids, delta.logprobs or ())
        ]
        first, guesses = request.guesses
        core.set_guesses(request, Guesses(first, [*guesses, *new]))
        run.has_ended = delta.finish_reason is not None
