"""/v1/chat/completions, and the path to a prompt that the other chat APIs share."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from coordinator.chat_reply import ChatDelta
from coordinator.frontend.prompt_reader import Prompt
from coordinator.text.chat.conversation import chat_keywords
from coordinator.text.chat.effort import efforts_of
from coordinator.text.chat.formats.history import joined
from coordinator.text.tokenizer import Tokenizer
from stageline.server.apis.choices import Choices, spell
from stageline.server.apis.exchange import new_id
from stageline.server.apis.model import Model
from stageline.server.apis.replies import Replies
from stageline.server.body import MAX_ITEMS, Body, Json, member
from stageline.server.encoding import Items
from stages.errors import StagelineError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_KEY_OF = {"content": "content", "reasoning": "reasoning_content"}


class Conversation(Body):
    """The fields that make a prompt."""

    messages: list[Any] = Field(max_length=MAX_ITEMS)
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    reasoning_effort: Any = None
    chat_template_kwargs: Any = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def prompt(self, llm: Model) -> list[int]:
        for message in self.messages:
            if (role := member(message, "role", str)) not in _ROLES:
                raise StagelineError(f"A message's role is {role!r:.40}; use {', '.join(_ROLES)}.")
        fields = dict(self)
        if isinstance(self.tools, list):
            left_out = [tool for tool in self.tools if _is_providers(tool)]
            fields["tools"] = [tool for tool in self.tools if not _is_providers(tool)]
            self.ignored.update(leave_out(left_out, self.tool_choice, bool(fields["tools"])))
        return llm.chat_prompt(self.messages, **chat_keywords(fields))


def _is_providers(tool: Any) -> bool:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return isinstance(kind, str) and kind not in ("function", "custom") and "function" not in tool


def leave_out(tools: list[Json], choice: Any, has_others: bool) -> list[str]:
    """Tools that only a provider could run or describe. Returns their names for the log."""
    named = [choice.get("type"), choice.get("name")] if isinstance(choice, dict) else []
    for tool in tools:
        is_named = tool["type"] in named or tool.get("name", "") in named
        if is_named or (choice == "required" and not has_others):
            raise StagelineError(
                f"tool_choice={choice!r:.80} demands the tool {tool['type']!r:.40}, which only a "
                "provider can run. Offer a function in its place, or choose auto."
            )
    return [f"the tool {tool['type']}" for tool in tools]


def agent_prompt(llm: Model, messages: list[Json], efforts: list[Any], **fields: Any) -> list[int]:
    """The effort is the first of these that the model can honour, if any.

    Agents send their instructions in several pieces, and neighbouring ones become one.
    """
    template = llm.tokenizer and llm.tokenizer.template
    allowed = efforts_of(template) if template else ()
    fields["reasoning_effort"] = next((effort for effort in efforts if effort in allowed), None)
    turns = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    return Conversation(messages=joined(turns, ("system", "system")), **fields).prompt(llm)


def not_shown(kind: str) -> str:
    """Stands in a conversation for a block or an item that no chat template knows."""
    return f"[An earlier {kind:.80} is not shown.]"


def with_reasoning_joined(message: Json) -> Json:
    """The agents' APIs let one turn reason several times, so `reasoning_content` was a list."""
    if "reasoning_content" not in message:
        return message
    return message | {"reasoning_content": "\n\n".join(filter(None, message["reasoning_content"]))}


class Chat(Choices, Conversation):
    id_prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")
    nothing: ClassVar[Json] = {"delta": {}}
    has_one_prompt = True

    logprobs: bool = False
    top_logprobs: int | None = None

    def own_options(self) -> Json:
        return self.options(
            max_tokens=self.token_limit, logprobs=self.logprobs, top_logprobs=self.top_logprobs
        )

    def make_prompts(self, llm: Model) -> list[Prompt]:
        return [self.prompt(llm)]

    async def pieces(self, replies: Replies, is_live: bool) -> AsyncIterator[Json]:
        for index in range(self.n):
            yield self.piece(index, delta={"role": "assistant", "content": ""})
        num_calls, has_called = [0] * self.n, [False] * self.n  # the first counts broken ones too
        async for index, new in replies.deltas():
            assert isinstance(new, ChatDelta)
            delta: Json = {}
            calls: dict[int, Json] = {}  # a chunk names each call once
            for kind, text, name in new.parts:
                has_called[index] |= kind == "call"
                if kind in _KEY_OF:
                    delta[_KEY_OF[kind]] = delta.get(_KEY_OF[kind], "") + text
                elif kind == ("call_start" if is_live else "call"):
                    call = {"index": num_calls[index], "id": new_id("call_"), "type": "function"}
                    calls[num_calls[index]] = call | {"function": {"name": name, "arguments": text}}
                    num_calls[index] += 1
                elif kind == "arguments" and is_live:
                    last = num_calls[index] - 1
                    calls.setdefault(last, {"index": last, "function": {"arguments": ""}})
                    calls[last]["function"]["arguments"] += text
            delta |= {"tool_calls": [*calls.values()]} if calls else {}
            logprobs = None if new.logprobs is None else _logprobs(replies.tokenizer, new)
            if delta or logprobs or self.return_token_ids:
                token_ids = self.token_ids(new.token_ids)
                yield self.piece(index, delta=delta, logprobs=logprobs, **token_ids)
            if reason := new.finish_reason:
                reason = "tool_calls" if has_called[index] and reason == "stop" else reason
                yield self.piece(index, finish_reason=reason)

    def split(self, piece: Json) -> Iterator[tuple[str, Any]]:
        yield from ((key, piece["delta"].get(key)) for key in _KEY_OF.values())
        for call in piece["delta"].get("tool_calls", ()):
            yield "tool_calls", {key: value for key, value in call.items() if key != "index"}

    def joined(self, added: Mapping[str, list[Any]]) -> Json:
        content, reasoning = ("".join(added[key]) for key in _KEY_OF.values())
        calls = added["tool_calls"]
        message = {"role": "assistant", "content": content or (None if calls else "")}
        more = {"reasoning_content": reasoning, "tool_calls": calls}
        return {"message": message | {key: value for key, value in more.items() if value}}


def _logprobs(tokenizer: Tokenizer | None, delta: ChatDelta) -> Json:
    def entry(token_id: int, logprob: float) -> Json:
        name, data = spell(tokenizer, token_id)
        return {"token": name, "logprob": logprob, "bytes": list(data)}

    tops = delta.top_logprobs or [{}] * len(delta.token_ids)
    content = Items()
    for token_id, logprob, top in zip(delta.token_ids, delta.logprobs or (), tops):
        others = [entry(*pair) for pair in top.items()]
        content.add(entry(token_id, logprob) | {"top_logprobs": others})
    return {"content": content}
