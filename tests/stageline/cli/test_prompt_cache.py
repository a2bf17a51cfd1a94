"""A saved conversation is never lost, and each turn writes only what it adds."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
from itertools import pairwise

import pytest

from coordinator.kv_transfer import prefix_file
from coordinator.kv_transfer.prefix_kv import PrefixKV
from coordinator.kv_transfer.prefix_segment import Segment
from stageline import Coordinator, StagelineError
from tests.support import tiny
from tests.support.checks import bits, greedy, refused, seeded
from tests.support.prefixes import (
    CHAT_MODEL,
    STORED,
    command,
    conversation,
    questions,
    resume,
    saved_tokens,
    segments,
)
from tests.support.stand_ins import NanFilled, start_with
from tests.support.variants import QWEN3_5

TURNS = ["the first question", "the second question", "the third question"]
LONG = "the " * 60
# Each is as tiny.TEMPLATE, with this in place of a message's content.
REWRITES = {
    "nothing": "{{ m.content }}",
    "old replies": "{{ '' if m.role == 'assistant' and loop.revindex > 3 else m.content }}",
    "the last question": "{{ 'Answer in few words, and politely. ' * loop.last }}{{ m.content }}",
    "everything": "{{ messages | length }} {{ m.content }}",
}
KILLED = """
import itertools, os, sys
from coordinator.kv_transfer.prefix_segment import Segment
from stageline.cli import main

seal, numbers, fatal = Segment.seal, itertools.count(1), int(sys.argv.pop(1))

def seal_or_die(segment):
    if next(numbers) == fatal:
        segment._file.flush()
        os.kill(os.getpid(), 9)
    seal(segment)

