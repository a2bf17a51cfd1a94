"""How settings are read, as people type them in Python, in flags and in YAML."""

import os
import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field

from stages.byte_sizes import parse_size


def refuse_grouped_digits(value: Any) -> Any:
    """pydantic would take the whole number 8.000 for 8."""
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}([.,]\d{3})+\s*", value):
        raise ValueError("it is ambiguous, so write it with no thousands separator")
    return value


def _items(value: Any) -> list[str]:
    """A list, or text with commas, or a list of such texts."""
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return [
        word.strip() for item in (value if is_list else [value]) for word in str(item).split(",")
    ]


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _words(value: Any) -> list[str]:
    return [word for item in _items(value) for word in item.split()]


def _sizes(value: Any) -> list[int]:
    sizes, items = [], _items(value)
    if any(re.fullmatch(r"(\d+ *x *)?\d{1,6}", a) and b[-1:].isalpha() for a, b in pairwise(items)):
        raise ValueError("a comma comes between stages, so write 1.5GiB, or give each size a unit")
    for item in items:
        match = re.fullmatch(r"(?:(\d{1,4}) *x *)?(.*)", item)
        if match is None or (size := parse_size(match[2])) is None:
            raise ValueError("it should be sizes such as 24GiB,12GiB or 8x80GiB")
        sizes += [size] * int(match[1] or 1)
    return sizes


def _size(value: Any) -> int:
    if "," in str(value) or len(sizes := _sizes(value)) != 1:
        raise ValueError("it should be one size, such as 100GiB or 1.5TiB")
    return sizes[0]


def _ports(value: Any) -> tuple[int, int]:
    ends = [*map(int, re.findall(r"\d+", str(value)))]
    if not (1 <= len(ends) <= 2 and 0 < ends[0] <= ends[-1] < 65536):
        raise ValueError("it should be a range of ports such as 7000-7099")
    return ends[0], ends[-1]


def _devices(value: Any) -> str:
    devices = [device.lower() for device in _items(value)]
    if not devices or not all(re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", d) for d in devices):
        raise ValueError("it should be 'auto', 'cpu', 'cuda' or 'cuda:N'")
    return ",".join(devices)


def _drafts(value: Any) -> Any:
    if value == "":
        raise ValueError("it should be 'off', 'ngram', 'mtp' or a model")
    word = str(value).strip().lower()
    if word in ("off", "no", "n", "false", "none", "0"):
        return "off"
    if word == "mtp":
        return word
    return "ngram" if word in ("ngram", "on", "yes", "y", "true", "1") else _path(value)


ANY_CASE = BeforeValidator(lambda value: str(value).removeprefix("torch.").lower())

PathText = Annotated[str, BeforeValidator(_path)]
Counts = Annotated[tuple[int, ...], BeforeValidator(_words), Field(min_length=1)]
Addresses = Annotated[tuple[str, ...], BeforeValidator(_words)]
Sizes = Annotated[tuple[Annotated[ByteSize, Field(gt=0)], ...], BeforeValidator(_sizes)]
Size = Annotated[ByteSize, Field(ge=1 << 20), BeforeValidator(_size)]
Ports = Annotated[tuple[int, int], BeforeValidator(_ports)]
Devices = Annotated[str, BeforeValidator(_devices)]
Drafts = Annotated[str, BeforeValidator(_drafts)]
KernelsName = Annotated[Literal["auto", "reference", "cpu", "cuda"], ANY_CASE]
Dtype = Annotated[Literal["auto", "float32", "float16", "bfloat16"], ANY_CASE]
