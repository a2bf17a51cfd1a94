"""Reasoning is neither cut by stop strings nor lost when a turn is continued."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coordinator.frontend.chat_reader import ChatReply
from coordinator.results import Delta
from coordinator.text.chat.formats.format import Turn
from coordinator.text.chat.formats.registry import FORMATS
from coordinator.text.chat.tools import read_tools
from stageline import Sampling
from tests.support.chat_formats import ARGUMENTS, SPEAKERS, WEATHER, make_speaker, puppet, unlike

pytestmark = pytest.mark.quick

ASK = {"role": "user", "content": "Weather?"}


@pytest.fixture(
    scope="module", params=[name for name in unlike(SPEAKERS) if SPEAKERS[name].thought]
)
def speaking(request, model, tmp_path_factory):
    folder = make_speaker(model, tmp_path_factory.mktemp("speaker") / "m", request.param)
    with puppet(folder) as llm:
        yield llm, SPEAKERS[request.param]


@pytest.mark.parametrize("stop", ["Hm", "\n", ">"])
def test_stop_strings_count_in_the_answer_only(speaking, stop):
    llm, speaker = speaking
    llm.say(f"{speaker.thought}{speaker.answer_lead}Wet{stop}more")
    done = llm.chat([ASK], Sampling(stop=stop))
    assert (done.reasoning, done.content, done.stop_string) == ("Hm.", "Wet", stop)
    assert done.text in ("Wet", f"{speaker.thought}Wet") and done.finish_reason == "stop"


@pytest.mark.parametrize("stop", ["<s>", "\n<s>"])
def test_a_stop_string_may_hold_a_marker_that_is_never_shown(speaking, stop):
    llm, speaker = speaking
    llm.say(f"{speaker.thought}{speaker.answer_lead}Wet{stop}more")
    done = llm.chat([ASK], Sampling(stop=[stop, "never"]))
    assert (done.reasoning, done.content, done.stop_string) == ("Hm.", "Wet", stop)


def test_a_stop_string_does_not_break_a_call(speaking):
    llm, speaker = speaking
    llm.say(speaker.thought + speaker.call)
    done = llm.chat([ASK], Sampling(stop=["city", "\n"]), tools=[WEATHER])
    assert (done.tool_calls, done.stop_string) == (
        [{"name": "weather", "arguments": ARGUMENTS}],
        None,
    )


@given(st.text("ab \n", max_size=12), st.text("ab \n", min_size=1, max_size=3), st.integers(1, 9))
def test_the_text_with_markup_ends_where_the_answer_does(answer, stop, size):
    thought, answer = f"<think>{stop}b</think>", f"x{answer}"
    reply = ChatReply(Turn(FORMATS[-1], read_tools([WEATHER], None, None)), False, [stop])
    whole, deltas = thought + answer, []
    for start in range(0, len(whole), size):
        reason = "length" if start + size >= len(whole) else None
        deltas.append(reply.read(Delta(whole[start : start + size], finish_reason=reason)))
        if deltas[-1].finish_reason:
            break
    content = "".join(p.text for delta in deltas for p in delta.parts if p.kind == "content")
    assert content == answer.partition(stop)[0]
    assert "".join(delta.text for delta in deltas) == thought + content


def continued(llm, **message):
    """The prompt, and what follows the part that a new turn would have."""
    messages = [ASK, {"role": "assistant"} | message]
    prompt = llm.chat_prompt(messages, continue_final_message=True)
    return prompt, llm.tokenizer.decode(prompt, special=True).partition("}]}")[2]


def test_a_continued_turn_shows_its_reasoning_once_as_the_model_wrote_it(speaking):
    llm, speaker = speaking
    prompt, ending = continued(llm, reasoning_content="Hm.", content="It is")
    written = f"{speaker.prompt_end}{speaker.thought}{speaker.answer_lead}It is"
    assert ending == written or not speaker.markers
    assert "".join(ending.split()) == "".join(written.split())
    llm.say(" wet.")
    done = llm.generate(prompt)
    assert (done.reasoning, done.content) == ("", " wet.")


def test_open_reasoning_goes_on_as_reasoning(speaking):
    llm, speaker = speaking
    before, after = (speaker.prompt_end + speaker.thought).split("Hm.")
    forms = [{"reasoning_content": "Hm"}]
    if not speaker.answer_lead:  # in harmony, text never holds markup
        forms.append({"content": f"{before}Hm"})
    for message in forms:
        prompt, ending = continued(llm, **message)
        assert "".join(ending.split()) == "".join(f"{before}Hm".split())
        llm.say(f" so.{after}{speaker.answer_lead}{{}}")
        done = llm.generate(prompt, Sampling(json_object=True))
        assert (done.reasoning, done.content) == (" so.", "{}")


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nIt", "Hm.\n</think>\n\nIt"])
def test_reasoning_in_the_text_is_not_opened_or_closed_twice(model, tmp_path, content):
    with puppet(make_speaker(model, tmp_path / "m", "qwen xml")) as llm:
        assert continued(llm, content=content)[1] == "<think>\nHm.\n</think>\n\nIt"
