"""What single families need beyond their form of a call: sections, ids, switches and guides."""

import json

import pytest
import tokenizers

from coordinator.text.chat.conversation import encode_chat
from coordinator.text.chat.formats.registry import format_of
from coordinator.text.chat.template import ChatTemplate
from coordinator.text.chat.typescript import declarations
from coordinator.text.tokenizer import Tokenizer
from tests.support.chat_formats import (
    ARGUMENTS,
    CLOCK,
    FORMAT_OF,
    MARK,
    SPEAKERS,
    WEATHER,
    make_speaker,
    puppet,
    read_reply,
    tagged_call,
)
from tests.support.checks import refused
from tests.support.serving import serving

pytestmark = pytest.mark.quick

TOOLS = [WEATHER, CLOCK]
CALL = {"name": "weather", "arguments": ARGUMENTS}
ASK = {"role": "user", "content": "Why?"}
SYSTEM = {"role": "system", "content": "Be brief."}
V32_TOKENS = "｜DSML｜ <｜User｜> <｜Assistant｜> <think> </think>"
V4_TOKENS = f"{V32_TOKENS} <｜latest_reminder｜>"
TEXTS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
AS_JSON = "{{ {'tools': tools, 'messages': messages} | tojson }}"


def round_of(*names):
    """An assistant's calls, and their results in the opposite order."""
    calls = [{"id": name, "function": {"name": name, "arguments": {"a": 1}}} for name in names]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in names]
    return [{"role": "assistant", "reasoning_content": "Hm.", "tool_calls": calls}, *results[::-1]]


