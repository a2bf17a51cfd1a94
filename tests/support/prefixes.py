"""Saved prefixes, as a program with only the manual and the safetensors library would read them."""

import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import safetensors.numpy

from stageline.cli.app import app

STORED = Path(__file__).parents[1] / "stored"
CHAT_MODEL = STORED / "chat-model"


def stored_copy(name, folder):
    return Path(shutil.copy(STORED / f"{name}.safetensors", folder))


def segments(path):
    """Each whole one's metadata and tensors, and where it ends."""
    data, start, found = path.read_bytes(), 0, []
    while start + 8 <= len(data):
        body = start + 8 + int.from_bytes(data[start : start + 8], "little")
        if body > len(data):
            break
        header = json.loads(data[start + 8 : body])
        metadata = header.pop("__metadata__")
        if (stop := body + max(entry["data_offsets"][1] for entry in header.values())) > len(data):
            break
        found.append((metadata, safetensors.numpy.load(data[start:stop]), start := stop))
    return found


def conversation(path):
    texts = [part.get("conversation") or part.get("note") for part, *_ in segments(path)]
    return [message for text in texts if text for message in json.loads(text)["messages"]]


def questions(path):
    return [message["content"] for message in conversation(path) if message["role"] == "user"]


def saved_tokens(path):
    return [i for _, tensors, _ in segments(path) for i in tensors["token_ids"].tolist()]


def command(*arguments, lines=()):
    """Runs it greedily in this process, and gives stdout and stderr. Lines are drawn as it asks."""
    flags = ("--max-tokens", 8, "--temperature", 0)
    remaining, out, err = iter(lines), io.StringIO(), io.StringIO()
    stdin = SimpleNamespace(isatty=lambda: False, readline=lambda: next(remaining, ""))
    with mock.patch("sys.stdin", stdin), redirect_stdout(out), redirect_stderr(err):
        app([*map(str, (*arguments, *flags))], standalone_mode=False)
    return out.getvalue(), err.getvalue()


def resume(model, path, lines, *flags):
    return command("chat", model, "--prompt-cache", path, "--resume", *flags, lines=lines)
