"""The kernels compile for each kind of card at real model sizes, with no card present."""

import json
import re
import sys

import pytest

from tests.cuda.support import (
    BY_ROW,
    PAIR_OF_CARDS,
    SHARED_BYTES,
    TILED,
    USUAL_CARDS,
    needs_triton,
    run,
)
from tests.support.checks import CHECKOUT


def kernels_in(folder):
    source = "".join(path.read_text() for path in (CHECKOUT / folder).rglob("*.py"))
    launched = re.findall(r"\b(_\w+)\[", source) + re.findall(r"\(batch, (_\w+),", source)
    return set(launched) & set(re.findall(r"jit.*\ndef (\w+)", source))


def cards_by_kernel(*flags):
    """After checking each build."""
    launched = kernels_in("stages")
    assert launched > {*TILED, *BY_ROW}
    done = run([sys.executable, "-m", "tests.cuda.builds", *flags], interprets=False)
    assert done.returncode == 0, done.stderr
    builds = [json.loads(line) for line in done.stdout.splitlines()]
    assert {build["kernel"] for build in builds} == launched
    assert [b for b in builds if b["has_tf32"] or b["shared_bytes"] > SHARED_BYTES[b["card"]]] == []
    chained = [build for build in builds if build["is_chained"]]
    assert [b for b in chained if b["waits_to_write"] != (b["card"] >= 90)] == []
    assert [build for build in builds if build["branches_after_dot"]] == []
    assert [build for build in builds if build["starts_from_bias"]] == []
    return {name: {b["card"] for b in builds if b["kernel"] == name} for name in launched}


@needs_triton
def test_every_kernel_builds_and_the_tiled_ones_for_each_card():
    cards = cards_by_kernel("--few")
    assert all(cards[kernel] >= {*USUAL_CARDS} for kernel in TILED)


@needs_triton
@pytest.mark.long
@pytest.mark.timeout(900)
def test_every_variant_builds_for_each_kind_of_card_within_its_shared_memory_and_without_tf32():
    for kernel, cards in cards_by_kernel().items():
        assert min(cards) < 90 <= max(cards)
        assert cards >= {*(USUAL_CARDS if kernel in TILED else PAIR_OF_CARDS * (kernel in BY_ROW))}
