"""A request, and the response from its opening to its end."""

from collections.abc import AsyncIterator
from functools import cached_property
from itertools import count
from typing import Any

from pydantic import Field

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.text.chat.effort import EFFORTS
from coordinator.text.chat.tools import MAX_TOOLS
from coordinator.text.constraints.pool import Grammars
from coordinator.text.constraints.schemas import read_response_format
from stageline.server.apis.chat import agent_prompt, leave_out
from stageline.server.apis.exchange import Events, Exchange, named_event, new_id
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies, blocks
from stageline.server.apis.responses.history import History
from stageline.server.apis.responses.output import item_events, new_item_id
from stageline.server.apis.responses.tool_adapters import ToolAdapters
from stageline.server.apis.store import Shelf
from stageline.server.body import Json, member, unsupported
from stageline.server.errors import ApiError
from stages.errors import StagelineError

_ADVICE_OF = {"low": "Keep your answers short.", "medium": None, "high": "Answer in detail."}


class Responses(Exchange):
    input: Any
    previous_response_id: str | None = None
    store: bool = True
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = Field(default_factory=dict)
    text: Json = Field(default_factory=dict)
    include: list[Any] = Field(default_factory=list)
    chat_template_kwargs: Any = None

    @cached_property
    def history(self) -> History:
        return History(self.input, self.previous_response_id)

    @cached_property
    def adapters(self) -> ToolAdapters:
        return ToolAdapters(self.tools, self.history.added_tools())

    async def recall(self, shelf: Shelf) -> int:
        return await self.history.recall(shelf, keeps=self.store)

    def plan(self, llm: Model) -> tuple[list[Prompt], list[Sampling]]:
        self.ignore_others("reasoning", "effort")
        self.ignore_others("text", "format", "verbosity")
        if (verbosity := member(self.text, "verbosity", str, "medium")) not in _ADVICE_OF:
            raise unsupported("text.verbosity", verbosity)
        if (effort := self.reasoning.get("effort")) not in (None, *EFFORTS):
            raise unsupported("reasoning.effort", effort)
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", self.include)
        self.history.read()
        functions = self.adapters.functions
        self.ignored.update(leave_out(self.adapters.left_out, self.tool_choice, bool(functions)))
        instructions = filter(None, (self.instructions, _ADVICE_OF[verbosity]))
        opening = [{"role": "system", "content": text} for text in instructions]
        prompt = agent_prompt(
            llm,
            opening + self.history.messages(),
            [effort, "low"] if effort == "none" else [effort],
            tools=functions,
            tool_choice=self.adapters.choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        reply_format = read_response_format(self.text.get("format"))
        return [prompt], [self.sampling(max_tokens=self.max_output_tokens, **reply_format)]

    def compile_checks(self, replies: Replies, grammars: Grammars) -> None:
        self.adapters.compile(replies, grammars)

    async def whole(self, replies: Replies) -> Json:
        async for event in self._events(replies, self._opening(replies), is_live=False):
            last = event
        return last["response"]

    def events(self, replies: Replies) -> Events:
        response, numbers = self._opening(replies), count()

        def numbered(event: Json) -> bytes:
            return named_event(event | {"sequence_number": next(numbers)})

        async def written() -> AsyncIterator[bytes]:
            try:
                async for event in self._events(replies, response, is_live=True):
                    yield numbered(event)
            except StagelineError as error:
                code = "server_error" if isinstance(error, ApiError) else "invalid_prompt"
                response.update(status="failed", error={"code": code, "message": str(error)})
                yield numbered({"type": "response.failed", "response": response})

        progress = {"type": "response.in_progress", "response": response}
        return Events(written(), lambda: numbered(progress))

    def _opening(self, replies: Replies) -> Json:
        asked = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"}
        return {name: getattr(self, name) for name in asked} | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": replies.created,
            "model": replies.model,
            "status": "in_progress",
            "output": [],
            "text": {"format": {"type": "text"}} | self.text,
            "store": self.store,
            "previous_response_id": self.previous_response_id,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def _events(self, replies: Replies, response: Json, is_live: bool) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        output, item_id = response["output"], ""
        async for phase, part in blocks(self.adapters.adapted(replies.parts()), is_live):
            item_id = new_item_id(part) if phase == "open" else item_id
            for kind, fields in item_events(phase, part, item_id, self.adapters):
                yield {"type": f"response.{kind}", "output_index": len(output)} | fields
                if kind == "output_item.done":
                    output.append(fields["item"])
        await self.history.keep(response["id"], output)
        prompt, cached, generated, reasoning = replies.usage()
        is_cut = replies.completion().finish_reason == "length"
        response |= {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": generated,
                "output_tokens_details": {"reasoning_tokens": reasoning},
                "total_tokens": prompt + generated,
            },
        }
        yield {"type": f"response.{response['status']}", "response": response}
