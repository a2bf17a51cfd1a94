"""The replies to one HTTP request, while they are generated."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from coordinator.chat_reply import ChatDelta
from coordinator.coordinator import Coordinator
from coordinator.intake import Prompt
from coordinator.results import Delta
from coordinator.sampling import Sampling
from coordinator.streams import AsyncStream
from coordinator.text.formats.reader import Part
from stageline.server.errors import ApiError
from stageline.server.metrics import Metrics
from stages.errors import StagelineError

_MAX_PROMPT_TOKENS = 1 << 24  # of all its replies together


class Generation:
    def __init__(self, llm: Coordinator, model: str, metrics: Metrics, arrived_s: float) -> None:
        self.model, self.tokenizer, self.created = model, llm.tokenizer, int(time.time())
        self.streams: list[AsyncStream] = []  # prompt by prompt, and within that choice by choice
        self._llm, self._metrics, self._arrived_s = llm, metrics, arrived_s
        self._num_choices = 1
        self._readers: list[asyncio.Task[None]] = []

    def start(self, prompts: Sequence[Prompt], samplings: Sequence[Sampling]) -> None:
        """Checks and submits the replies. Call `close` afterwards, even if this fails."""
        self._num_choices, num_tokens = len(samplings), 0
        for prompt in prompts:
            self.streams.append(self._llm.astream(prompt, samplings[0]))
            token_ids = self.streams[-1].prompt_ids
            num_tokens += len(token_ids) * len(samplings)
            if num_tokens > _MAX_PROMPT_TOKENS:
                raise StagelineError(
                    f"The prompts times n come to over {_MAX_PROMPT_TOKENS:,} tokens. "
                    "Send them in several requests."
                )
            again = token_ids if isinstance(prompt, str) else prompt
            self.streams += [self._llm.astream(again, sampling) for sampling in samplings[1:]]

    def close(self) -> None:
        """Cancels whatever still runs, which frees its KV."""
        for stream in self.streams:
            stream.close()
        for reader in self._readers:
            reader.cancel()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each with its stream's index, in the order that they come."""
        if len(self.streams) == 1:
            async for delta in self._read(self.streams[0]):
                yield 0, delta
            return
        queue: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue()

        async def forward(index: int) -> None:
            try:
                async for delta in self._read(self.streams[index]):
                    queue.put_nowait((index, delta))
                queue.put_nowait(None)
            except Exception as error:
                queue.put_nowait(error)

        self._readers = [asyncio.create_task(forward(i)) for i in range(len(self.streams))]
        for _ in self._readers:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item

    async def blocks(
        self, convert: Callable[[Part], Part] = lambda part: part
    ) -> AsyncIterator[tuple[str, Part]]:
        """A chat reply as runs of a kind: "open", an "add" for each piece, and "close"."""
        run: list[Part] = []
        async for _, delta in self.deltas():
            assert isinstance(delta, ChatDelta)
            for part in map(convert, delta.parts):
                if run and run[0].kind != part.kind:
                    yield "close", _join(run)
                if not run:
                    yield "open", part._replace(text="")
                run.append(part)
                yield "add", part
                if part.kind == "call":
                    yield "close", _join(run)
        if run:
            yield "close", _join(run)

    def completion(self, index: int = 0) -> Any:
        """Once the deltas have run out. For a chat prompt it is a ChatCompletion."""
        return self.streams[index].completion

    def usage(self) -> tuple[int, int, int, int]:
        """Prompt, cached, generated and reasoning tokens. A prompt counts once for its choices."""
        completions = [self.completion(index) for index in range(len(self.streams))]
        firsts = completions[:: self._num_choices]
        return (
            sum(done.prompt_tokens for done in firsts),
            sum(done.cached_tokens for done in firsts),
            sum(len(done.token_ids) for done in completions),
            sum(getattr(done, "reasoning_tokens", 0) for done in completions),
        )

    async def _read(self, stream: AsyncStream) -> AsyncIterator[Delta]:
        is_first = True
        try:
            async for delta in stream:
                if is_first:
                    self._metrics.saw_first_token(time.monotonic() - self._arrived_s)
                is_first = False
                yield delta
        except StagelineError as error:
            status = await asyncio.to_thread(self._llm.status)
            raise ApiError(500 if status.error is None else 503, str(error)) from None
        if stream.completion is not None:
            self._metrics.saw_completion(stream.completion)


def _join(run: list[Part]) -> Part:
    """Empties the list."""
    whole = run[0]._replace(text="".join(part.text for part in run))
    run.clear()
    return whole
