"""The stand-in stages keep up with the real ones' interface."""

from benchmarks.modelled import modelled, token_at
from stageline import Sampling


def test_modelled_stages_answer_on_ray(shared_ray):
    with modelled(2) as llm:
        done = llm.generate([5] * 16, Sampling(max_tokens=3))
    assert done.token_ids == [*map(token_at, (16, 17, 18))]
