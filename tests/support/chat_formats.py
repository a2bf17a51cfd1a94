"""Tiny models that speak each chat format, and what each would say."""

import contextlib
import json
from dataclasses import dataclass, replace

import tokenizers

from coordinator.text.chat.formats.format import Turn
from coordinator.text.chat.formats.registry import FORMATS
from coordinator.text.chat.tools import read_tools
from stages.stage import Stage
from stages.step import Sample
from tests.support import tiny
from tests.support.stand_ins import start_with

FORMAT_OF = {type(form).__name__: form for form in FORMATS}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string"},
                "days": {"type": "integer"},
                "units": {"type": "array", "items": {"enum": ["C", "F"]}},
                "wind": {"type": "boolean"},
            },
            "required": ["city"],
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "The time."}}
ARGUMENTS = {"city": 'São "P",\n{x:1}', "days": 2, "units": ["C", "F"], "wind": True}
_JSON = r'{"city": "São \"P\",\n{x:1}", "days": 2, "units": ["C", "F"], "wind": true}'
_CALL = f'{{"name": "weather", "arguments": {_JSON}}}'
_XML = "".join(
    f"<parameter={key}>\n{value}\n</parameter>\n"
    for key, value in (ARGUMENTS | {"units": '["C", "F"]', "wind": "true"}).items()
)
_GEMMA = 'city:<|"|>São "P",\n{x:1}<|"|>,days:2,units:[<|"|>C<|"|>,<|"|>F<|"|>],wind:true'
_DEEPSEEK = (
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> "
    "<｜tool▁calls▁end｜> <think> </think>"
)
_GLM = "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <think> </think>"
# A call of weather with its arguments left out, and one argument: its key, its value, and if text.
_TAGGED = {
    "MiMo": (
        "<tool_call>\n<function=weather>\n{}</function>\n</tool_call>",
        "<parameter={}>{}</parameter>\n",
    ),
    "Glm45": (
        "<tool_call>weather\n{}</tool_call>",
        "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n",
    ),
    "Glm47": ("<tool_call>weather{}</tool_call>", "<arg_key>{}</arg_key><arg_value>{}</arg_value>"),
    "MiniMax": (
        '<minimax:tool_call>\n<invoke name="weather">\n{}</invoke>\n</minimax:tool_call>',
        '<parameter name="{}">{}</parameter>\n',
    ),
    "Dsml": (
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n{}</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls>",
        '<｜DSML｜parameter name="{0}" string="{2}">{1}</｜DSML｜parameter>\n',
    ),
}
_TAGGED["DsmlV4"] = tuple(own.replace("function_calls", "tool_calls") for own in _TAGGED["Dsml"])
MARK = "]<]minimax[>["
_TAGGED["MiniMaxM3"] = (
    f'{MARK}<tool_call>\n{MARK}<invoke name="weather">{{}}{MARK}</invoke>\n{MARK}</tool_call>',
    f"{MARK}<{{0}}>{{1}}{MARK}</{{0}}>",
)
_NEXT = "<|end|><|start|>assistant"
# It shows only the reasoning since the last question, and takes instructions only at the start.
REASONER = (
    "{% set seen = namespace(question=none) %}{{ tools | length if tools }}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}"
    "{% endif %}{% endfor %}{% if seen.question is none %}{{ raise_exception('Ask') }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late') }}{% else %}"
    "{{ m.reasoning_content if loop.index > seen.question }}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function.arguments }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tagged_call(name, arguments=ARGUMENTS, **layout):
    """Of weather, whose only argument of text is the city. None if the format has no such tags."""
    call, tag = _TAGGED.get(name, (None, ""))
    tags = (
        tag.format(key, value, "true")
        if key == "city"
        else tag.format(key, json.dumps(value, **layout), "false")
        for key, value in arguments.items()
    )
    return call and call.format("".join(tags))


def nested_call(arguments):
    """Of weather, as MiniMax M3 writes it."""
    call, tag = _TAGGED["MiniMaxM3"]

    def spelt(value):
        if isinstance(value, dict):
            return "".join(tag.format(k, spelt(v)) for k, v in value.items() if v is not None)
        if isinstance(value, list):
            return "".join(tag.format("item", "" if v is None else spelt(v)) for v in value)
        return value if isinstance(value, str) else json.dumps(value)

    return call.format(spelt(arguments))


@dataclass(frozen=True)
class Speaker:
    markers: str  # its special tokens
    call: str  # of weather, with ARGUMENTS
    thought: str = ""  # that says "Hm."
    answer_lead: str = ""
    signs: str = ""  # what else its template holds
    prompt_end: str = ""


SPEAKERS = {
    "hermes": Speaker(
        "<tool_call> </tool_call> <think> </think>",
        f"<tool_call>\n{_CALL}\n</tool_call>",
        "<think>\nHm.\n</think>\n\n",
    ),
    "hermes with no tokens": Speaker(
        "", f"<tool_call>\n{_CALL}\n</tool_call>", "<think>Hm.</think>", signs="</think>"
    ),
    "qwen xml": Speaker(
        "<tool_call> </tool_call> <think> </think>",
        f"<tool_call>\n<function=weather>\n{_XML}</function>\n</tool_call>",
        "Hm.\n</think>\n\n",
        signs="<function= <parameter=",
        prompt_end="<think>\n",
    ),
    "mimo": Speaker(
        "<tool_call> </tool_call> <think> </think>",
        tagged_call("MiMo"),
        "<think>Hm.</think>",
        signs="<function= <parameter=key>value_1</parameter>",
    ),
    "glm45": Speaker(_GLM, tagged_call("Glm45"), "\n<think>Hm.</think>\n"),
    "glm47": Speaker(
        _GLM,
        tagged_call("Glm47"),
        "Hm.</think>",
        signs="</arg_key><arg_value>",
        prompt_end="<think>",
    ),
    "minimax": Speaker(
        "<minimax:tool_call> </minimax:tool_call> <think> </think>",
        tagged_call("MiniMax"),
        "Hm.\n</think>\n\n",
        signs="<invoke name=",
        prompt_end="<think>\n",
    ),
    "minimaxm3": Speaker(
        f"{MARK} <tool_call> </tool_call> <mm:think> </mm:think>",
        nested_call(ARGUMENTS),
        "<mm:think>Hm.</mm:think>",
        signs="<invoke name=",
    ),
    "dsmlv4": Speaker(
        "｜DSML｜ <think> </think>",
        tagged_call("DsmlV4"),
        "Hm.</think>",
        signs="tool_calls>",
        prompt_end="<think>",
    ),
    "dsml": Speaker(
        "｜DSML｜ <think> </think>",
        tagged_call("Dsml"),
        "Hm.</think>",
        signs="function_calls>",
        prompt_end="<think>",
    ),
    "deepseekv3": Speaker(
        _DEEPSEEK,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{_JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<think>\nHm.\n</think>\n\n",
        signs="```json ns.is_first = false",
    ),
    "deepseekv31": Speaker(
        _DEEPSEEK,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>"
        f"{_JSON}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "kimi": Speaker(
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|> <|tool_calls_section_end|> <think> </think>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:12"
        f"<|tool_call_argument_begin|>{_JSON}<|tool_call_end|><|tool_calls_section_end|>",
        "<think>Hm.</think>",
    ),
    "llama 3": Speaker(
        "<|python_tag|> <|start_header_id|> <|eom_id|>",
        _CALL.replace("arguments", "parameters"),
        signs="ipython",
    ),
    "nemotron": Speaker(
        "", f"<TOOLCALL>[{_CALL}]</TOOLCALL>", signs="<TOOLCALL> <AVAILABLE_TOOLS>"
    ),
    "mistral": Speaker("[TOOL_CALLS]", f"[TOOL_CALLS][{_CALL}]"),
    "mistral named": Speaker(
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
        f"[TOOL_CALLS]weather[ARGS]{_JSON}",
        "[THINK]Hm.[/THINK]",
    ),
    "granite": Speaker("<|tool_call|> <|start_of_role|>", f"<|tool_call|>[{_CALL}]"),
    "gemma 4": Speaker(
        '<|tool_call> <tool_call|> <|channel> <channel|> <|"|> <turn|> <|tool_response>',
        f"<|tool_call>call:weather{{{_GEMMA}}}<tool_call|>",
        "<|channel>thought\nHm.\n<channel|>",
    ),
    "harmony": Speaker(
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|return|> <|call|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        f"<|channel|>analysis<|message|>Hm.{_NEXT}",
        answer_lead="<|channel|>final<|message|>",
        signs="#}{{ reasoning_effort }}{#",
    ),
}


def unlike(names):
    """For the costly tests: without the formats that differ from another in little but markers.

    Nor MiniMax M3's, which is slow to read and has tests of its own.
    """
    alike = ("smollm3", "mimo", "glm47", "minimax", "deepseekv31", "kimi", "dsmlv4", "nemotron")
    return [name for name in names if name.lower() not in (*alike, "minimaxm3")]


def read_reply(name, pieces, is_parallel=True):
    """Its reasoning, content and calls, in the format of that name."""
    form = FORMAT_OF[name]
    reader = form.reader(Turn(form, read_tools([WEATHER, CLOCK], None, is_parallel)))
    parts = [part for piece in pieces for part in reader.feed(piece, False)] + reader.feed("", True)
    texts = ["".join(p.text for p in parts if p.kind == kind) for kind in ("reasoning", "content")]
    return *texts, [(p.name, json.loads(p.text)) for p in parts if p.kind == "call"]


def make_speaker(model, folder, name):
    """Its template prints what it is given as JSON, and keeps the family's signs in a comment."""
    speaker, folder = SPEAKERS[name], tiny.copy_with(model, folder, max_position_embeddings=4096)
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(speaker.markers.split())
    backend.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        f"{{# {speaker.markers} {speaker.signs} #}}\n"
        "{{ {'tools': tools, 'messages': messages} | tojson }}"
        f"{{{{ {speaker.prompt_end!r} }}}}"
    )
    return folder


@contextlib.contextmanager
def puppet(model, **settings):
    """A Coordinator with `say(text)`. A token that a grammar forbids fails the request."""
    script = []

    class Puppet(Stage):
        def compute(self, step):
            step, picks = super().compute(step), step.picks
            if not (script and self.is_last):
                return step
            return replace(step, samples=[_obey(script.pop(0), pick) for pick in picks])

    def say(text, end="<|im_end|>"):
        script.clear()
        llm.score([5, 5])  # a reply that was stopped early may have left a Step in flight
        script[:] = llm.tokenizer.encode(text + end, special=True)

    with start_with(Puppet, model, speculate="off", **settings) as llm:
        llm.say = say
        yield llm


def _obey(token_id, pick):
    mask = pick.logits_edit and pick.logits_edit.mask
    return Sample(None if mask and not mask[token_id // 8] >> token_id % 8 & 1 else token_id)
