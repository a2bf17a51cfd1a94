"""The header of a safetensors file, for models and for saved prefixes.

The safetensors library maps the file and cannot give an offset, so the header is read here.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

LENGTH_BYTES = 8  # the header's length comes before it
MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class StoredTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    start: int  # of its bytes, counted from the end of the header
    stop: int


def header_length(start: bytes) -> int:
    return int.from_bytes(start[:LENGTH_BYTES], "little")


def parse_header(text: bytes) -> tuple[Any, dict[str, StoredTensor]]:
    """The metadata as it stands, and the tensors. Any other text raises ValueError."""
    try:
        header = json.loads(text)
        metadata = header.pop("__metadata__", {})
        return metadata, {name: _stored(fields) for name, fields in header.items()}
    except (AttributeError, KeyError, RecursionError, TypeError) as error:
        raise ValueError("not a safetensors header") from error


def encode_header(metadata: Mapping[str, str], tensors: Mapping[str, StoredTensor]) -> bytes:
    """With its length in front, and padded so that the tensors are aligned."""
    header: dict[str, Any] = {"__metadata__": metadata}
    for name, (dtype, shape, *span) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def _stored(fields: dict[str, Any]) -> StoredTensor:
    (start, stop), shape = fields["data_offsets"], tuple(fields["shape"])
    if not all(type(number) is int and number >= 0 for number in (start, stop, *shape)):
        raise ValueError("not a shape or an offset")
    return StoredTensor(str(fields["dtype"]), shape, start, stop)
