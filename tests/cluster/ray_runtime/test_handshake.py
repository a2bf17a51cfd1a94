"""What keeps an actor from running a stage, by what it says of its own Python."""

import pytest

from cluster.ray_runtime.actor import actor_class
from cluster.ray_runtime.handshake import _problem

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("origins", "versions", "words"),
    [
        ({}, {}, None),
        ({"stageline": None}, {}, "not installed"),
        ({}, {"code": "0123"}, "with the code 0123"),
        ({"stages": "/home/stages.py"}, {}, "/home/stages.py hides Stageline's own 'stages'"),
    ],
)
def test_only_our_own_code_may_run(origins, versions, words):
    own_origins, own_versions = actor_class()().identify()
    problem = _problem(own_origins | origins, own_versions | versions)
    assert words in problem if words else problem is None
