"""Rearranges earlier messages, for the templates that take them in only one order."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from coordinator.text.chat.messages import History, Message, text_of

NO_RESULT = "[The call gave no result.]"


def with_results(messages: History) -> Iterator[tuple[Message, list[tuple[Any, Any]]]]:
    """Each message with its (call, result) pairs. None stands for a side that is missing."""
    groups: list[tuple[Message, History]] = []
    for message in messages:
        if message["role"] == "tool" and groups and "tool_calls" in groups[-1][0]:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    for message, results in groups:
        calls = message.get("tool_calls", [])
        by_id = {result.get("tool_call_id"): result for result in results}
        if len(by_id) == len(results) and by_id.keys() <= {call.get("id", 0) for call in calls}:
            yield message, [(call, by_id.pop(call.get("id"), None)) for call in calls]
        else:
            yield message, list(zip_longest(calls, results))


def one_call_at_a_time(messages: History) -> History:
    """Splits a message of several calls, and puts each call's result right after it."""
    ordered: History = []
    for message, pairs in with_results(messages):
        if not pairs:
            ordered.append(message)
        for call, result in pairs:
            ordered += [message | {"tool_calls": [call]}] if call else []
            ordered += [result] if result else []
            message = {"role": "assistant", "content": ""}
    return ordered


def in_order_of_calls(messages: History) -> History:
    """For templates that show no ids, where only its place tells which call a result answers."""
    ordered: History = []
    for message, pairs in with_results(messages):
        results = [result for _, result in pairs]
        ordered.append(message)
        if any(results):
            ordered += [result or {"role": "tool", "content": NO_RESULT} for result in results]
    return ordered


def with_short_ids(messages: History) -> History:
    """Of nine letters and digits."""
    return with_ids(messages, lambda call, at, index: _short_id(call.get("id", f"{at} {index}")))


def with_ids(messages: History, make_id: Callable[[Message, int, int], str]) -> History:
    """Each call and its result share a new id, also where they had none.

    It is made from the call, its message's place, and its own place in that. A result with no
    call stands for an empty one.
    """
    renamed: History = []
    for message, pairs in with_results(messages):
        ids = [make_id(call or {}, len(renamed), index) for index, (call, _) in enumerate(pairs)]
        calls = [call | {"id": own} for own, (call, _) in zip(ids, pairs) if call]
        renamed.append(message | {"tool_calls": calls} if calls else message)
        renamed += [
            result | {"tool_call_id": own} for own, (_, result) in zip(ids, pairs) if result
        ]
    return renamed


def _short_id(given: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def with_hermes_calls(message: Message) -> Message:
    """Its calls become a part of its text."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    texts = [f"<tool_call>\n{json.dumps(c, ensure_ascii=False)}\n</tool_call>" for c in calls]
    content = "\n".join([message["content"], *texts]).lstrip()
    return {"role": "assistant", "content": content} if texts else message


def joined(messages: History, *pairs: tuple[str, str]) -> History:
    """Where neighbours have one of these pairs of roles, the first takes the text of the second."""
    runs: list[History] = []
    for message in messages:
        if runs and (runs[-1][0]["role"], message["role"]) in pairs:
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[0] | {"content": "\n\n".join(text_of(m.get("content")) for m in run)}
        if len(run) > 1
        else run[0]
        for run in runs
    ]
