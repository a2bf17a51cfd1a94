"""Saved prefixes that earlier versions wrote open whole. Their KV is only a cache."""

from stageline import Coordinator
from tests.support.checks import bits, seeded
from tests.support.prefixes import (
    CHAT_MODEL,
    STORED,
    conversation,
    resume,
    saved_tokens,
    stored_copy,
)

TEXT = "The ferry leaves at nine, and the last one returns at six."
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "My bicycle is green."},
    {"role": "assistant", "content": "########"},
    {"role": "user", "content": "Which colour is it? é 🙂"},
    {"role": "assistant", "content": "########"},
]


def after_loading(model, path, **settings):
    """How many tokens were then cached, and whether the bits were those of no cache."""
    prompt = [*saved_tokens(path), 5]
    with Coordinator(model, **settings) as llm:
        expected = llm.generate(prompt, seeded(6, 1, cache_salt="apart"))
        assert llm.load_prefix(path) == len(prompt) - 1
        done = llm.generate(prompt, seeded(6, 1))
        return done.cached_tokens, bits(done) == bits(expected) and llm.status().exact


def test_prefixes_of_version_1_open_whole_and_stay_exact():
    for model, name, count in (
        (STORED / "model", "prefix-v1", 32),
        (CHAT_MODEL, "text-v1", 48),
        (CHAT_MODEL, "chat-v1", 112),
    ):
        assert after_loading(model, STORED / f"{name}.safetensors") == (count, True)


def test_a_conversation_of_version_1_goes_on(tmp_path):
    path, messages = stored_copy("chat-v1", tmp_path), [*TALK, {"role": "user", "content": "ok"}]
    out, err = resume(CHAT_MODEL, path, ["ok"])
    with Coordinator(CHAT_MODEL) as llm:
        expected = llm.chat(messages, seeded(8, 0).replace(temperature=0))
    assert out == f"{expected.text}\n"
    assert f"prefill: {expected.prompt_tokens} tokens (112 cached)" in err
    assert conversation(path) == [*messages, {"role": "assistant", "content": expected.text}]
