"""/v1/responses, stateless: each request brings its whole conversation."""

from collections.abc import AsyncIterator, Iterator
from itertools import count
from typing import Any, ClassVar

from pydantic import Field

from coordinator.coordinator import Coordinator
from coordinator.intake import Prompt
from coordinator.sampling import Sampling
from coordinator.text.conversation import EFFORTS
from coordinator.text.formats.reader import Part
from coordinator.text.messages import text_of
from coordinator.text.schemas import read_response_format
from stageline.server.body import MAX_ITEMS, member, only, unsupported
from stageline.server.chat import agent_prompt
from stageline.server.choices import Json
from stageline.server.exchange import Exchange, named_event, new_id
from stageline.server.generation import Generation
from stages.errors import StagelineError

_TEXT_TYPE = {"content": "output_text", "reasoning": "reasoning_text"}
_PREFIX = {"content": "msg_", "reasoning": "rs_", "call": "fc_"}


class Responses(Exchange):
    neutral: ClassVar[Json] = {"background": False, "top_logprobs": 0, "truncation": "disabled"}

    input: Any
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Any] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Json = Field(default_factory=dict)
    text: Json = Field(default_factory=dict)
    include: list[Any] = Field(default_factory=list)
    stream_options: Json = Field(default_factory=dict)
    chat_template_kwargs: Any = None

    def plan(self, llm: Coordinator) -> tuple[list[Prompt], list[Sampling]]:
        only(self.reasoning, "reasoning", "effort", "summary", "generate_summary")
        only(self.text, "text", "format", "verbosity")
        if self.text.get("verbosity") not in (None, "medium"):
            raise unsupported("text.verbosity", self.text["verbosity"])
        if (effort := self.reasoning.get("effort")) not in (None, *EFFORTS):
            raise unsupported("reasoning.effort", effort)
        if "message.output_text.logprobs" in self.include:
            raise unsupported("include", self.include)
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        prompt = agent_prompt(
            llm,
            opening + _messages(self.input),
            [effort, "low"] if effort == "none" else [effort],
            tools=[*map(_chat_tool, self.tools)],
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        reply_format = read_response_format(self.text.get("format"))
        return [prompt], [self.sampling(max_tokens=self.max_output_tokens, **reply_format)]

    async def whole(self, generation: Generation) -> Json:
        async for event in self._events(generation, self._opening(generation)):
            last = event
        return last["response"]

    async def events(self, generation: Generation) -> AsyncIterator[str]:
        response, numbers = self._opening(generation), count()
        try:
            async for event in self._events(generation, response):
                yield named_event(event | {"sequence_number": next(numbers)})
        except StagelineError as error:
            response |= {
                "status": "failed",
                "error": {"code": "server_error", "message": str(error)},
            }
            event = {"type": "response.failed", "response": response}
            yield named_event(event | {"sequence_number": next(numbers)})

    def _opening(self, generation: Generation) -> Json:
        asked = {"instructions", "max_output_tokens", "parallel_tool_calls", "tool_choice", "tools"}
        return {name: getattr(self, name) for name in asked} | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "in_progress",
            "output": [],
            "text": {"format": {"type": "text"}} | self.text,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    async def _events(self, generation: Generation, response: Json) -> AsyncIterator[Json]:
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}
        output, item_id = response["output"], ""
        async for phase, part in generation.blocks():
            item_id = new_id(_PREFIX[part.kind]) if phase == "open" else item_id
            for kind, fields in _item_events(phase, part, item_id):
                yield {"type": f"response.{kind}", "output_index": len(output)} | fields
            if phase == "close":
                output.append(_item(part, item_id, is_whole=True))
        prompt, cached, generated, reasoning = generation.usage()
        is_cut = generation.completion().finish_reason == "length"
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


def _item_events(phase: str, part: Part, item_id: str) -> Iterator[tuple[str, Json]]:
    is_call = part.kind == "call"
    stem = "function_call_arguments" if is_call else _TEXT_TYPE[part.kind]
    place = {"item_id": item_id} | ({} if is_call else {"content_index": 0})
    scored: Json = place | ({"logprobs": []} if part.kind == "content" else {})
    if phase == "open":
        yield "output_item.added", {"item": _item(part, item_id, is_whole=False)}
        if not is_call:
            yield "content_part.added", place | {"part": _text_part(part)}
    elif phase == "add":
        yield f"{stem}.delta", scored | {"delta": part.text}
    else:
        whole = {"name": part.name, "arguments": part.text} if is_call else {"text": part.text}
        yield f"{stem}.done", scored | whole
        if not is_call:
            yield "content_part.done", place | {"part": _text_part(part)}
        yield "output_item.done", {"item": _item(part, item_id, is_whole=True)}


def _item(part: Part, item_id: str, is_whole: bool) -> Json:
    item: Json = {"id": item_id, "status": "completed" if is_whole else "in_progress"}
    if part.kind == "call":
        call = {"call_id": item_id.replace("fc_", "call_"), "name": part.name}
        return item | call | {"type": "function_call", "arguments": part.text}
    item["content"] = [_text_part(part)] if is_whole else []
    if part.kind == "reasoning":
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _text_part(part: Part) -> Json:
    more: Json = {"annotations": []} if part.kind == "content" else {}
    return {"type": _TEXT_TYPE[part.kind], "text": part.text} | more


def _chat_tool(tool: Any) -> Json:
    if member(tool, "type", str) != "function":
        raise StagelineError(
            f"The tool type {tool['type']!r:.40} is not supported; use 'function'."
        )
    keys = ("name", "description", "parameters", "strict")
    function = {key: tool[key] for key in keys if tool.get(key) is not None}
    return {"type": "function", "function": function}


def _messages(items: Any) -> list[Json]:
    """An assistant's reasoning, text and calls are separate items here, and one message in chat."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not isinstance(items, list) or not 0 < len(items) <= MAX_ITEMS:
        raise StagelineError(f"input={items!r:.80}; give text, or 1 to {MAX_ITEMS:,} items.")
    messages: list[Json] = []

    def assistant() -> Json:
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for item in items:
        kind = member(item, "type", str, "message")
        if kind == "message" and member(item, "role", str) == "assistant":
            assistant()["content"].append({"text": text_of(item.get("content"))})
        elif kind == "message":
            messages.append({"role": item["role"], "content": item.get("content")})
        elif kind == "reasoning":
            assistant()["reasoning_content"] = text_of(item.get("content") or [])
        elif kind == "function_call":
            assistant()["tool_calls"].append({"id": member(item, "call_id", str), "function": item})
        elif kind == "function_call_output":
            result = {"tool_call_id": member(item, "call_id", str), "content": item.get("output")}
            messages.append({"role": "tool"} | result)
        else:
            if "image" in kind or "audio" in kind:
                text_of([item])  # which says that only text is supported
            raise StagelineError(
                f"The input item type {kind!r:.40} is not supported; use message, reasoning, "
                "function_call and function_call_output."
            )
    return messages
