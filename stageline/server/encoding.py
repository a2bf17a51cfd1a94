"""JSON that is written a little at a time, since no other thread runs during one `json.dumps`."""

import json
from collections.abc import Iterator
from typing import Any

Piece = bytes | memoryview


class Items(bytearray):
    """An array whose items are encoded as they come, which also takes far less memory."""

    def add(self, value: Any) -> None:
        self.extend(f"{to_json(value)},".encode())


def to_json(value: Any) -> str:
    """In ASCII, so that no character can be taken for the end of a line, or fail to encode."""
    return json.dumps(value, separators=(",", ":"))


def json_pieces(value: Any) -> Iterator[Piece]:
    """Objects may hold Items, and iterators in place of long lists."""
    if isinstance(value, Items):
        yield from (b"[", memoryview(value)[:-1], b"]")
    elif isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' * bool(index)}{to_json(key)}:".encode()
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from json_pieces(item)
        yield b"]"
    else:
        yield to_json(value).encode()
