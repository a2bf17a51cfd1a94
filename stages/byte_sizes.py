"""Sizes in bytes, as people type them in settings and in the environment."""

import re

_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?|\.\d+) *(?:([kmgtp])(i?b)?|b)?", re.ASCII)


def parse_size(text: str) -> int | None:
    """None if it is no size. 2GB is decimal, 2GiB and 2G are binary, and a bare number is bytes."""
    if (match := _SIZE.fullmatch(text.strip().lower())) is None:
        return None
    number, prefix, ending = match.groups()
    power = 1 + "kmgtp".index(prefix) if prefix else 0
    return int(float(number) * (1000 if ending == "b" else 1024) ** power)
