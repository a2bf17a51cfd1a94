"""Anthropic's /v1/messages."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any

from pydantic import Field

from coordinator.frontend.prompt_reader import Prompt
from coordinator.sampling import Sampling
from coordinator.text.chat.effort import EFFORTS
from coordinator.text.chat.formats.reader import Part
from coordinator.text.chat.messages import text_of
from coordinator.text.chat.tools import MAX_TOOLS
from coordinator.text.constraints.schemas import read_response_format
from stageline.server.apis.chat import agent_prompt, leave_out, not_shown, with_reasoning_joined
from stageline.server.apis.exchange import Events, Exchange, named_event, new_id
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies, blocks
from stageline.server.body import MAX_ITEMS, Json, member, unsupported
from stageline.server.errors import describe_error
from stages.errors import StagelineError

_BILLING_LABEL = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
_CHOICE_OF = {"auto": "auto", "any": "required", "none": "none"}
_TOOL_CHANGES = ("tool_addition", "tool_removal")
_UNSAID = ("redacted_thinking", "fallback", "mcp_tool_listing", *_TOOL_CHANGES)
_DELTA_OF = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class Messages(Exchange):
    messages: list[Any] = Field(min_length=1, max_length=MAX_ITEMS)
    system: Any = None
    max_tokens: int | None = Field(default=None, ge=0)
    stop_sequences: Any = None
    tools: list[Any] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Json = Field(default_factory=lambda: {"type": "auto"})
    thinking: Json = Field(default_factory=lambda: {"type": "disabled"})
    output_config: Json = Field(default_factory=dict)
    output_format: Any = None
    chat_template_kwargs: Any = None

    def prompt(self, llm: Model) -> list[int]:
        self.ignore_others("output_config", "effort", "format")
        system = _instructions(self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [turn for message in _shown(self.messages) for turn in _chat_messages(message)]
        choice = _CHOICE_OF.get(member(self.tool_choice, "type", str), self.tool_choice)
        tools = _offered(self.tools, self.messages)
        functions = [_chat_tool(tool) for tool in tools if _is_function(tool)]
        others = [tool for tool in tools if not _is_function(tool)]
        self.ignored.update(leave_out(others, choice, bool(functions)))
        is_single = member(self.tool_choice, "disable_parallel_tool_use", bool, False)
        return agent_prompt(
            llm,
            messages,
            self._efforts(),
            tools=functions,
            tool_choice=choice,
            parallel_tool_calls=not is_single,
            chat_template_kwargs=self.chat_template_kwargs,
            continue_final_message=bool(messages) and messages[-1]["role"] == "assistant",
        )

    def plan(self, llm: Model) -> tuple[list[Prompt], list[Sampling]]:
        reply_format = read_response_format(self.output_config.get("format") or self.output_format)
        options = {"max_tokens": self.max_tokens, "stop": self.stop_sequences}
        return [self.prompt(llm)], [self.sampling(**options, **reply_format)]

    async def whole(self, replies: Replies) -> Json:
        runs = self._blocks(replies, is_live=False)
        content = [_block(part) async for phase, part in runs if phase == "close"]
        ending = _ending(replies)
        return _opening(replies) | ending["delta"] | {"content": content, "usage": ending["usage"]}

    def events(self, replies: Replies) -> Events:
        return Events(self._written(replies), lambda: named_event({"type": "ping"}))

    async def _written(self, replies: Replies) -> AsyncIterator[bytes]:
        yield named_event({"type": "message_start", "message": _opening(replies)})
        index = 0
        try:
            async for phase, part in self._blocks(replies, is_live=True):
                event: Json = {"type": "content_block_stop"}
                if phase == "open":
                    event = {"type": "content_block_start", "content_block": _block(part)}
                elif phase == "add":
                    kind, key = _DELTA_OF[part.kind]
                    event = {"type": "content_block_delta", "delta": {"type": kind, key: part.text}}
                yield named_event(event | {"index": index})
                index += phase == "close"
        except StagelineError as error:
            yield named_event(describe_error(error))
            return
        yield named_event({"type": "message_delta"} | _ending(replies))
        yield named_event({"type": "message_stop"})

    async def _blocks(self, replies: Replies, is_live: bool) -> AsyncIterator[tuple[str, Part]]:
        """Some models reason whatever they are told. A client that did not ask is not shown it."""
        async for phase, part in blocks(replies.parts(), is_live):
            if part.kind != "reasoning" or self.thinking["type"] != "disabled":
                yield phase, part

    def _efforts(self) -> list[str]:
        configs = [member(message, "output_config", dict, {}) for message in self.messages]
        efforts = (config.get("effort") for config in (*configs[::-1], self.output_config))
        effort = next(filter(None, efforts), None)
        if effort not in (None, *EFFORTS):
            raise unsupported("output_config.effort", effort)
        if member(self.thinking, "type", str) == "disabled":
            return ["none", effort or "low"]
        budget = member(self.thinking, "budget_tokens", int, 8192)
        return [effort or ("low" if budget < 4096 else "medium" if budget < 16384 else "high")]


def _opening(replies: Replies) -> Json:
    return {
        "id": new_id("msg_"),
        "type": "message",
        "role": "assistant",
        "model": replies.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": len(replies.streams[0].prompt_ids), "output_tokens": 0},
    }


def _ending(replies: Replies) -> Json:
    done, (prompt, cached, generated, _) = replies.completion(), replies.usage()
    reason = "tool_use" if done.tool_calls else "stop_sequence" if done.stop_string else "end_turn"
    reason = "max_tokens" if done.finish_reason == "length" else reason
    return {
        "delta": {"stop_reason": reason, "stop_sequence": done.stop_string},
        "usage": {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": generated,
        },
    }


def _block(part: Part) -> Json:
    if part.kind == "call":
        call = {"id": new_id("toolu_"), "name": part.name, "input": json.loads(part.text or "{}")}
        return {"type": "tool_use"} | call
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _instructions(system: Any) -> str:
    """A billing label differs from request to request, so no cached prefix would match."""
    return _BILLING_LABEL.sub("", text_of(system or ""))


def _offered(tools: list[Any], messages: list[Any]) -> list[Any]:
    """The tools as they stand after the conversation's additions and removals."""
    added: dict[str, Any] = {}
    is_removed: dict[str, bool] = {}
    for block in (block for message in messages for block in _blocks_of(message)):
        if member(block, "type", str) in _TOOL_CHANGES:
            change = member(block, "tool", dict)
            name = member(change.get("definition", change), "name", str, "")
            added |= {name: change["definition"]} if "definition" in change else {}
            is_removed[name] = block["type"] == "tool_removal"
    tools = [*(own for own in tools if member(own, "name", str, "") not in added), *added.values()]
    return [tool for tool in tools if not is_removed.get(tool.get("name"))]


