"""A quick share of the simulation. STAGELINE_SEEDS sets how many histories it tries."""

import os

import pytest

from tests.support.simulation import run_seeds

pytestmark = pytest.mark.quick

HAPPENINGS = {"death", "silence", "node lost", "cut", "drop", "double", "swap", "stale", "move"}
HAPPENINGS |= {"drain", "cancel", "preemption", "guilty", "finish", "yield", "follower"}
HAPPENINGS |= {"draft", "wrong draft", "edited draft", "handoff", "kv lost", "link", "save", "load"}
HAPPENINGS |= {"error", "resize", "restart", "inherited", "memory hit", "disk hit", "network hit"}
HAPPENINGS |= {"cancel in search", "cancel in load", "failure in search", "failure in load"}
HAPPENINGS |= {"disk failed", "disk full", "file lost", "page damaged", "pool damaged"}
HAPPENINGS |= {"work dropped", "fetch failed", "store timed out", "keeper died", "small shelf"}
HAPPENINGS |= {
    f"short tail after a {own}" for own in ("failure in a reply", "lost node", "restart")
}


def test_every_history_gives_the_right_tokens_and_frees_every_block():
    totals = run_seeds(range(int(os.environ.get("STAGELINE_SEEDS", 300))))
    print(dict(totals))
    assert HAPPENINGS - {name for name, count in totals.items() if count} == set()


RARE = {
    "a last token crosses the RoPE switch": [107722, 210407, 217854],
    "a second failure comes just after a load": [102468, 114836, 117650, 212500],
    "requests run alone in turn, with few slots": [110990],
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_history_keeps_the_promises(name):
    assert run_seeds(RARE[name])["finish"]


@pytest.mark.slow
def test_a_seed_fixes_its_history():
    assert run_seeds(range(20)) == run_seeds(range(20))
