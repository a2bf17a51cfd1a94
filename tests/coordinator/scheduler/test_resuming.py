"""After a failure, requests take their pages back, on the pretend pipeline."""

import pytest

from coordinator.scheduler.request import Request
from tests.coordinator.scheduler.test_fairness import KINDS, Race
from tests.support.pretend import alone
from tests.support.tiny import token_ids

pytestmark = pytest.mark.quick


def fail(race, *requests):
    """Returns where each goes on, and checks that they end rightly."""
    race.lose_steps(1)
    starts, plan = {}, race.scheduler.plan

    def noting():
        for request, _, start, _, _ in work.shares if (work := plan()) else ():
            starts.setdefault(request, start)
        return work

    race.scheduler.plan = noting
    race.drain()
    for own in requests:
        assert own.token_ids == alone(own.token_ids[: own.num_prompt], own.max_length)
    return [starts[request] for request in requests]


def run_to(race, request, length):
    while min(len(request.token_ids), request.num_sent) < length:
        race.run(1)


@pytest.fixture(autouse=True)
def no_stop_token(monkeypatch):
    monkeypatch.setattr("tests.support.pretend.STOP", None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("length", range(335, 341))
def test_a_reply_goes_on_from_one_of_its_last_two_blocks(kind, length):
    race = Race(**kind)
    run_to(race, request := race.add(300, count=60), length)
    race.send()
    assert fail(race, request)[0] >= 320


@pytest.mark.parametrize(("kind", "least"), [*zip(KINDS, (1200, 1200, 1024))])
def test_a_prompt_goes_on_from_its_last_block_or_snapshot(kind, least):
    race = Race(**kind)
    run_to(race, request := race.add(2000), 1600)
    assert fail(race, request)[0] >= least


@pytest.mark.parametrize("priority", [0, -1])
def test_the_line_does_not_evict_the_pages_of_those_that_were_running(priority):
    race = Race(24)
    running = [race.add(160, count=20) for _ in range(2)]
    race.run(14)
    for _ in range(3):
        race.add(100)
    for request in running:  # so that they keep their places
        request.num_yields = 2
    race.add(100, priority=priority)
    race.run(2)
    assert fail(race, *running) == [160, 160]


def test_a_shared_prefix_is_taken_back_once():
    race, prefix = Race(60), token_ids(640)
    requests = [race.add(40, count=20, prefix=prefix) for _ in range(4)]
    run_to(race, requests[-1], 686)
    assert fail(race, *requests) == [672] * 4


def test_one_that_must_run_alone_takes_its_pages_back_too():
    race = Race()
    run_to(race, request := race.add(320, count=20), 330)
    race.scheduler.isolate(request)
    assert fail(race, request) == [320]


@pytest.mark.parametrize("kind", KINDS)
def test_one_that_runs_alone_evicts_the_pages_of_the_others_last(kind):
    """It is read from its start, so it needs more pages than are empty."""
    race = Race(42, **kind | ({"num_slots": 5} if "num_slots" in kind else {}))
    run_to(race, suspect := race.add(320, count=60), 325)
    run_to(race, race.add(160, count=60), 180)
    race.lose_steps(0)
    own = {*suspect.block_keys(0, 24)}
    race._sealed = {page: key for page, key in race._sealed.items() if key not in own}
    race.scheduler.isolate(suspect)
    race.drain()
    race.scheduler.isolate(None)
    race.log.clear()
    race.send()
    assert suspect.finish_reason and race.log[0][0].start >= 160


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("carrier", ["tokens", "a poll"])
def test_a_recovery_lasts_until_the_stages_have_sealed_what_they_loaded(kind, carrier):
    """Its end lets the old pools go, which a second failure would need until then."""
    scheduler = (race := Race(**kind)).scheduler
    run_to(race, race.add(320, count=20), 330)
    race.lose_steps(0)
    for _ in ("search", "load"):
        assert scheduler.plan() is None
        race.poll()
    assert not scheduler.restorer.jobs and scheduler.is_recovering
    if carrier == "tokens":
        race.send()
        assert scheduler.is_recovering
        race.finish_step()
    else:
        assert scheduler.restorer.take_poll(is_idle=True).seals and scheduler.is_recovering
        scheduler.record_progress([])
    assert not scheduler.is_recovering


def test_a_request_whose_jobs_keep_ending_in_failures_does_without_the_store():
    race = Race()
    run_to(race, request := race.add(320, count=20), 330)
    for _ in range(3):
        race.lose_steps(0)
        assert race.scheduler.plan() is None and race.scheduler.is_recovering
    assert fail(race, request) == [0]


def test_a_rolling_snapshot_that_another_starts_from_is_not_replaced():
    race = Race(num_slots=12)
    run_to(race, first := race.add(20, count=200), 70)
    race.scheduler.add(second := Request([*first.token_ids[:64], *[7] * 6], 72))
    race.drain()
    assert second.num_cached == 64 and race.kv.count_cached(second, 4) == 4


@pytest.mark.parametrize("num_steps", range(30, 37))
def test_a_prompts_snapshot_stays_until_the_next_has_its_blocks(num_steps):
    race = Race(num_slots=12)
    request = race.add(2500)
    race.run(num_steps)
    race.send()
    assert fail(race, request)[0] >= 1024


def test_a_prompt_that_is_preempted_keeps_a_snapshot_that_it_can_use():
    race = Race(num_slots=12)
    run_to(race, request := race.add(2500), 2049)
    race.scheduler._admission.preempt_last()
    assert race.kv.num_hits(request) == 64