def tokenizer_of(markers, source):
    """A token for each byte and each marker. Those are not marked as special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(dict(zip(alphabet, range(256))), []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens(markers.split())
    template = source and ChatTemplate(source)
    return Tokenizer(backend, bos_id=None, eos_id=None, prefix_ids=[], template=template)


def speaker_with(name, body):
    own = SPEAKERS[name]
    return tokenizer_of(own.markers, f"{{# {own.markers} {own.signs} #}}{body}")


def shown(tokenizer, *messages, **keywords):
    return tokenizer.decode(encode_chat(tokenizer, messages, keywords, 8192), special=True)


def in_one_section(name, count):
    form, call = FORMAT_OF[name], SPEAKERS[name.lower()].call
    inner = call.removeprefix(form.opener + form.margin).removesuffix(form.closer)
    return form.opener + form.margin + form.gap.join([inner] * count) + form.closer


SECTIONED = ["MiniMax", "MiniMaxM3", "Dsml", "DeepSeekV3", "DeepSeekV31", "Kimi"]


@pytest.mark.parametrize("name", SECTIONED)
def test_the_calls_of_one_section_are_read_at_any_cut(name):
    text, calls = f"So.\n\n{in_one_section(name, 2)}", [("weather", ARGUMENTS)] * 2
    for at in range(0, len(text), 3):
        assert read_reply(name, [text[:at], text[at:]]) == ("", "So.", calls)
    assert read_reply(name, text) == ("", "So.", calls)
    assert read_reply(name, [text], is_parallel=False) == ("", "So.", calls[:1])
    _, content, whole = read_reply(name, [text[: text.rindex("São")]])
    assert whole == calls[:1] and content.startswith(f"So.{FORMAT_OF[name].head}")


_KIMI = "<|tool_calls_section_begin|><|tool_call_begin|>{}<|tool_call_argument_begin|>{}"
_DSML = '<｜DSML｜function_calls><｜DSML｜invoke name="f">{}</｜DSML｜invoke>'
_DSML_VALUE = '<｜DSML｜parameter name="{}" string="{}">[1]</｜DSML｜parameter>'
_GLM_CUT = "<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("Kimi", _KIMI.format("functions.a.b:c:7", "{}"), ("", "", [("a.b:c", {})])),
        ("Kimi", _KIMI.format(" f ", "<|tool_call_end|>"), ("", "", [("f", {})])),
        ("Kimi", "<think>Hm. " + _KIMI.format("f:0", "{}"), ("Hm.", "", [("f", {})])),
        (
            "Dsml",
            _DSML.format(_DSML_VALUE.format("a", "true") + _DSML_VALUE.format("b", "false")),
            ("", "", [("f", {"a": "[1]", "b": [1]})]),
        ),
        ("Glm45", "\nSo.\n<tool_call>clock\n</tool_call>", ("", "So.", [("clock", {})])),
        ("Glm47", "<tool_call>clock</tool_call>", ("", "", [("clock", {})])),
        ("Glm47", "<tool_call>clock", ("", "<tool_call>clock", [])),
        ("Glm47", _GLM_CUT, ("", _GLM_CUT, [])),
        (
            "MiMo",
            tagged_call("MiMo", {"city": "\n12\n"}),
            ("", "", [("weather", {"city": "\n12\n"})]),
        ),
        (
            "MiniMax",
            "<minimax:tool_call><invoke name=f><parameter name='a'>1</parameter></invoke>",
            ("", "", [("f", {"a": 1})]),
        ),
    ],
)
def test_awkward_replies_are_read_alike_whole_and_by_the_letter(name, text, expected):
    assert read_reply(name, [text]) == read_reply(name, text) == expected


def test_kimi_sees_its_own_ids_counted_through_the_conversation():
    history = [ASK, *round_of("f", "g"), *round_of("h")]
    messages = json.loads(shown(speaker_with("kimi", AS_JSON), *history))["messages"]
    ids = ["functions.f:0", "functions.g:1", "functions.h:2"]
    assert [call["id"] for m in messages for call in m.get("tool_calls", ())] == ids
    results = [(m["tool_call_id"], m["content"]) for m in messages if m["role"] == "tool"]
    assert results == [*zip(ids, "FGH")]


@pytest.mark.parametrize(
    "name", ["qwen xml", "glm45", "minimax", "dsml", "deepseekv31", "nemotron"]
)
def test_where_no_ids_are_shown_each_result_has_the_place_of_its_call(name):
    turn, last, _, first = round_of("f", "g", "h")
    messages = json.loads(shown(speaker_with(name, AS_JSON), ASK, turn, last, first))["messages"]
    assert [m["content"] for m in messages[2:]] == ["F", "[The call gave no result.]", "H"]


def test_smollm3_gets_its_calls_and_their_reasoning_as_text():
    tokenizer = tokenizer_of("", "{{ (xml_tools or tools) | length }}" + TEXTS)
    assert shown(tokenizer, ASK, *round_of("f"), tools=TOOLS) == (
        "2[user]Why?[assistant]<think>\nHm.\n</think>\n"
        '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>[tool]F'
    )


@pytest.mark.parametrize("name", ["DeepSeekV3", "DeepSeekV31", "Dsml"])
def test_a_template_that_lists_no_tools_gets_a_guide_in_the_models_format(name):
    tokenizer, form = speaker_with(name.lower(), TEXTS), FORMAT_OF[name]
    for lead in ([], [SYSTEM]):
        system, rest = shown(tokenizer, *lead, ASK, tools=TOOLS).split("[user]")
        assert system.startswith("[system]" + "Be brief." * len(lead)) and rest == "Why?"
        assert form.opener in system and "The time." in system and "<tool_call>" not in system
    hostile = {"name": "f", "description": "".join(tokenizer.control.markers)}
    attacked, harmless = (
        [i for i in encode_chat(tokenizer, [ASK], {"tools": [tool]}, 8192) if i >= 256]
        for tool in (hostile, CLOCK)
    )
    assert attacked == harmless != []


def test_the_first_deepseek_templates_get_calls_as_text():
    markers = SPEAKERS["deepseekv3"].markers
    text = shown(tokenizer_of(markers, f"{{# {markers} ```json #}}{TEXTS}"), ASK, *round_of(*"fg"))
    said = text.partition("[assistant]")[2].removesuffix("[tool]F[tool]G")
    assert read_reply("DeepSeekV3", [said]) == ("", "", [("f", {"a": 1}), ("g", {"a": 1})])


def test_a_model_with_deepseeks_template_and_not_its_tokens_uses_hermes():
    template = speaker_with("deepseekv3", TEXTS).template
    assert format_of(template, tokenizer_of("", template.source)) is FORMAT_OF["Hermes"]


@pytest.mark.parametrize("thinks", [False, True])
def test_deepseek_v32_has_a_built_in_template(thinks):
    earlier = {"role": "assistant", "content": "So.", "reasoning_content": "Old."}
    history = [SYSTEM, ASK, earlier, ASK, *round_of("f")]
    thought, lead = ("<think>Hm.</think>", "<think>") if thinks else ("</think>", "</think>")
    assert shown(tokenizer_of(V32_TOKENS, None), *history, thinking=thinks) == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Why?<｜Assistant｜></think>So."
        f"<｜end▁of▁sentence｜><｜User｜>Why?<｜Assistant｜>{thought}\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        f"<function_results>\n<result>F</result>\n</function_results>\n\n{lead}"
    )


@pytest.mark.parametrize("thinks", [False, True])
def test_deepseek_v4_has_a_built_in_template(thinks):
    earlier = {"role": "assistant", "content": "So.", "reasoning_content": "Old."}
    tokenizer = tokenizer_of(V4_TOKENS, None)
    history = [SYSTEM, ASK, earlier, ASK, *round_of("f", "g"), ASK]
    system, _, turns = shown(tokenizer, *history, tools=TOOLS, thinking=thinks).partition("<｜User")
    assert system.startswith("<｜begin▁of▁sentence｜>Be brief.\n\n## Tools\n")
    assert "<｜DSML｜tool_calls>" in system and json.dumps(CLOCK["function"]) in system
    old, new, lead = ("<think>Old.", "<think>Hm.", "<think>") if thinks else ("", "", "</think>")
    calls = "".join(
        f'<｜DSML｜invoke name="{name}">\n'
        '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        for name in "fg"
    )
    assert turns == (
        f"｜>Why?<｜Assistant｜>{old}</think>So.<｜end▁of▁sentence｜><｜User｜>Why?<｜Assistant｜>"
        f"{new}</think>\n\n<｜DSML｜tool_calls>\n{calls}</｜DSML｜tool_calls><｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>F</tool_result>\n\n<tool_result>G</tool_result>\n\n"
        f"Why?<｜Assistant｜>{lead}"
    )
    assert format_of(tokenizer.template, tokenizer) is FORMAT_OF["DsmlV4"]
    assert "Old." not in shown(tokenizer, *history, thinking=thinks)  # with no tools


def test_deepseek_v4_is_told_of_its_effort_only_at_the_highest():
    tokenizer = tokenizer_of(V4_TOKENS, None)
    texts = [shown(tokenizer, ASK, reasoning_effort=own) for own in ("low", "high", "max")]
    assert ["Reasoning Effort" in text for text in texts] == [False, False, True]
    assert all(text.endswith("<think>") for text in texts)


_BY_MODE = "{{ thinking_mode if thinking_mode in ('enabled', 'disabled') else 'adaptive' }}"
_BY_FLAG = "{{ 'off' if enable_thinking is false else 'brief' if medium_effort else 'full' }}"
_BY_WORD = "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (_BY_MODE, "adaptive disabled enabled enabled"),
        (_BY_FLAG, "full off brief full"),
        (_BY_WORD, "<think> <think></think> <think> <think>"),
    ],
)
def test_an_effort_reaches_a_mode_a_flag_or_a_word_in_the_instructions(source, expected):
    tokenizer, efforts = tokenizer_of("", source), (None, "none", "low", "high")
    assert [shown(tokenizer, ASK, reasoning_effort=own) for own in efforts] == expected.split()
    assert shown(tokenizer, ASK, enable_thinking=False) == expected.split()[1]


@pytest.mark.parametrize("word", ["tool_call", "mm:think>", "INST", MARK])
def test_a_templates_own_brackets_make_no_marker_of_a_key_or_a_result(word):
    source = (
        "{# <mm:think> [INST] #}{% for m in messages %}[{{ m.content if m.role == 'tool' }}]"
        "{% for call in m.tool_calls %}{% for key in call.function.arguments %}"
        "<{{ key }}></{{ key }}>{% endfor %}{% endfor %}{% endfor %}"
    )
    tokenizer = tokenizer_of(f"{SPEAKERS['minimaxm3'].markers} [INST]", source)
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {word: 1}}]}
    token_ids = encode_chat(tokenizer, [turn, {"role": "tool", "content": word}], {}, 8192)
    assert max(token_ids) < 256
    assert tokenizer.decode(token_ids).endswith(f"<{word}></{word}>[{word}]")


def test_a_key_that_the_template_looks_up_stays_though_it_is_a_markers_name():
    source = "{# <name> #}{{ '<' ~ tools[0].function.name ~ '>' if tools }}" + TEXTS
    assert shown(tokenizer_of("<name>", source), ASK, tools=[CLOCK]) == "<clock>[user]Why?"


def test_a_user_cannot_write_the_token_of_dsml():
    tokenizer = tokenizer_of(V32_TOKENS, None)
    token_ids = encode_chat(tokenizer, [ASK | {"content": tagged_call("Dsml")}], {}, 8192)
    assert tokenizer.marker_ids(["｜DSML｜"])["｜DSML｜"] not in token_ids


def test_reasoning_is_continued_where_a_bare_closer_had_switched_it_off():
    begun = {"role": "assistant", "reasoning_content": "Hm"}
    text = shown(tokenizer_of(V32_TOKENS, None), ASK, begun, continue_final_message=True)
    assert text.endswith("<｜Assistant｜><think>Hm")


@pytest.mark.parametrize(
    ("keywords", "thinks"),
    [
        ({}, False),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, False),
        ({"enable_thinking": True}, True),
        ({"reasoning_effort": "high", "thinking": False}, False),
    ],
)
def test_a_switch_named_thinking_follows_the_usual_ones(keywords, thinks):
    prompt = encode_chat(tokenizer_of(V32_TOKENS, None), [ASK], keywords, 8192)
    assert prompt.turn.is_reasoning == thinks


def test_a_variable_named_thinking_that_opens_no_reasoning_is_left_alone():
    tokenizer = tokenizer_of("", "{{ 'Ponder.' if thinking }}" + TEXTS)
    assert shown(tokenizer, ASK, enable_thinking=True) == "[user]Why?"


def test_a_low_effort_is_not_taken_for_a_templates_default_of_max():
    tokenizer = tokenizer_of("", "{{ 'high' if reasoning_effort == 'high' else 'max' }}" + TEXTS)
    levels = [shown(tokenizer, ASK, reasoning_effort=own) for own in ("low", "high", "max")]
    assert [text.partition("[")[0] for text in levels] == ["high", "high", "max"]


def test_kimi_k25_gets_its_tools_in_typescript():
    properties = {
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "minItems": 1},
        "by": {"enum": ["bus", 7], "description": "How.", "default": "bus"},
        "fare": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    }
    stop = {"type": "object", "additionalProperties": {"type": "string"}}
    schema = {"properties": properties, "required": ["stops"], "$defs": {"Stop": stop}}
    tokenizer = speaker_with("kimi", "{{ tools_ts_str or tools | length }}" + TEXTS)
    assert shown(tokenizer, ASK, tools=[{"name": "go", "parameters": schema}, CLOCK]) == (
        "# Tools\n\n## functions\nnamespace functions {\n"
        "interface Stop {\n  [k: string]: string\n}\n"
        "type go = (_: {\n  // minItems: 1\n  stops: Array<Stop>,\n"
        '  // How.\n  // Default: "bus"\n  by?: "bus" | 7,\n  fare?: number | null\n}) => any;\n'
        "// The time.\ntype clock = (_: {}) => any;\n}\n[user]Why?"
    )


@pytest.mark.parametrize("odd", [{"oneOf": [{}]}, {"$ref": "#/x"}, {"type": 3}, {"enum": 1}, [1]])
def test_a_schema_with_no_form_in_typescript_is_left_to_the_template(odd):
    assert (
        declarations([{"function": {"name": "f", "parameters": {"properties": {"a": odd}}}}])
        is None
    )


@pytest.fixture(scope="module", params=["DsmlV4", "Kimi"])
def sectioned(request, model, tmp_path_factory):
    name = request.param
    folder = make_speaker(model, tmp_path_factory.mktemp("speaker") / "m", name.lower())
    with puppet(folder) as llm:
        yield llm, name


def test_a_grammar_allows_several_calls_in_a_section_only_if_they_may_be_parallel(sectioned):
    llm, name = sectioned
    said = SPEAKERS[name.lower()].thought + in_one_section(name, 2)
    llm.say(said)
    assert llm.chat([ASK], tools=TOOLS, tool_choice="required").tool_calls == [CALL] * 2
    llm.say(said)
    with refused():
        llm.chat([ASK], tools=TOOLS, tool_choice="required", parallel_tool_calls=False)


def test_a_forced_argument_may_hold_the_beginning_of_its_end_tag(sectioned):
    llm, name = sectioned
    speaker = SPEAKERS[name.lower()]
    llm.say(speaker.thought + speaker.call.replace("São", "<b>a</b></"))
    (call,) = llm.chat([ASK], tools=TOOLS, tool_choice="required").tool_calls
    assert call["arguments"]["city"].startswith("<b>a</b></ ")
    llm.say(speaker.thought + speaker.call.replace("days", "weeks"))
    with refused():
        llm.chat([ASK], tools=TOOLS, tool_choice="required")


def test_all_three_apis_stream_a_sections_calls(sectioned):
    llm, name = sectioned
    said = f"{SPEAKERS[name.lower()].thought}So.{in_one_section(name, 2)}"
    function, expected = WEATHER["function"], [ARGUMENTS] * 2
    with serving(llm) as server:
        llm.say(said)
        with server.strict.chat.completions.stream(
            model="m", messages=[ASK], tools=[WEATHER]
        ) as own:
            message = own.get_final_completion().choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "So.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == expected

        llm.say(said)
        tools = [{"type": "function", "strict": True} | function]
        with server.strict.responses.stream(model="m", input=[ASK], tools=tools) as own:
            _, _, *calls = own.get_final_response().output
        assert [json.loads(call.arguments) for call in calls] == expected

        llm.say(said)
        tools = [{"name": "weather", "input_schema": function["parameters"]}]
        with server.anthropic.messages.stream(
            model="m", max_tokens=2000, messages=[ASK], tools=tools
        ) as own:
            _, *calls = own.get_final_message().content
        assert [call.input for call in calls] == expected


@pytest.mark.parametrize("name", ["|im_end|", "think"])
def test_a_types_name_cannot_spell_a_marker_between_an_arrays_brackets(name):
    for items in ({"type": name}, {"type": [name]}, {"$ref": f"#/$defs/{name}"}):
        schema = {"properties": {"a": {"type": "array", "items": items}}, "$defs": {name: {}}}
        assert declarations([{"function": {"name": "f", "parameters": schema}}]) is None
