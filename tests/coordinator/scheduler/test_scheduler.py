"""The scheduler over a pretend pipeline, which checks the KV that each Step would read."""

import random
from collections import deque
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.scheduler.chunks import Limits
from coordinator.scheduler.kv_manager import KVManager
from coordinator.scheduler.request import Request
from coordinator.scheduler.scheduler import Scheduler
from coordinator.scheduler.window_manager import most_window_blocks
from stages.step import BLOCK_SIZE, Capacity
from stages.store.messages import Progress
from tests.support.pretend import STOP, VOCAB, PretendModel, alone, assert_all_free, histories_of

pytestmark = pytest.mark.quick


def guessing(share_right):
    rng = random.Random(0)

    def drafts(request, num_groups, num_out):
        known = request.token_ids + request.drafts
        right = alone(known, len(known) + rng.randint(0, 5))[len(known) :]
        return [t if rng.random() < share_right else rng.randrange(VOCAB) for t in right]

    return drafts


class Pretend:
    """Its store has only the pages that were sealed and are still in the pool."""

    def __init__(
        self,
        num_blocks,
        num_stages=3,
        chunk=8,
        max_running=256,
        cost=lambda count, start: count,
        budget=1000,
        prefix_cache=True,
        window=None,
        num_slots=0,
        share_right=None,
    ):
        num_window = min(num_blocks, most_window_blocks(window, chunk)) if window else 0
        self.kv = KVManager(
            Capacity(num_blocks, num_window, num_slots), window, chunk, prefix_cache
        )
        budgeting = SimpleNamespace(
            num_groups=num_stages,
            max_in_flight=num_stages + 1,
            cost=cost,
            for_prompts=lambda *_: budget,
        )
        drafting = None if share_right is None else guessing(share_right)
        self.scheduler = Scheduler(self.kv, Limits(max_running, chunk), budgeting, float, drafting)
        self.log, self.histories = [], {}
        self.forget()

    def forget(self):
        self.model, self.flying = PretendModel(self.kv.capacity, self.kv.window), deque()
        self._unsealed, self._sealed = deque(), {}

    def lose_steps(self, num_computed):
        """Stages keep their KV, and the first few of the Steps in flight have changed it."""
        for _ in range(min(num_computed, len(self.flying))):
            self._compute()
        self.flying.clear()
        self._unsealed.clear()
        self.scheduler.restart()

    def check_cache(self):
        """The pretend model computes a Step only as it comes back."""
        for request in self.scheduler.running:
            self.histories |= histories_of(request)
        self.model.assert_holds(self.kv, self.histories)

    def send(self):
        restorer = self.scheduler.restorer
        while (work := self.scheduler.plan()) or restorer.jobs:
            if not work:
                self.poll()
                continue
            self.flying.append(work[:2])
            self._unsealed.append(restorer.take_seals())
            self.log.append(work.spans)
            assert all(stop < request.max_length for request, _, _, stop, _ in work.shares)

    def poll(self):
        ops = self.scheduler.restorer.take_poll(is_idle=False)
        self._seal(ops)
        self.scheduler.record_progress([Progress(j.number, True, self._find(j)) for j in ops.jobs])

    def finish_step(self):
        return self.scheduler.record(self._compute())

    def _compute(self):
        self._seal(self._unsealed.popleft())
        return self.model.compute(*self.flying.popleft())

    def _seal(self, ops):
        for pool, pages, keys in (*ops.seals, *ops.passing):
            self._sealed |= {(pool, page): key for page, key in zip(pages, keys)}

    def _find(self, job):
        return [
            bytes(self._sealed.get((pool, page)) == key for key, page in zip(*own))
            for pool, own in enumerate(zip(job.keys, job.hints))
        ]

    def drain(self):
        for _ in range(100_000):
            self.send()
            if not self.flying:
                return
            self.finish_step()
        pytest.fail("the requests never end")


