"""The scheduler over a pretend pipeline, which checks the KV that each Step would read."""

from collections import deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.block_pool import BlockPool
from coordinator.request import Request
from coordinator.scheduler import Limits, Scheduler
from stages.step import BLOCK_SIZE, Sample

VOCAB, STOP = 40, 0


def next_token(history):
    return hash(tuple(history)) % VOCAB


class Pretend:
    """A slot remembers the whole history that it was computed from."""

    def __init__(self, num_blocks, num_stages=3, chunk=8, max_running=256, cost=None, **more):
        limits = Limits(
            num_stages, num_stages + 1, max_running, chunk, more.pop("budget", chunk), **more
        )
        self.pool = BlockPool(num_blocks)
        self.scheduler = Scheduler(self.pool, limits, cost or (lambda n, start: n), lambda: 0.0)
        self.slots, self.flying, self.log = {}, deque(), []

    def send(self):
        while work := self.scheduler.plan():
            self.flying.append(work)
            self.log.append(work[0])

    def finish_step(self):
        spans, picks = self.flying.popleft()
        rows = []
        for span in spans:
            places = [(b, offset) for b in span.blocks for offset in range(BLOCK_SIZE)]
            history = ()
            for place in places[: span.start]:
                variant, stored = self.slots[place]
                assert (variant, stored[:-1]) == (span.rope_variant, history)
                history = stored
            for place, token_id in zip(places[span.start :], span.token_ids):
                history += (token_id,)
                self.slots[place] = (span.rope_variant, history)
                rows.append(history)
        samples = [
            Sample(next_token(rows[p.row]) if p.token_id is None else p.token_id, len(rows[p.row]))
            for p in picks
        ]
        return self.scheduler.record(samples)

    def drain(self):
        for _ in range(100_000):
            self.send()
            if not self.flying:
                return
            self.finish_step()
        pytest.fail("the requests never end")


def alone(prompt, max_length):
    tokens = list(prompt)
    while len(tokens) < max_length and (len(tokens) == len(prompt) or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens


ARRIVAL = st.tuples(st.integers(0, 2), st.integers(1, 60), st.integers(0, 50), st.booleans())
EVENT = st.one_of(
    st.tuples(st.just("arrive"), ARRIVAL),
    st.tuples(st.sampled_from(["cancel", "run", "run", "run", "restart"]), st.integers(0, 20)),
)


@settings(max_examples=400)
@given(
    events=st.lists(EVENT, min_size=10, max_size=60),
    num_blocks=st.integers(5, 24),
    num_stages=st.integers(1, 4),
    chunk=st.sampled_from([1, 7, 16, 100]),
    max_running=st.sampled_from([1, 3, 256]),
    prefix_cache=st.booleans(),
    rope_switch=st.sampled_from([None, 40]),
)
def test_every_request_ends_rightly_and_every_block_comes_back(events, rope_switch, **options):
    pipeline = Pretend(**options)
    live, scored = [], {}
    record = pipeline.scheduler.record

    def noting(samples):
        for request, own in record(samples):
            scored[request] += [sample.logprob for sample in own]

    pipeline.scheduler.record = noting
    for kind, value in events:
        if kind == "arrive":
            family, length, count, scores = value  # prompts of one family share a prefix
            prompt = [1 + (family + i) % 7 for i in range(length)]
            scores = scores and length > 1
            max_length = min(length + (count if scores else max(count, 1)), 5 * BLOCK_SIZE)
            request = Request(
                prompt,
                max_length,
                stop_token_ids={STOP},
                scores_prompt=scores,
                rope_switch=rope_switch,
            )
            pipeline.scheduler.add(request)
            live.append(request)
            scored[request] = []
        elif kind == "cancel" and live:
            pipeline.scheduler.remove(live.pop(value % len(live)))
        elif kind == "restart":
            pipeline.scheduler.restart()
            pipeline.flying.clear()
            pipeline.slots.clear()
        elif kind == "run":
            for _ in range(value):
                pipeline.send()
                if pipeline.flying:
                    pipeline.finish_step()
    pipeline.drain()
    for request in live:
        assert request.finish_reason in ("stop", "length")
        assert request.token_ids == alone(
            request.token_ids[: request.num_prompt], request.max_length
        )
        first = 1 if request.scores_prompt else request.num_prompt
        assert scored[request] == list(range(first, len(request.token_ids)))  # each position once
    assert (pipeline.scheduler.running, list(pipeline.scheduler.waiting)) == ([], [])
    assert sorted(pipeline.pool.take() for _ in range(pipeline.pool.num_free)) == list(
        range(options["num_blocks"])
    )


def start(pipeline, *lengths, count=30):
    requests = [Request([i + 1] * length, length + count) for i, length in enumerate(lengths)]
    for request in requests:
        pipeline.scheduler.add(request)
    return requests


def test_chunks_leave_without_waiting_and_only_the_last_asks_for_logits():
    pipeline = Pretend(10)
    start(pipeline, 30)
    pipeline.send()
    sent = [
        (spans[0].start, len(spans[0].token_ids), len(picks)) for spans, picks in pipeline.flying
    ]
    assert sent == [(0, 8, 0), (8, 8, 0), (16, 8, 0), (24, 6, 1)]


def test_streams_spread_evenly_over_the_stages():
    pipeline = Pretend(100, chunk=100)
    start(pipeline, *[2] * 12)
    pipeline.drain()
    assert {len(spans) for spans in pipeline.log[1:-3]} == {4}


def test_a_long_prompt_does_not_stall_a_stream():
    pipeline = Pretend(100)
    stream, long = start(pipeline, 1, 1000, count=500)
    while long.num_sent < 1000:
        pipeline.send()
        pipeline.finish_step()
    assert len(stream.token_ids) >= len(pipeline.log) // 4


def test_chunks_shrink_as_their_tokens_cost_more():
    pipeline = Pretend(200, chunk=64, budget=64, cost=lambda n, start: n * (1 + start / 64))
    start(pipeline, 2000, count=1)
    pipeline.send()
    assert [len(spans[0].token_ids) for spans in pipeline.log] == [64, 32, 25, 22]


def test_a_token_that_costs_more_than_the_budget_is_still_sent():
    pipeline = Pretend(10, budget=1, cost=lambda n, start: 5 * n)
    (request,) = start(pipeline, 20)
    pipeline.drain()
    assert request.finish_reason == "length"


def test_the_newest_request_is_preempted_first():
    pipeline = Pretend(6, chunk=100)
    oldest, newest = start(pipeline, 10, 10, count=80)
    pipeline.drain()
    assert pipeline.scheduler.num_preemptions > 0
    assert (oldest.generation, newest.generation > 1) == (1, True)  # finishing counts once
