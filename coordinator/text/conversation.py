"""From a conversation to the text of its prompt, and to what is expected of the reply."""

import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from coordinator.text.formats.format import ChatFormat, History, Turn
from coordinator.text.formats.gemma import Gemma4
from coordinator.text.formats.harmony import Harmony
from coordinator.text.formats.history import joined
from coordinator.text.formats.json_calls import Granite, Hermes, Llama3, Mistral, MistralNamed
from coordinator.text.formats.qwen_xml import QwenXml
from coordinator.text.messages import read_messages
from coordinator.text.template import ChatTemplate
from coordinator.text.tokenizer import Tokenizer
from coordinator.text.tools import read_tools
from stages.errors import StagelineError

# The first whose signs are all in the template is the model's. The last has none.
FORMATS = (Harmony(), Gemma4(), QwenXml(), MistralNamed(), Mistral(), Granite(), Llama3(), Hermes())
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_LEVEL_OF = {"minimal": "low", "xhigh": "high", "max": "high"}
# Small models copy an example that is itself a valid call.
_TOOL_GUIDE = """You can call these functions:
{}

To call one, put its name and arguments as JSON between <tool_call> tags:
<tool_call>
{{"name": <name of the function>, "arguments": <its arguments>}}
</tool_call>"""


class ChatPrompt(list[int]):
    """Token ids whose reply is a message of its own, not the rest of their text."""

    turn: Turn | None = None


def encode_chat(
    tokenizer: Tokenizer, messages: Any, keywords: Mapping[str, Any], context: int
) -> ChatPrompt:
    text, turn = begin_turn(tokenizer, messages, keywords)
    tokenizer.refuse_huge(text, context)
    prompt = ChatPrompt(tokenizer.encode(text, special=True))  # the template writes its own BOS
    prompt.turn = turn
    return prompt


def chat_keywords(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From a request in OpenAI's shape, the keywords for `chat_prompt`."""
    variables = fields.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or {"self", "messages"} & variables.keys():
        raise StagelineError(
            f"chat_template_kwargs={variables!r:.80} is invalid; give the template's own "
            'variables, as in {"enable_thinking": false}.'
        )
    return variables | {name: fields[name] for name in CHAT_FIELDS if fields.get(name) is not None}


def begin_turn(tokenizer: Tokenizer, given: Any, keywords: Mapping[str, Any]) -> tuple[str, Turn]:
    """The keywords that are not read here are the template's variables."""
    messages, variables = read_messages(given), dict(keywords)
    choice = (variables.pop(name, None) for name in ("tool_choice", "parallel_tool_calls"))
    tools = read_tools(variables.get("tools"), *choice)
    listed = variables.get("tools") if tools.offered else None
    template = tokenizer.need_template().choose(bool(listed))
    form = format_of(template)
    _apply_effort(template, variables)
    is_begun = bool(variables.pop("continue_final_message", False))
    beginning = _take_beginning(messages) if is_begun else ""
    if is_begun:
        variables["add_generation_prompt"] = True
    if "developer" not in template.source:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if template.reads("tools") or ("tool_calls" in template.source and not listed):
        messages = form.history(messages, template.source)
    else:
        messages = _spell_out_calls(messages)
    if listed and not template.reads("tools"):
        guide = _TOOL_GUIDE.format("\n".join(json.dumps(t, ensure_ascii=False) for t in listed))
        first, is_system = messages[0]["content"], messages[0]["role"] == "system"
        messages[0]["content"] = f"{first}\n\n{guide}" if is_system else f"{guide}\n\n{first}"
    variables["tools"] = [*map(form.describe, listed)] if listed else None
    text = tokenizer.render_chat(messages, **variables)

    opener, closer = form.thought
    is_reasoning = text.rstrip().endswith(opener)
    if is_begun:
        text += (closer if is_reasoning else form.answer_lead) + beginning
        return text, Turn(form, tools, is_begun=True)
    may_reason = closer in template.source and not text.rstrip().endswith(closer)
    return text, Turn(form, tools, may_reason, is_reasoning)


def format_of(template: ChatTemplate) -> ChatFormat:
    return next(form for form in FORMATS if all(sign in template.source for sign in form.signs))


def efforts_of(template: ChatTemplate) -> tuple[str, ...]:
    """The values of reasoning_effort that the model can honour."""
    if template.reads("enable_thinking"):
        return EFFORTS
    if template.reads("reasoning_effort"):
        return EFFORTS[1:]
    return () if format_of(template).thought[1] in template.source else EFFORTS[:1]


def _apply_effort(template: ChatTemplate, variables: dict[str, Any]) -> None:
    effort, allowed = variables.pop("reasoning_effort", None), efforts_of(template)
    if effort is None:
        return
    if effort not in allowed:
        remedy = f"Use {', '.join(allowed)}" if len(allowed) > 1 else "Leave it out"
        raise StagelineError(
            f"reasoning_effort={effort!r:.40} is not supported by this model's template. {remedy}."
        )
    variables["reasoning_effort"] = _LEVEL_OF.get(effort, effort)
    variables.setdefault("enable_thinking", effort != "none")


def _take_beginning(messages: History) -> str:
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        raise StagelineError(
            "Only an assistant's text can be continued, after at least one other message. "
            "End the conversation with one."
        )
    return messages.pop()["content"]


def _spell_out_calls(messages: History) -> History:
    """For a template that knows no tools, calls and results become text in Hermes' format."""
    spelt: History = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            spelt.append({"role": "tool", "content": "\n".join(results)})
        else:
            spelt += map(_with_calls_as_text, run)
    spelt = joined(spelt, ("tool", "user"))  # some templates refuse two of a user's turns in a row
    return [m | {"role": "user"} if m["role"] == "tool" else m for m in spelt]


def _with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    texts = [f"<tool_call>\n{json.dumps(c, ensure_ascii=False)}\n</tool_call>" for c in calls]
    content = "\n".join([message["content"], *texts]).lstrip()
    return {"role": "assistant", "content": content} if texts else message
