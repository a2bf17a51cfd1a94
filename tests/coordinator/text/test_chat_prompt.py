"""What is made of a chat prompt keeps its turn while it keeps its ending, or else says so."""

import copy
import pickle

import pytest

from stageline import ChatCompletion, Sampling
from tests.support.chat_formats import ARGUMENTS, SPEAKERS, WEATHER, make_speaker, puppet
from tests.support.checks import refused

pytestmark = pytest.mark.quick

ASK = [{"role": "user", "content": "Weather?"}]
SPEAKER = SPEAKERS["qwen xml"]


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    with puppet(make_speaker(model, tmp_path_factory.mktemp("speaker") / "m", "qwen xml")) as llm:
        yield llm


def without_middle(prompt):
    del prompt[3:9]
    return prompt


def extended(prompt):
    same = prompt
    prompt += [7]
    assert same is prompt
    return prompt


SAME_ENDING = {
    "tail": lambda prompt: prompt[-20:],
    "last token": lambda prompt: prompt[-1:],
    "whole slice": lambda prompt: prompt[:],
    "copy": lambda prompt: prompt.copy(),
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda prompt: pickle.loads(pickle.dumps(prompt)),
    "head": lambda prompt: list(prompt[:2]) + prompt,
    "both ends": lambda prompt: prompt[:3] + prompt[-20:],
    "in place": without_middle,
    "nothing more": lambda prompt: prompt + list(prompt[:0]),
}
OTHER_ENDING = {
    "more": lambda prompt: prompt + list(prompt[:2]),
    "cut": lambda prompt: prompt[:-1],
    "in place": extended,
}


@pytest.mark.parametrize("change", SAME_ENDING.values(), ids=SAME_ENDING)
def test_with_its_ending_a_prompt_keeps_its_parsing_and_its_grammar(llm, change):
    given = llm.chat_prompt(ASK, tools=[WEATHER], tool_choice="required")
    expected, prompt = change(list(given)), change(given)
    assert prompt == expected
    llm.say(SPEAKER.thought + SPEAKER.call)
    done = llm.generate(prompt)
    assert (done.reasoning, done.tool_calls) == (
        "Hm.",
        [{"name": "weather", "arguments": ARGUMENTS}],
    )
    llm.say(SPEAKER.thought + "No.")
    with refused():
        llm.generate(prompt)


@pytest.mark.parametrize("change", OTHER_ENDING.values(), ids=OTHER_ENDING)
def test_with_another_ending_a_prompt_is_raw_and_says_so(llm, change, caplog):
    forced = change(llm.chat_prompt(ASK, tools=[WEATHER], tool_choice="required"))
    with refused("continue_final_message"):
        llm.generate(forced)
    llm.say("", end="")
    assert llm.score(forced) == llm.score(list(forced)) and not caplog.text
    prompt, short = change(llm.chat_prompt(ASK)), Sampling(max_tokens=3, temperature=0)
    raw = llm.generate(list(prompt), short)
    assert not isinstance(raw, ChatCompletion) and not caplog.text
    assert llm.generate(prompt, short).text == raw.text and "list(prompt)" in caplog.text


def test_of_two_prompts_joined_the_second_asks_for_the_reply(llm):
    first, second = llm.chat_prompt(ASK), llm.chat_prompt(ASK, tools=[WEATHER])
    assert (first + second).turn is second.turn and (second + first).turn is first.turn
