"""The replies to one request, while they are generated."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from coordinator.chat_reply import ChatDelta
from coordinator.frontend.prompt_reader import Prompt
from coordinator.results import Delta
from coordinator.sampling import Sampling
from coordinator.streams import AsyncStream
from coordinator.text.chat.formats.reader import Part
from stageline.server.apis.model import Model


class Replies:
    def __init__(self, llm: Model, model: str, salt: str = "") -> None:
        self.model, self.tokenizer, self.created = model, llm.tokenizer, int(time.time())
        self.streams: list[AsyncStream] = []  # prompt by prompt, and within that choice by choice
        self.abandoned = threading.Event()  # it tells the thread that prepares it to stop
        self._llm, self.salt = llm, salt
        self._num_choices, self._shares_scores = 1, False
        self._readers: list[asyncio.Task[None]] = []

    def start(self, prompts: Sequence[Prompt], choices: Sequence[Sampling]) -> None:
        """Checks and submits the replies. Call `close` afterwards, even if this fails."""
        first = choices[0]
        self._num_choices, self._shares_scores = len(choices), first.num_prompt_top is not None
        salt = {"cache_salt": self.salt + first.cache_salt}
        choices = [own.model_copy(update=salt) for own in choices]
        self.streams = self._llm.astream_choices(prompts, choices, self.abandoned)
        if self.abandoned.is_set():  # `close` may have missed them
            self._close_streams()

    def close(self) -> None:
        """Cancels whatever is still being prepared or runs, which frees its KV."""
        self.abandoned.set()
        self._close_streams()
        for reader in self._readers:
            reader.cancel()

    async def deltas(self) -> AsyncIterator[tuple[int, Delta]]:
        """Each with its stream's index, in the order that they come.

        The choice that scores a prompt is the first of that prompt's to be heard.
        """
        if len(self.streams) == 1:
            async for delta in self._read(self.streams[0]):
                yield 0, delta
                await asyncio.sleep(0)
            return
        queue: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue()
        scored = [asyncio.Event() for _ in self.streams[:: self._num_choices]]

        async def forward(index: int) -> None:
            prompt, choice = divmod(index, self._num_choices)
            try:
                if choice and self._shares_scores:
                    await scored[prompt].wait()
                async for delta in self._read(self.streams[index]):
                    queue.put_nowait((index, delta))
                    scored[prompt].set()
                queue.put_nowait(None)
            except Exception as error:
                queue.put_nowait(error)

        self._readers = [asyncio.create_task(forward(i)) for i in range(len(self.streams))]
        for _ in self._readers:
            while item := await queue.get():
                if isinstance(item, Exception):
                    raise item
                yield item
                await asyncio.sleep(0)  # a backlog must not keep other requests waiting

    async def parts(self) -> AsyncIterator[Part]:
        """Of the one reply to a chat."""
        async for _, delta in self.deltas():
            assert isinstance(delta, ChatDelta)
            for part in delta.parts:
                yield part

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

    def _close_streams(self) -> None:
        for stream in self.streams:
            stream.close()

    def _read(self, stream: AsyncStream) -> AsyncIterator[Delta]:
        return stream


async def blocks(parts: AsyncIterator[Part], is_live: bool) -> AsyncIterator[tuple[str, Part]]:
    """Runs of a kind: "open", an "add" for each piece, and "close" with the whole text.

    All of a call's are of the kind "call", except that a "broken_call" may close it. Unless the
    reply is live, a call has no pieces and a broken one does not show.
    """
    run: list[Part] = []
    async for part in parts:
        if not is_live and part.kind in ("call_start", "arguments", "broken_call"):
            continue
        if run and run[0].kind != part.kind:
            yield "close", _join(run)
        if part.kind in ("reasoning", "content"):
            if not run:
                yield "open", part._replace(text="")
            run.append(part)
            yield "add", part
        elif part.kind in ("call_start", "arguments"):
            yield "open" if part.kind == "call_start" else "add", part._replace(kind="call")
        else:
            if not is_live:
                yield "open", part._replace(text="")
            yield "close", part
    if run:
        yield "close", _join(run)


def _join(run: list[Part]) -> Part:
    """Empties the list."""
    whole = run[0]._replace(text="".join(part.text for part in run))
    run.clear()
    return whole