ARRIVAL = st.tuples(
    st.integers(0, 2), st.integers(1, 60), st.integers(0, 50), st.booleans(), st.integers(0, 2)
)
EVENT = st.one_of(
    st.tuples(st.just("arrive"), ARRIVAL),
    st.tuples(st.sampled_from(["cancel", "restart", "lose", *["run"] * 4]), st.integers(0, 20)),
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
    window=st.sampled_from([None, 1, 5, 20]),
    num_slots=st.sampled_from([0, 0, 1, 2, 6]),
    share_right=st.sampled_from([None, 0.5, 0.9]),
)
def test_every_request_ends_rightly_and_every_block_comes_back(events, rope_switch, **options):
    pipeline = Pretend(**options)
    live, scored = [], {}
    record = pipeline.scheduler.record

    def noting(samples):
        pipeline.check_cache()
        for request, own in record(samples):
            pipeline.histories |= histories_of(request)
            scored[request] += [sample.logprob for sample in own]

    pipeline.scheduler.record = noting
    for kind, value in events:
        if kind == "arrive":
            family, length, count, scores, priority = value  # a family shares a prefix
            prompt = [1 + (family + i) % 7 for i in range(length)]
            scores = scores and length > 1
            max_length = min(length + (count if scores else max(count, 1)), 5 * BLOCK_SIZE)
            request = Request(
                prompt,
                max_length,
                stop_token_ids={STOP},
                scores_prompt=scores,
                rope_switch=rope_switch,
                priority=priority,
            )
            pipeline.scheduler.add(request)
            live.append(request)
            scored[request] = []
        elif kind == "cancel" and live:
            pipeline.scheduler.remove(live.pop(value % len(live)))
        elif kind == "restart":
            pipeline.scheduler.restart()
            pipeline.forget()
        elif kind == "lose":
            pipeline.send()
            pipeline.check_cache()
            pipeline.lose_steps(value % 4)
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
    assert not (pipeline.scheduler.running or pipeline.scheduler.waiting)
    assert_all_free(pipeline.kv)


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


@pytest.mark.parametrize(
    "kind", [{"window": 20}, {"num_slots": 4}, {"num_slots": 4, "share_right": 0.8}]
)
def test_a_second_turn_reads_little_more_than_its_new_tokens(kind):
    pipeline = Pretend(100, chunk=64, **kind)
    (first,) = start(pipeline, 300, count=20)
    pipeline.drain()
    second = Request([*first.token_ids, 1, 2, 3], 330)
    pipeline.scheduler.add(second)
    pipeline.drain()
    assert second.num_cached == 304


@pytest.mark.parametrize("num_stages", [1, 4])
def test_drafts_evict_no_snapshot_of_their_own_prompt_even_from_the_smallest_pool(num_stages):
    pipeline = Pretend(100, num_stages, chunk=64, num_slots=4, share_right=0.8)
    (request,) = start(pipeline, 100, count=200)
    pipeline.drain()
    assert 0 < pipeline.scheduler.num_accepted < pipeline.scheduler.num_drafted
    assert [pipeline.kv.count_cached(request, most) for most in (6, 18)] == [5, 18]


def test_a_model_with_slots_resumes_before_a_rewritten_end_and_learns_a_shared_opening():
    pipeline, cached = Pretend(100, chunk=64, num_slots=8), []
    for prompt in ([1] * 100, [1] * 97 + [2] * 30, [1] * 50 + [3] * 30, [1] * 50 + [4] * 30):
        pipeline.scheduler.add(request := Request(prompt, len(prompt) + 2))
        pipeline.drain()
        cached.append(request.num_cached)
    assert cached == [0, 80, 0, 48]


@pytest.mark.parametrize(
    ("pool", "kind"), [("window_blocks", {"window": 5}), ("slots", {"num_slots": 4})]
)
def test_an_entry_is_provisional_until_its_step_is_back(pool, kind):
    pipeline = Pretend(100, chunk=32, **kind)
    start(pipeline, 48)
    pipeline.send()
    entries = getattr(pipeline.kv, pool)
    assert (len(pipeline.flying), entries.num_provisional, entries.final_entries()) == (2, 1, {})
    pipeline.finish_step()
    assert (entries.num_provisional, bool(entries.final_entries())) == (0, True)


def test_a_request_may_start_from_a_provisional_snapshot_and_is_lost_with_it():
    pipeline = Pretend(100, chunk=512, num_slots=8)
    start(pipeline, 100)
    pipeline.drain()
    first, second = (Request([1] * 50 + [token] * 4, 56) for token in (2, 3))
    for request in (first, second):
        pipeline.scheduler.add(request)
    pipeline.send()
    assert (first.num_cached, second.num_cached, pipeline.kv.slots.num_provisional) == (0, 32, 2)
    pipeline.lose_steps(0)
    assert pipeline.kv.count_cached(second, 3) == 0
    pipeline.drain()
    assert second.token_ids == alone(second.token_ids[:54], 56)
