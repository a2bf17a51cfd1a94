"""From a conversation to the text of its prompt, and to what is expected of the reply."""

import functools
import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from coordinator.text.chat.arranging import alternating, arranged
from coordinator.text.chat.effort import apply_effort, efforts_of, switch_word
from coordinator.text.chat.formats.format import ChatFormat, Turn
from coordinator.text.chat.formats.history import joined, with_hermes_calls
from coordinator.text.chat.formats.registry import format_of, formats_of
from coordinator.text.chat.messages import History, read_messages
from coordinator.text.chat.prompt import ChatPrompt, Ending
from coordinator.text.chat.quirks import Quirks
from coordinator.text.chat.quoting import Quoting
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.chat.tools import Tools, read_tools
from coordinator.text.tokenizer import Tokenizer, check_unicode
from coordinator.text.tokenizers.control import unquoted
from stages.errors import StagelineError

CHAT_FIELDS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "add_generation_prompt",
    "continue_final_message",
)
_MOST_ENDING_TOKENS = 8
_PROBE_TOOL = {
    "name": "probe",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}
# Small models copy an example that is itself a valid call.
_TOOL_GUIDE = """You can call these functions:
{}

To call one, put its name and arguments as JSON between <tool_call> tags:
<tool_call>
{{"name": <name of the function>, "arguments": <its arguments>}}
</tool_call>"""


def encode_chat(
    tokenizer: Tokenizer, messages: Any, keywords: Mapping[str, Any], context: int
) -> ChatPrompt:
    try:
        text, turn = _begin_turn(tokenizer, messages, keywords, context)
    except StagelineError as error:  # a template may quote what it refuses
        raise StagelineError(unquoted(str(error))) from None
    tokenizer.refuse_huge(check_unicode(unquoted(text)), context)
    token_ids = tokenizer.control.encode(text)  # the template writes its own BOS
    return ChatPrompt(token_ids, Ending(_last_tokens(tokenizer, token_ids), turn))


def chat_keywords(fields: Mapping[str, Any]) -> dict[str, Any]:
    """From a request in OpenAI's shape, the keywords for `chat_prompt`."""
    variables = fields.get("chat_template_kwargs") or {}
    if not isinstance(variables, dict) or {"self", "messages"} & variables.keys():
        raise StagelineError(
            f"chat_template_kwargs={variables!r:.80} is invalid; give the template's own "
            'variables, as in {"enable_thinking": false}.'
        )
    return variables | {name: fields[name] for name in CHAT_FIELDS if fields.get(name) is not None}


def _last_tokens(tokenizer: Tokenizer, token_ids: list[int]) -> list[int]:
    """Those that ask for the reply: from the last marker on, if that is near the end."""
    last, markers = token_ids[-_MOST_ENDING_TOKENS:], {*tokenizer.control.markers.values()}
    return last[max((at for at, own in enumerate(last) if own in markers), default=0) :]


def _begin_turn(
    tokenizer: Tokenizer, given: Any, keywords: Mapping[str, Any], context: int
) -> tuple[str, Turn]:
    """The keywords that are not read here are the template's variables."""
    messages, variables = read_messages(given), dict(keywords)
    choice = (variables.pop(name, None) for name in ("tool_choice", "parallel_tool_calls"))
    tools = read_tools(variables.get("tools"), *choice)
    listed = variables.get("tools") if tools.offered else None
    template = tokenizer.need_template().choose(bool(listed))
    form = format_of(template, tokenizer)
    apply_effort(template, variables)
    quoting = Quoting(tokenizer, form, context)
    variables["tools"] = [*map(form.describe, listed)] if listed else None
    messages, variables = quoting.messages(messages), quoting.variables(variables)
    begun = _take_beginning(messages) if variables.pop("continue_final_message", False) else None
    if begun:
        variables["add_generation_prompt"] = True
    if "developer" not in template.source:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    quirks = _quirks(tokenizer, template, bool(listed))
    messages = _with_calls_shown(arranged(messages, quirks), template, form, bool(listed))
    messages = alternating(messages, quirks)
    if word := switch_word(template, variables):
        messages = _with_guide(_with_system(messages), word)
    if listed and template.reads("tools"):
        variables = form.variables(template, variables["tools"]) | variables
    elif listed and (guide := form.guide(variables["tools"])):
        messages = _with_guide(_with_system(messages), guide)
    elif listed:
        lines = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in listed)
        messages = _with_guide(messages, _TOOL_GUIDE.format(quoting.text(lines)))
    text = tokenizer.render_chat(messages, **variables)
    if begun:
        return _continue_turn(text, begun, form, tools)
    opener, closer = form.thought
    is_reasoning = text.rstrip().endswith(opener)
    may_reason = closer in template.source and not text.rstrip().endswith(closer)
    return text, Turn(form, tools, may_reason, is_reasoning)


