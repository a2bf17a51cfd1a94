"""A request's input items, with those that it refers to, as chat messages."""

from typing import Any

from coordinator.text.chat.messages import text_of
from stageline.server.apis.chat import not_shown, with_reasoning_joined
from stageline.server.apis.responses.tool_adapters import CALL_TYPES, earlier_call, search_result
from stageline.server.apis.store import Shelf
from stageline.server.body import MAX_BODY_BYTES, MAX_ITEMS, Json, member, parse_body, unsupported
from stageline.server.encoding import to_json
from stages.errors import StagelineError


class History:
    """Items are stored as JSON. A response is stored as all of its items, with commas between."""

    def __init__(self, given: Any, previous_id: str | None) -> None:
        items = [{"role": "user", "content": given}] if isinstance(given, str) else given
        if not isinstance(items, list) or len(items) > MAX_ITEMS or not (items or previous_id):
            raise StagelineError(f"input={given!r:.80}; give text, or 1 to {MAX_ITEMS:,} items.")
        self._items: list[Any] = items  # those from the store are bytes until `read`
        self._previous_id, self._encoded = previous_id, b""
        self._shelf: Shelf | None = None  # if the response is to be kept

    async def recall(self, shelf: Shelf, keeps: bool) -> int:
        """Returns how many bytes came from the store."""
        ids = [member(item, "id", str) for item in self._items if _is_reference(item)]
        ids += [self._previous_id] if self._previous_id else []
        found = await shelf.get(dict.fromkeys(ids)) if ids else {}
        if (num_bytes := sum(map(len, found.values()))) > MAX_BODY_BYTES:
            return num_bytes

        def stored(label: str, own_id: str) -> bytes:
            if (data := found.get(own_id)) is None:
                raise StagelineError(
                    f"{label}={own_id!r:.80} is not among the recent responses that this server "
                    "keeps. Send the whole conversation, as clients do with store=false."
                )
            return data

        items = [
            stored("item_reference", member(item, "id", str)) if _is_reference(item) else item
            for item in self._items
        ]
        if self._previous_id:
            items.insert(0, stored("previous_response_id", self._previous_id))
        self._items, self._shelf = items, shelf if keeps else None
        return sum(len(item) for item in items if isinstance(item, bytes))

    def read(self) -> None:
        """After `recall`, on a worker thread."""
        has_stored = any(isinstance(item, bytes) for item in self._items)
        if has_stored or self._shelf:
            self._encoded = b",".join(map(_encode, self._items))
        if has_stored:
            self._items = parse_body(b'{"input":[%b]}' % self._encoded)["input"]

    async def keep(self, response_id: str, output: list[Json]) -> None:
        if self._shelf:
            encoded = {item["id"]: _encode(item) for item in output}
            whole = b",".join((self._encoded, *encoded.values()))
            await self._shelf.put({response_id: whole, **encoded})

    def added_tools(self) -> list[Any]:
        kinds = ("additional_tools", "tool_search_output")
        items = (item for item in self._items if member(item, "type", str, "") in kinds)
        return [tool for item in items for tool in member(item, "tools", list)]

    def messages(self) -> list[Json]:
        """An assistant's reasoning, text and calls are items here, and one message in chat."""
        messages: list[Json] = []

        def assistant() -> Json:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            return messages[-1]

        def add_result(item: Json, content: Any) -> None:
            call_id = member(item, "call_id", str)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

        for item in self._items:
            kind = member(item, "type", str, "message")
            if kind.startswith("tool_search") and not item.get("call_id"):
                continue  # a provider's own search, whose tools are in the prompt anyway
            if kind == "message" and member(item, "role", str) == "assistant":
                assistant()["content"].append({"text": text_of(item.get("content"))})
            elif kind == "message":
                messages.append({"role": item["role"], "content": item.get("content")})
            elif kind == "reasoning":
                if text := text_of(item.get("content") or []):  # the model wrote no summary
                    assistant().setdefault("reasoning_content", []).append(text)
            elif kind in CALL_TYPES:
                assistant()["tool_calls"].append(earlier_call(item))
            elif kind in ("function_call_output", "custom_tool_call_output"):
                add_result(item, item.get("output"))
            elif kind == "tool_search_output":
                add_result(item, search_result(item))
            elif kind.startswith("input_"):  # a part out of its place; media are refused by name
                messages.append({"role": "user", "content": [item]})
            elif kind == "compaction_trigger":
                raise unsupported("input", item)
            elif kind.endswith("_call"):
                assistant()["content"].append({"text": not_shown(kind)})
            elif kind != "additional_tools":
                messages.append({"role": "user", "content": not_shown(kind)})
        return [*map(with_reasoning_joined, messages)]


def _is_reference(item: Any) -> bool:
    is_bare = isinstance(item, dict) and "id" in item and "role" not in item
    return is_bare and item.get("type") in (None, "item_reference")


def _encode(item: Any) -> bytes:
    return item if isinstance(item, bytes) else to_json(item).encode()
