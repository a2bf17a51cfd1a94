"""A stage dies in mid-sentence, with windows, shared KV and recurrent states in use."""

import pytest

from stageline import Coordinator
from tests.support.checks import assert_idle, bits, seeded
from tests.support.stand_ins import crashing, start_with
from tests.support.tiny import token_ids

REQUESTS = [(token_ids(40 + 9 * i, i), seeded(100, i)) for i in range(3)]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "qwen3.5-moe"])
def test_streams_outlive_a_killed_stage_to_the_bit(variant_folder, shared_ray, name):
    with Coordinator(variant_folder(name)) as llm:
        expected = [*map(bits, llm.generate_batch(*zip(*REQUESTS)))]
    stand_in = crashing(
        lambda index, step: (index, step.epoch) == (1, 0) and any(s.start >= 80 for s in step.spans)
    )
    with start_with(stand_in, variant_folder(name), stages=2, chunk=16) as llm:
        streams = [llm.stream(*request) for request in REQUESTS]
        for stream, (ids, logprobs) in zip(streams, expected):
            deltas = list(stream)
            assert [i for delta in deltas for i in delta.token_ids] == ids
            assert [p for delta in deltas for p in delta.logprobs] == logprobs
        assert llm.status().recoveries == 1
        assert_idle(llm)