def _blocks_of(message: Any) -> list[Any]:
    member(message, "role", str)
    return message["content"] if isinstance(message.get("content"), list) else []


def _shown(messages: list[Any]) -> list[Json]:
    """A system message may be for one turn only, or have nothing to say."""
    roles = [member(message, "role", str) for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    return [
        message
        for index, message in enumerate(messages)
        if message["role"] != "system" or message.get("content")
        if message.get("clear_at") != "next_user_message" or index >= last_user
    ]


def _is_function(tool: Any) -> bool:
    return member(tool, "type", str, "custom") == "custom"


def _chat_tool(tool: Any) -> Json:
    function = {key: tool[key] for key in ("name", "description", "strict") if tool.get(key)}
    if examples := member(tool, "input_examples", list, []):
        shown = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
        function["description"] = f"{member(tool, 'description', str, '')}\n\n{shown}".lstrip()
    schema = member(tool, "input_schema", dict)
    return {"type": "function", "function": function | {"parameters": schema}}


def _result(block: Json) -> Json:
    """A search for tools answers with references. Every tool is in the prompt, deferred or not."""
    content = block.get("content") or ""
    parts = [
        {"text": f"The tool {member(part, 'tool_name', str)} can be called."}
        if member(part, "type", str, "text") == "tool_reference"
        else part
        for part in (content if isinstance(content, list) else [{"text": text_of(content)}])
    ]
    if block.get("is_error"):
        lead = parts.pop(0)["text"] if isinstance(parts[0].get("text"), str) else ""
        parts.insert(0, {"text": f"Error: {lead}"})
    return {"role": "tool", "tool_call_id": member(block, "tool_use_id", str), "content": parts}


def _chat_messages(message: Any) -> list[Json]:
    """Results are blocks of a user's message here, and messages of their own in chat."""
    role, blocks = member(message, "role", str), message.get("content")
    if not isinstance(blocks, list):
        return [{"role": role, "content": text_of(blocks)}]
    results: list[Json] = []
    turn: Json = {"role": role, "content": [], "tool_calls": []}
    for block in blocks:
        kind = member(block, "type", str)
        if kind == "tool_result":
            results.append(_result(block))
        elif kind == "tool_use":
            function = {"name": block.get("name"), "arguments": block.get("input")}
            turn["tool_calls"].append({"id": member(block, "id", str), "function": function})
        elif kind == "thinking":
            turn.setdefault("reasoning_content", []).append(member(block, "thinking", str))
        elif kind == "compaction":
            turn["content"].append({"text": member(block, "content", str, "")})
        elif kind.endswith(("_tool_use", "_tool_result")):  # of a tool that a provider ran
            turn["content"].append({"text": not_shown(kind)})
        elif kind not in _UNSAID:
            turn["content"].append(block)
    is_needless = (results or role == "system") and not (turn["content"] or turn["tool_calls"])
    return results if is_needless else [*results, with_reasoning_joined(turn)]
