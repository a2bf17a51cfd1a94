"""The Python API."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from cluster.pipeline import StageFactory
from coordinator.deployment.startup import Started, start
from coordinator.deployment.status import report
from coordinator.frontend.output_processor import OutputProcessor
from coordinator.frontend.prompt_reader import Prompt
from coordinator.progress import Progress
from coordinator.results import Completion, Status, StepRecord
from coordinator.sampling import Sampling
from coordinator.settings import Settings
from coordinator.streams import AsyncStream, Stream
from coordinator.text.chat.template import Message
from stages.errors import StagelineError
from stages.stage import Stage

_SCORING = Sampling(max_tokens=0, echo=True, logprobs=True)
Samplings = Sampling | Sequence[Sampling] | None


class Coordinator:
    """A model running on a pipeline of stages. It is safe to share between threads.

    `model` is a Hub id, a folder or a file, and the keywords are those of `Settings`. The stages
    are loaded when this returns. `close`, or the end of a `with` block, releases them.

    Each method has an asyncio twin, whose name begins with "a".
    """

    _make_stage: StageFactory = Stage

    def __init__(
        self, model: str | os.PathLike[str], *, progress: Progress | None = None, **settings: Any
    ) -> None:
        if not isinstance(model, str | os.PathLike):
            raise StagelineError(f"The model is {model!r:.80}; give a Hub id, a folder or a file.")
        self.settings = Settings(**settings)
        make_stage = type(self)._make_stage
        self._model = os.fspath(model)
        started = start(self._model, self.settings, make_stage, progress or Progress())
        self._started, self._runner, self._inputs = started, started.runner, started.inputs
        self._close = weakref.finalize(self, started.close)
        self.tokenizer, self.vocab_size = self._inputs.tokenizer, self._inputs.vocab_size
        self.context = self._inputs.plan.context

    def generate(self, prompt: Prompt, sampling: Sampling | None = None) -> Completion:
        """Continue text or token ids."""
        return self._run([self._inputs.process(prompt, sampling)])[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], sampling: Samplings = None
    ) -> list[Completion]:
        """Continue all the prompts together. A bad one is refused before any starts."""
        return self._run(self._inputs.process_all(prompts, sampling))

    def submit(self, prompt: Prompt, sampling: Sampling | None = None) -> Future[Completion]:
        """Start a request without waiting for it. Cancelling the future cancels the request.

        The future's callbacks run on a thread of their own, and must not wait for a reply.
        """
        output = self._inputs.process(prompt, sampling)
        output.owner = self
        with self._submitted([output]):
            return output.future

    def stream(self, prompt: Prompt, sampling: Sampling | None = None) -> Stream:
        """Yield a Delta for each token. Closing the stream cancels the request."""
        self._started.callbacks.check_may_wait()
        return Stream(self, self._runner.submit, self._inputs.process(prompt, sampling))

    def chat(
        self, messages: Sequence[Message], sampling: Sampling | None = None, **variables: Any
    ) -> Completion:
        """Reply to a conversation. The keywords go to the chat template."""
        return self.generate(self.chat_prompt(messages, **variables), sampling)

    def chat_prompt(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """A conversation's token ids, for `stream` or `generate_batch`."""
        return self._inputs.chat_prompt(messages, variables)

    def score(self, prompt: Prompt) -> list[float]:
        """The log-probability of each token after the first."""
        return self.generate(prompt, _SCORING).prompt_logprobs or []

    def score_batch(self, prompts: Iterable[Prompt]) -> list[list[float]]:
        return [done.prompt_logprobs or [] for done in self.generate_batch(prompts, _SCORING)]

    async def agenerate(self, prompt: Prompt, sampling: Sampling | None = None) -> Completion:
        return (await self._arun([self._inputs.process(prompt, sampling)]))[0]

    async def agenerate_batch(
        self, prompts: Iterable[Prompt], sampling: Samplings = None
    ) -> list[Completion]:
        return await self._arun(self._inputs.process_all(prompts, sampling))

    def astream(self, prompt: Prompt, sampling: Sampling | None = None) -> AsyncStream:
        return AsyncStream(self, self._runner.submit, self._inputs.process(prompt, sampling))

    def astream_choices(
        self, prompts: Sequence[Prompt], choices: Sequence[Sampling], abandoned: threading.Event
    ) -> list[AsyncStream]:
        """For the server: each prompt with each of `Sampling.choices`, as one request."""
        outputs = self._inputs.choices(prompts, choices, abandoned)
        return [AsyncStream(self, self._runner.submit, output) for output in outputs]

    async def achat(
        self, messages: Sequence[Message], sampling: Sampling | None = None, **variables: Any
    ) -> Completion:
        return await self.agenerate(self.chat_prompt(messages, **variables), sampling)

    async def ascore(self, prompt: Prompt) -> list[float]:
        return (await self.agenerate(prompt, _SCORING)).prompt_logprobs or []

    async def ascore_batch(self, prompts: Iterable[Prompt]) -> list[list[float]]:
        completions = await self.agenerate_batch(prompts, _SCORING)
        return [done.prompt_logprobs or [] for done in completions]

    async def asave_prefix(
        self, prompt: Prompt, path: str | os.PathLike[str], *, note: str = "", cache_salt: str = ""
    ) -> int:
        return await asyncio.to_thread(
            self.save_prefix, prompt, path, note=note, cache_salt=cache_salt
        )

    async def aload_prefix(self, path: str | os.PathLike[str], *, cache_salt: str = "") -> int:
        return await asyncio.to_thread(self.load_prefix, path, cache_salt=cache_salt)

    def save_prefix(
        self, prompt: Prompt, path: str | os.PathLike[str], *, note: str = "", cache_salt: str = ""
    ) -> int:
        """Write the KV of a prompt's whole blocks of 16 tokens. Returns how many tokens that is.

        The note is stored with it, as text. With a salt, it loads only under the same one.
        """
        sampling = Sampling(max_tokens=0, cache_salt=cache_salt)
        token_ids = self._inputs.process(prompt, sampling).request.token_ids
        self._started.callbacks.check_may_wait()
        return self._started.prefixes.save(token_ids, path, str(note), sampling.cache_salt)

    def load_prefix(self, path: str | os.PathLike[str], *, cache_salt: str = "") -> int:
        """Cache a saved prefix for requests with this salt. Returns its length in tokens."""
        self._started.callbacks.check_may_wait()
        return self._started.prefixes.load(path, Sampling(cache_salt=cache_salt).cache_salt)

    def status(self) -> Status:
        started = self._started
        parts = (started.source, self._runner, started.router, started.drafter, started.upkeep)
        return report(self._model, *parts)

    def drain(self, node: str) -> None:
        """Move every layer off the node at this address, and keep them off until `restore`.

        Requests pause, then go on. If the layers fit nowhere else, nothing changes.
        """
        self._started.upkeep.drain(node)

    def restore(self, node: str) -> None:
        """Offer the pipeline a node that was drained or lost, or has just joined."""
        self._started.upkeep.restore(node)

    def watch_steps(self, watcher: Callable[[StepRecord], None]) -> None:
        """Tell it of every Step from now on. Replies end on its thread, so keep it short."""
        for runner in self._started.runners:
            runner.watchers.append(watcher)

    def close(self) -> None:
        """Fail any waiting callers and release the stages. A Ray that the caller started stays."""
        self._close()

    async def adrain(self, node: str) -> None:
        await asyncio.to_thread(self.drain, node)

    async def arestore(self, node: str) -> None:
        await asyncio.to_thread(self.restore, node)

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> "Coordinator":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> "Coordinator":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    def _run(self, outputs: list[OutputProcessor]) -> list[Completion]:
        self._started.callbacks.check_may_wait()
        with self._submitted(outputs):
            return [output.future.result() for output in outputs]

    async def _arun(self, outputs: list[OutputProcessor]) -> list[Completion]:
        self._started.callbacks.check_may_wait()
        with self._submitted(outputs):
            return [await asyncio.wrap_future(output.future) for output in outputs]

    @contextlib.contextmanager
    def _submitted(self, outputs: list[OutputProcessor]) -> Iterator[None]:
        """An error or an interrupt cancels what is left, and the pipeline goes on."""
        try:
            self._runner.submit(outputs)
            yield
        except BaseException:
            for output in outputs:
                output.future.cancel()
            raise


def parts_of(llm: Coordinator) -> Started:
    """For replicas, batch jobs and --prompt-cache, which need more than the public methods."""
    return llm._started


def token_ids_of(llm: Coordinator, prompt: Prompt) -> list[int]:
    """As a request would have them."""
    return llm._inputs.process(prompt, Sampling(max_tokens=0)).request.token_ids


def cross_every_stage(llm: Coordinator) -> None:
    """Only a prompt that is long enough to be handed off goes through a prefill side."""
    status = llm.status()
    length = llm.settings.handoff_tokens + 1 if status.prefill_stages else 1
    room = min(status.context, status.kv_tokens) - 1
    llm.generate([0] * (length if length <= room else 1), Sampling(max_tokens=1))


def awaits_node(llm: Coordinator) -> bool:
    """Whether the main pipeline waits for a node to join. Unlike `status`, this never blocks."""
    return llm._runner.deployment.awaits_node


def failure_of(llm: Coordinator) -> str | None:
    """Why the main pipeline has given up, unless its owner closed it. This never blocks."""
    error = llm._runner.error
    return error if llm._close.alive else None