def _with_system(messages: History) -> History:
    opening = [] if messages[0]["role"] == "system" else [{"role": "system", "content": ""}]
    return opening + messages


def _with_guide(messages: History, guide: str) -> History:
    """After the instructions, or else before the first question."""
    first, *rest = messages
    texts = (first["content"], guide) if first["role"] == "system" else (guide, first["content"])
    return [first | {"content": "\n\n".join(texts)}, *rest]


def _with_calls_shown(
    messages: History, template: ChatTemplate, form: ChatFormat, has_tools: bool
) -> History:
    knows_tools = template.reads("tools") or form.guide([]) is not None
    if knows_tools or ("tool_calls" in template.source and not has_tools):
        return form.history(messages, template.source)
    return _spell_out_calls(messages)


@functools.lru_cache(maxsize=8)
def _quirks(tokenizer: Tokenizer, template: ChatTemplate, has_tools: bool) -> Quirks:
    form = format_of(template, tokenizer)
    tools = [form.describe(_PROBE_TOOL)] if has_tools else None

    def render(given: History, asks_reply: bool) -> str:
        messages = _with_calls_shown(read_messages(given), template, form, has_tools)
        return tokenizer.render_chat(messages, tools=tools, add_generation_prompt=asks_reply)

    return Quirks(render)


def _continue_turn(
    text: str, message: dict[str, Any], form: ChatFormat, tools: Tools
) -> tuple[str, Turn]:
    """The message follows the prompt's text. Reasoning with no answer after it is still open."""
    (opener, closer), (before, after) = form.thought, form.thought_layout
    reasoning, content = message.get("reasoning_content", ""), message["content"]
    # The template may have opened the reasoning, or have closed an empty one to switch it off.
    ending = rf"{re.escape(opener)}\s*({re.escape(closer)}\s*)?"
    own = re.compile(ending).fullmatch(text, max(0, text.rfind(opener)))
    is_opened, bare = bool(own and not own[1]), text[: own.start()] if own else text
    bare = bare.removesuffix(closer).removesuffix(form.thought_lead) + form.thought_lead
    if content.lstrip().startswith(opener):
        text, is_open = bare + content.lstrip(), closer not in content
    elif is_opened and closer in content:  # as the text of such a model's reply has it
        text, is_open = text + content, False
    elif reasoning:
        rest = reasoning.strip("\n") + after + content if content else reasoning.lstrip("\n")
        text, is_open = bare + opener + before + rest, not content
    elif form.closes_no_thought and not is_opened:
        text, is_open = bare + closer + content.removeprefix(closer), False
    else:
        text, is_open = text + (closer if is_opened else form.answer_lead) + content, False
    return text, Turn(form, tools, is_reasoning=is_open, is_begun=True)


def can_reason(template: ChatTemplate) -> bool:
    return bool(efforts_of(template)) or next(formats_of(template)).thought[1] in template.source


def _take_beginning(messages: History) -> dict[str, Any]:
    if len(messages) < 2 or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
        raise StagelineError(
            "Only an assistant's text can be continued, after at least one other message. "
            "End the conversation with one."
        )
    return messages.pop()


def _spell_out_calls(messages: History) -> History:
    """For a template that knows no tools, calls and results become text in Hermes' format."""
    spelt: History = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{m['content']}\n</tool_response>" for m in run)
            spelt.append({"role": "tool", "content": "\n".join(results)})
        else:
            spelt += map(with_hermes_calls, run)
    spelt = joined(spelt, ("tool", "user"))  # some templates refuse two of a user's turns in a row
    return [m | {"role": "user"} if m["role"] == "tool" else m for m in spelt]
