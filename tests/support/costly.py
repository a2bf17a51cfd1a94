"""Schemas and grammars that llguidance cannot take, or only at great cost."""

import random
import string


def chain_of_references(length):
    links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "boolean"}}}


def chain_of_terminals(length):
    links = [f"T{i}: T{i + 1}" for i in range(length)]
    return "\n".join(["start: T0", *links, f'T{length}: "a"'])


def long_pattern(start="", end=""):
    return {"type": "string", "pattern": start + "a?" * 32_000 + end}


def many_choices():
    return {"oneOf": [{"const": f"v{i}"} for i in range(20_000)]}


def long_enum():
    """Of words that have little in common."""
    pick = random.Random(0).choices
    return {"enum": ["".join(pick(string.ascii_letters, k=8)) for _ in range(80_000)]}