Segment.seal = seal_or_die
main()
"""


def assert_loads_whole(model, path):
    prompt = [*saved_tokens(path), 5]
    with Coordinator(model) as llm:
        expected = llm.generate(prompt, greedy(5))
    with start_with(NanFilled, model) as llm:
        llm.load_prefix(path)
        done = llm.generate(prompt, greedy(5))
    assert (bits(done), done.cached_tokens) == (bits(expected), len(prompt) - 1)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "talks").mkdir()
    return tmp_path / "talks" / "talk.kv"


@pytest.fixture
def talk(path):
    resume(CHAT_MODEL, path, TURNS[:2])
    return path


def messages_in(path):
    with prefix_file.opened(path) as saved:
        return saved.messages


def test_nothing_else_writes_to_a_file_while_a_chat_has_it(path, monkeypatch):
    monkeypatch.setattr("coordinator.kv_transfer.prefix_writer._LOCK_PAUSE_S", 0)
    new_chat = ("chat", CHAT_MODEL, "--prompt-cache", path)

    def lines():
        for line in (TURNS[0], "/clear", *TURNS[1:]):
            before = path.read_bytes()
            with refused("Another chat", path):
                resume(CHAT_MODEL, path, ["mine"])
            if questions(path):
                assert "left as it is" in command(*new_chat, lines=["mine"])[1]
            else:
                with refused("Another chat", path):
                    command(*new_chat, lines=["mine"])
            with Coordinator(CHAT_MODEL) as llm, refused(path):
                llm.save_prefix(LONG, path)
            assert command("run", CHAT_MODEL, LONG, "--prompt-cache", path)[0]
            assert path.read_bytes() == before
            yield line

    resume(CHAT_MODEL, path, lines())
    resume(CHAT_MODEL, path, ["after it"])
    assert questions(path) == [*TURNS[1:], "after it"]
    assert os.listdir(path.parent) == [path.name]


def test_only_resume_changes_a_conversation(talk):
    before = talk.read_bytes()
    with Coordinator(CHAT_MODEL) as llm:
        assert llm.load_prefix(talk) == len(saved_tokens(talk)) > 0
        with refused(talk, "holds a conversation"):
            llm.save_prefix(LONG, talk)
    command("run", CHAT_MODEL, LONG, "--prompt-cache", talk)
    command("chat", CHAT_MODEL, "--prompt-cache", talk, lines=[LONG, "/clear"])
    assert talk.read_bytes() == before


def test_a_conversation_that_arrives_during_a_save_is_kept(talk, monkeypatch):
    target, compute = talk.with_name("target"), PrefixKV.compute
    monkeypatch.setattr(PrefixKV, "compute", lambda *a: shutil.copy(talk, target) and compute(*a))
    assert "not saved" in command("run", CHAT_MODEL, LONG, "--prompt-cache", target)[1]
    assert target.read_bytes() == talk.read_bytes()


def test_a_chat_whose_file_is_taken_away_writes_it_again_but_not_over_another(talk):
    def lines():
        os.rename(talk, other := talk.with_name("other"))
        yield "after the move"
        assert (questions(talk), questions(other)) == ([*TURNS[:2], "after the move"], TURNS[:2])
        resume(CHAT_MODEL, other, ["its own turn"])
        os.rename(other, talk)
        yield "after the swap"

    with refused("holds a conversation"):
        resume(CHAT_MODEL, talk, lines())
    assert questions(talk) == [*TURNS[:2], "its own turn"]


@pytest.mark.parametrize(
    ("line", "fatal", "kept"), [(TURNS[2], 1, 2), (TURNS[2], 2, 3), ("/clear", 1, 2)]
)
def test_a_kill_during_a_save_leaves_the_last_whole_turn_and_no_litter(talk, line, fatal, kept):
    flags = ("--prompt-cache", talk, "--resume", "--max-tokens", 8)
    arguments = [sys.executable, "-c", KILLED, *map(str, (fatal, "chat", CHAT_MODEL, *flags))]
    ended = subprocess.run(arguments, input=line, text=True, capture_output=True, timeout=200)
    assert ended.returncode == -signal.SIGKILL, ended.stderr
    assert os.listdir(talk.parent) == [talk.name]
    resume(CHAT_MODEL, talk, ["again"])
    assert questions(talk) == [*TURNS[:kept], "again"]
    assert segments(talk)[-1][2] == talk.stat().st_size


def test_a_file_that_ends_anywhere_in_a_later_save_has_the_turns_before_it(talk):
    whole, parts = conversation(talk), segments(talk)
    ends = [stop for metadata, _, stop in parts if "conversation" in metadata]
    for size in reversed(range(parts[0][2], parts[-1][2])):
        if any(-400 < size - stop < 700 for *_, stop in parts):
            os.truncate(talk, size)
            assert messages_in(talk) == whole[: 2 * sum(end <= size for end in ends)]


def test_damage_to_an_earlier_turn_is_never_taken_for_an_unfinished_save(talk):
    whole, parts = conversation(talk), segments(talk)
    data = talk.read_bytes()
    with talk.open("r+b", buffering=0) as file:
        for at in range(parts[0][2], parts[1][2] + 600):
            os.pwrite(file.fileno(), bytes([data[at] ^ 8]), at)
            try:
                assert messages_in(talk) == whole
            except StagelineError as error:
                good = max(stop for *_, stop in parts if stop <= at)
                assert f"head -c {good} " in str(error)
            os.pwrite(file.fileno(), data[at : at + 1], at)


def test_a_conversation_outlives_damage_to_its_kv(talk):
    expected, _ = command("chat", CHAT_MODEL, lines=TURNS)
    with talk.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"\x7f" * 100)
    out, err = resume(CHAT_MODEL, talk, TURNS[2:])
    assert expected.endswith(f"\n{out}") and "computed their KV again" in err
    assert questions(talk) == TURNS and "again" not in resume(CHAT_MODEL, talk, [])[1]


def test_a_turn_is_kept_when_there_is_no_room_for_its_kv(talk, monkeypatch):
    def fill_disk(segment, name, rows):
        if name in segment.layers:
            raise OSError(28, "No space left on device")
        write(segment, name, rows)

    write = Segment.write
    with monkeypatch.context() as full, refused("No space"):
        full.setattr(Segment, "write", fill_disk)
        resume(CHAT_MODEL, talk, TURNS[2:])
    resume(CHAT_MODEL, talk, ["again"])
    assert questions(talk) == [*TURNS, "again"]


def test_drafts_of_killed_saves_are_removed_and_nothing_else(talk):
    draft = (STORED / "chat-v1.safetensors").read_bytes()[:5000]
    killed, running, foreign = (talk.with_name(f".{digit * 16}.partial") for digit in "abc")
    for name, data in ((killed, draft), (running, draft), (foreign, b"another program's file")):
        name.write_bytes(data)
    with running.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        resume(CHAT_MODEL, talk, [])
    assert {*talk.parent.iterdir()} == {talk, running, foreign}


@pytest.mark.parametrize("has_nameless_files", [True, False])
def test_only_its_owner_can_read_it_and_clear_erases_it(path, monkeypatch, has_nameless_files):
    if not has_nameless_files:
        monkeypatch.setattr("os.O_TMPFILE", os.O_DIRECTORY)  # as a kernel without them reads it
    path.touch()
    for lines in (TURNS[:1], TURNS[1:], ["/clear", "afresh"]):
        path.chmod(0o644)
        resume(CHAT_MODEL, path, lines)
        assert path.stat().st_mode & 0o777 == 0o600
    assert questions(path) == ["afresh"] and b"question" not in path.read_bytes()
    assert os.listdir(path.parent) == [path.name]


def test_a_chat_that_cannot_start_leaves_no_file(path):
    with refused("nowhere"):
        resume("./nowhere", path, [])
    assert not os.listdir(path.parent)


def test_a_chat_with_a_salt_finds_its_kv_again(path):
    resume(CHAT_MODEL, path, TURNS[:2], "--cache-salt", "ours")
    with refused("cache_salt"):
        resume(CHAT_MODEL, path, TURNS[2:])
    count = len(saved_tokens(path))
    assert f"({count} cached)" in resume(CHAT_MODEL, path, TURNS[2:], "--cache-salt", "ours")[1]


@pytest.mark.parametrize(
    ("name", "rewritten"),
    [
        *(("mistral", rewritten) for rewritten in REWRITES),
        ("gemma3", "old replies"),
        ("mistral-window", "nothing"),
    ],
)
def test_turns_are_only_appended_and_nothing_is_written_twice(
    variant_folder, tmp_path, path, name, rewritten
):
    template = tiny.TEMPLATE.replace("{{ m.content }}", REWRITES[rewritten])
    model = shutil.copytree(variant_folder(name), tmp_path / "model")
    tiny.add_tokenizer(model, template=template)
    states = []

    def lines(count):
        for _ in range(count):
            yield f"question {len(states)}"
            states.append((path.stat().st_ino, path.read_bytes()))

    resume(model, path, lines(6))
    resume(model, path, lines(6))
    for (old_inode, old), (inode, new) in pairwise(states):
        assert inode == old_inode and new.startswith(old)
    assert len(questions(path)) == 12

    messages = [*conversation(path), {"role": "user", "content": "and now?"}]
    with Coordinator(model) as llm:
        prompt, stored = llm.chat_prompt(messages), saved_tokens(path)
        expected = llm.generate(prompt, seeded(5, 1))
    assert stored == prompt[: len(stored)]
    assert rewritten == "everything" or len(stored) > 0.6 * len(prompt)
    with start_with(NanFilled, model, kv_tokens=len(prompt) + 32, chunk=16) as llm:
        llm.load_prefix(path)
        done = llm.generate(prompt, seeded(5, 1))
    assert (bits(done), done.cached_tokens) == (bits(expected), len(stored))


@pytest.mark.parametrize("name", ["gemma3", "phi3-longrope"])
def test_turns_longer_than_the_window_or_past_the_rope_switch_load_exactly(
    variant_folder, tmp_path, path, name
):
    model = tiny.add_tokenizer(shutil.copytree(variant_folder(name), tmp_path / "model"))
    resume(model, path, ["a", "xyz" * 120, "b", "xyz" * 100, "c"], "--chunk", 16, "--context", 900)
    assert_loads_whole(model, path)
    assert len(questions(path)) == 5 and len(saved_tokens(path)) + 1 > 700


def test_snapshots_of_old_turns_do_not_fill_the_file(tmp_path, path):
    large_state = QWEN3_5 | {"linear_value_head_dim": 48}
    model = tiny.add_tokenizer(tiny.make_model(tmp_path / "model", "qwen3_5_text", **large_state))
    counts = []  # of the snapshots in the file

    def lines():
        for turn in range(9):
            yield "xyz" * 40 if turn == 0 else "a"
            counts.append(sum("snapshots" in metadata for metadata, *_ in segments(path)))

    resume(model, path, lines())
    changes = {later - earlier for earlier, later in pairwise(counts)}
    assert min(changes) < 0 and max(changes) == 1 and counts[-1] > 1
    assert {metadata["version"] for metadata, *_ in segments(path)} == {"3"}
    assert_loads_whole(model, path)
    assert len(questions(path)) == 9


def test_a_file_that_cannot_be_renamed_over_gives_an_error_and_stays_whole(talk, monkeypatch):
    def busy(*_):  # as when a container mounts the file alone
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    before = talk.read_bytes()
    monkeypatch.setattr("pathlib.Path.replace", busy)
    with refused("Cannot write", talk, "busy"):
        resume(CHAT_MODEL, talk, ["/clear"])
    assert (talk.read_bytes(), [*talk.parent.iterdir()]) == (before, [talk])


@pytest.mark.quick
def test_run_saves_a_prompt_that_only_the_kv_store_has(path, tmp_path):
    run = ("run", CHAT_MODEL, LONG, "--kv-store", tmp_path / "kv")
    command(*run)
    _, first = command(*run, "--prompt-cache", path)
    assert "cached" in first and "saved" in first and len(saved_tokens(path)) >= 48
    assert "saved" not in command(*run, "--prompt-cache", path)[1]
