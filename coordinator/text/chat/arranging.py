"""Puts a conversation into an order that its template takes, with no text lost.

What the template takes as it is stays as it is. A message only ever joins its neighbour, so the
prompt of the turns before it does not change.
"""

from collections.abc import Iterator
from itertools import groupby, takewhile

from coordinator.text.chat.formats.history import NO_RESULT
from coordinator.text.chat.messages import History, Message
from coordinator.text.chat.quirks import Quirks

_INSTRUCTING = ("system", "developer")
_STRAY_RESULTS = (("user", "tool", "assistant", "user"), ("system", "tool", "user"))


def arranged(messages: History, quirks: Quirks) -> History:
    leading = [*takewhile(_is_instruction, messages)]
    turns = [*_with_pairs_whole([*_results_first(messages[len(leading) :])], quirks)]
    turns = _with_instructions_placed(turns, quirks)
    leading = [m if quirks.takes(m["role"], "user") else m | {"role": "system"} for m in leading]
    roles = [message["role"] for message in leading]
    if not all(quirks.takes(roles[0], role, "user") for role in roles[1:]):
        leading = [_join(leading) | {"role": "system"}]
    if leading and not quirks.takes(leading[0]["role"], *(["user"] if turns else [])):
        leading, turns = [], _as_users(_join(leading), turns)
    if turns and turns[0]["role"] == "assistant":
        opening = [message["role"] for message in leading[:1]]
        if not quirks.takes(*opening, "assistant", "user"):
            turns.insert(0, {"role": "user", "content": ""})
    return leading + turns


def _with_instructions_placed(messages: History, quirks: Quirks) -> History:
    """As a user's turn, one after a result would make the template drop the reasoning so far."""
    runs: list[History] = []
    for message in messages:
        if not _is_instruction(message):
            runs.append([message])
            continue
        before = runs[-1][0]["role"]
        if roles := [
            r for r in (message["role"], "system") if quirks.takes_late(r, before == "tool")
        ]:
            runs.append([message | {"role": roles[0]}])
        elif before == "tool":
            runs[-1].append(message | {"content": f"System message: {message['content']}"})
        elif before == "user":
            runs[-1].append(message)
        else:
            runs.append([message | {"role": "user"}])
    return [*map(_join, runs)]


def _results_first(messages: History) -> Iterator[Message]:
    """An instruction between a call and its results waits for the last of them."""
    for _, run in groupby(messages, lambda m: m["role"] == "tool" or _is_instruction(m)):
        yield from sorted(run, key=_is_instruction)


def _with_pairs_whole(messages: History, quirks: Quirks) -> Iterator[Message]:
    """A client that cuts its history may leave a result with no call, or a call with no result."""
    is_called = False
    for message, after in zip(messages, [*messages[1:], None]):
        if message["role"] != "tool":
            is_called = "tool_calls" in message
        elif not (is_called or all(quirks.takes(*roles) for roles in _STRAY_RESULTS)):
            message = {"role": "user", "content": f"A tool's result: {message['content']}"}
        yield message
        is_asked = after and after["role"] in ("user", *_INSTRUCTING)
        if "tool_calls" in message and is_asked and not quirks.takes("user", "call", "user"):
            for call in message["tool_calls"]:
                own_id = {"tool_call_id": call["id"]} if "id" in call else {}
                yield {"role": "tool", "content": NO_RESULT} | own_id


def _as_users(instruction: Message, turns: History) -> History:
    """At the head of the first question."""
    asked = turns[:1] if turns and turns[0]["role"] == "user" else []
    return [_join([instruction | {"role": "user"}, *asked]), *turns[len(asked) :]]


def alternating(messages: History, quirks: Quirks) -> History:
    """It comes last, since calls and results may have become an assistant's and a user's text."""
    orders = {"user": ("user", "user"), "assistant": ("user", "assistant", "assistant", "user")}
    turns: History = []
    for role, run in groupby(messages, lambda m: "call" if "tool_calls" in m else m["role"]):
        own = [*run]
        must_join = len(own) > 1 and role in orders and not quirks.takes(*orders[role])
        turns += [_join(own)] if must_join else own
    return turns


def _join(run: History) -> Message:
    return run[0] | {"content": "\n\n".join(filter(None, (m["content"] for m in run)))}


def _is_instruction(message: Message) -> bool:
    return message["role"] in _INSTRUCTING
