"""The real planner, deployment, runner, core and router, on machines that exist only here.

One seed fixes a whole history of arrivals, priorities, cancels, drafts, hand-offs, saved prefixes,
failures, drains, faults of the KV store and restarts. For more seeds than the tests try:
python -m tests.support.simulation FIRST COUNT
"""

import contextlib
import gc
import logging
import random
import sys
import tempfile
import traceback
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

from coordinator.deployment.deployment import Deployment, Move
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.moves import plan_move
from coordinator.deployment.role import MAIN, PREFILL
from coordinator.deployment.startup import make_core
from coordinator.engine.core import EngineCore, State
from coordinator.engine.runner import Runner
from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.input_processor import InputProcessor
from coordinator.kv_transfer.prefix_kv import PrefixKV
from coordinator.kv_transfer.prefix_segment import read_segment, written
from coordinator.kv_transfer.router import Router
from coordinator.planning.planner import DoesNotFitError, make_plan
from coordinator.progress import Progress
from coordinator.scheduler import deferral, restorer
from coordinator.scheduler.request import Guesses, Request
from coordinator.scheduler.speculation.drafters import NgramDrafter
from coordinator.scheduler.speculation.timing import DraftSpeed
from stageline import Sampling, Settings, StagelineError
from stages.step import BLOCK_SIZE
from stages.store.messages import Tier
from tests.support.edit_checks import check_edits
from tests.support.pretend import MODELS, STOP, VOCAB, alone, assert_all_free, pretend_checkpoint
from tests.support.stores import Weather, without_real_time
from tests.support.tails import Tails, with_short_strides
from tests.support.world import POISON, World


class _Witness:
    """A request's deltas, and the causes of the deaths between its last one and its end."""

    def __init__(self, output, world):
        self.deltas, self.deaths, self.has_ended = [], [], False
        self._world, self._num_before = world, len(world.deaths)
        output.on_delta = self._hear
        output.future.add_done_callback(self._end)

    def _hear(self, delta):
        self.deltas.append(delta)
        self._num_before = len(self._world.deaths)

    def _end(self, future):
        self.deaths, self.has_ended = self._world.deaths[self._num_before :], True


class _Prefixes:
    """Saves prefixes and loads them again, a little at a time between the runners' turns."""

    def __init__(self, runner, world, rope_switch):
        self._kv, self._world, self._rope_switch = PrefixKV(runner), world, rope_switch
        self._saved, self.tasks = [], []

    def save(self, prompt):
        self.tasks.append((self._save(prompt[: len(prompt) // BLOCK_SIZE * BLOCK_SIZE]), None))

    def load(self, rng):
        if self._saved:
            self.tasks.append((self._load(*rng.choice(self._saved)), None))

    def advance(self):
        tasks, self.tasks = self.tasks, []
        for task, future in tasks:
            try:
                self.tasks.append((task, future if future and not future.done() else next(task)))
            except StopIteration:
                pass
            except StagelineError as error:
                assert any(words in str(error) for words in ("lost", "too little", "This request"))

    def _request(self, token_ids):
        return Request(token_ids, len(token_ids), rope_switch=self._rope_switch)

    def _save(self, token_ids):
        with tempfile.TemporaryFile() as file:

            def begin(notes, layers):
                file.truncate(file.seek(0))
                return written("saved", file, notes, token_ids, layers)

            count = len(token_ids) // BLOCK_SIZE
            yield from self._kv.save(self._request(token_ids), 0, count, 3, begin)
            file.seek(0)
            self._saved.append((token_ids, file.read()))
        self._world.mishaps.update(["save"])
        if self._world.rng.random() < 0.3:
            self.load(self._world.rng)

    def _load(self, token_ids, data):
        with tempfile.TemporaryFile() as file:
            segment = read_segment("saved", file, 0, file.write(data))
            assert self._kv.fits([segment])
            yield from self._kv.load(self._request(token_ids), [segment])
        self._world.mishaps.update(["load"])


def _guesses_after(known, rng):
    right = alone(known, len(known) + 8)[len(known) :]
    return [(t if rng.random() < 0.8 else rng.randrange(VOCAB), 3) for t in right]


class _DraftModel:
    """Its guesses come at once or never, so Steps that wait for them must leave in the end."""

    def __init__(self, rng):
        self._rng, self._speed = rng, DraftSpeed(1e-9, 1e-10, rng.random() < 0.5)

    def speed(self):
        return self._speed

    def follow(self, request, tell):
        if request.order and self._rng.random() < 0.7:
            first, tail, count = request.order
            own = _guesses_after([*request.token_ids[:first], *tail], self._rng)[:count]
            guesses = Guesses(first, [*((token_id, None) for token_id in tail), *own])
            tell(lambda core: core.set_guesses(request, guesses))

    def forget(self, request):
        pass


def _drafters(rng):
    """One of each kind, with the draft model that it needs."""

    def at_once(request):
        return _guesses_after(request.token_ids + request.drafts, rng)

    model = _DraftModel(rng)
    return [(None, None), (NgramDrafter(), None), (at_once, None), (NgramDrafter(), model)]


def start_in(world, checkpoint, settings, role=MAIN, beside=None, prefill=None):
    """`beside` is the other side's deployment, and `prefill` a runner to route prompts to."""
    plan = make_plan(checkpoint, settings, world.nodes, "ray", shares_gpus=False)
    world.epoch = 0
    world.place([slot.placement for slot in plan.slots], [None] * settings.stages)
    events = beside.events if beside else Events()
    exactness = beside.exactness if beside else Exactness(events)
    deployment = Deployment(world, checkpoint, settings, plan, world, None, events, exactness, role)
    deployment.clock, deployment.fingerprint = lambda: world.now_s, lambda: "pretend"
    deployment.load(Progress())
    drafter, model = world.rng.choice(_drafters(world.rng)) if role is MAIN else (None, None)
    core = make_core(deployment, drafter, model and model.speed)
    if world.rng.random() < 0.8:  # fitting the cost model is slow
        core._budget.learn = lambda *timings: None
    check_edits(core.scheduler, world.mishaps)
    router = prefill and Router(core, deployment, prefill)
    deployment.begin_epoch(0)
    return Runner(deployment, core, Callbacks(), router, model, lambda s: world.sleep(s))


def is_serving(runner):
    return runner.snapshot.state is State.SERVING


def _start_runners(checkpoint, weather, store):
    """The main one, and perhaps a prefill side's."""
    rng = weather.rng
    settings = Settings(
        stages=rng.randint(1, 4),
        kv_tokens=16 * rng.choice([rng.randint(6, 20)] * 4 + [256]),
        chunk=rng.choice([7, 16, 50, 50, None, None]),
        max_running=rng.choice([1, 3, 256]),
        max_recoveries=1000,
        recovery_wait_s=1e6,
        **store,
    )
    world = World(rng, settings.stages + rng.randint(0, 1))
    world.stores.weather = weather
    if rng.random() < 0.8:
        return [start_in(world, checkpoint, settings)]
    settings = settings.replace(
        prefill_stages=rng.randint(1, 3),
        handoff_tokens=rng.choice([1, 20]),
        staging_tokens=rng.choice([64, 256]),
        stage_timeout_s=1,
    )
    other = World(rng, settings.prefill_stages, beside=world)
    other.stores.weather, world.has_prefill_side = weather, True
    prefill = start_in(other, checkpoint, settings.prefill_side(), PREFILL)
    return [start_in(world, checkpoint, settings, MAIN, prefill.deployment, prefill), prefill]


def _simulate(seed):
    """Raises AssertionError if anything is wrong. Returns how often each thing happened."""
    rng, totals = random.Random(seed), Counter()
    checkpoint = pretend_checkpoint([*MODELS][seed % len(MODELS)])
    store = {"kv_store": rng.choice([None, "/disk"]), "kv_copies": rng.randint(1, 2)}
    store = store if rng.random() < 0.9 else {"prefix_cache": False}
    weather, rope_switch = Weather.of(rng), rng.choice([None, None, 40])
    deferral._MOST_JOBS = rng.choice([2, 32])  # `_simulating` puts both back
    restorer._MOST_SEALS = 256 if weather.is_calm else rng.choice([1, 256])
    earlier, num_lives = [], rng.randint(1, 2) if store.get("kv_store") else 1
    for index in range(num_lives):
        life = _Life(_start_runners(checkpoint, weather, store), rng, rope_switch, earlier)
        if index:
            life.go_on()
        life.act(rng.randint(6, 20) // num_lives)
        if index + 1 == num_lives or rng.random() < 0.7:  # or else it is killed
            life.settle(is_last=index + 1 == num_lives)
        totals.update(life.totals() + Counter(restart=index))
    return totals


class _Life:
    """One coordinator's. `earlier` has the conversations so far, those of other lives too."""

    def __init__(self, runners, rng, rope_switch, earlier):
        self._runners, self._rng, self._earlier = runners, rng, earlier
        self._worlds = [runner.deployment.site for runner in runners]
        self._main, self._world = main, world = runners[0], self._worlds[0]
        for each in self._worlds:
            each.fault_rate = rng.choice([0, 0.002, 0.003, 0.006]) / len(each.stages) ** 0.5
        plan = replace(main.deployment.plan, context=96)
        self._inputs = InputProcessor(None, VOCAB + 1, frozenset([STOP]), plan, rope_switch)
        self._prefixes, self._witnesses = _Prefixes(main, world, rope_switch), {}
        self._tails = Tails(main._core, world) if world.stores.weather.is_calm else None

    def act(self, count):
        rng, main = self._rng, self._main
        weights = {"arrive": 8, "cancel": 2, "run": 10, "drain": 0.5, "resize": 0.2, "load": 2}
        weights["save"] = 0.4 * main.deployment.settings.prefix_cache
        for action in rng.choices([*weights], weights.values(), k=count):
            if action == "arrive":
                self._submit(*_new_request(rng, self._earlier))
            elif action == "cancel" and self._witnesses:
                self._cancel()
            elif action == "drain" and is_serving(runner := rng.choice(self._runners)):
                _drain(runner, rng.choice(runner.deployment.plan.slots).placement.node.address)
            elif action == "resize" and is_serving(main):
                plan = main.deployment.plan
                main.deployment.move = Move(plan, replace(plan, num_blocks=rng.randint(6, 20)))
                main.tell(EngineCore.renew)
            elif action == "save":
                self._prefixes.save(_prompt(rng, BLOCK_SIZE))
            elif action == "load":
                self._prefixes.load(rng)
            for _ in range(rng.randint(0, 12) * len(self._runners) if action == "run" else 0):
                self._turn()

    def go_on(self):
        """With a conversation that the disk should have."""
        kept = [own for own in self._earlier if own[1] and len(own[0].token_ids) < 90]
        kept = [(request, least) for request, least in kept if not request.cache_salt]
        if kept and self._tails and self._world.stores.weather.shares_disk:
            request, least = self._rng.choice(kept)
            output = self._submit([*request.token_ids, 1], Sampling(logprobs=True, max_tokens=2))
            if output.request.rope_variant == request.rope_variant:
                self._tails.expect(output.request, least, "a restart")

    def settle(self, is_last):
        if self._tails and not is_last:  # for the next life to go on with
            self._submit(_prompt(self._rng, 40), Sampling(logprobs=True, max_tokens=4))
        for count in range(20_000):
            if self._is_settled():
                break
            for each in self._worlds if count == 60 else ():
                each.fault_rate = 0
            self._turn()
        assert self._is_settled(), self._main.error
        for output, witness in self._witnesses.items():
            _check(output, witness, self._world)
        for runner in self._runners:
            _check_idle(runner)
        if self._tails:
            self._earlier += self._tails.on_disk()
        for runner in self._runners:
            assert_all_free(runner._core.scheduler.kv)

    def totals(self):
        main, totals = self._main, sum((each.mishaps for each in self._worlds), Counter())
        scheduler, requests = main._core.scheduler, [output.request for output in self._witnesses]
        totals.update(event.kind for event in main.deployment.events.latest)
        totals.update(preemption=scheduler.num_preemptions, draft=scheduler.num_accepted)
        totals.update({"wrong draft": scheduler.num_drafted - scheduler.num_accepted})
        totals.update({"yield": sum(r.num_yields for r in requests)})
        totals.update(follower=sum(r.num_leaders for r in requests), step=main.snapshot.steps)
        totals.update(handoff=main._router.num_handed if main._router else 0)
        totals.update({f"{t.name.lower()} hit": n for t, n in zip(Tier, main.snapshot.hit_tokens)})
        return totals

    def _submit(self, prompt, sampling):
        output = self._inputs.process(prompt, sampling)
        self._witnesses[output] = _Witness(output, self._world)
        self._earlier.append((output.request, 0))
        self._main.submit([output])
        return output

    def _cancel(self, requests=()):
        """One of these, if any."""
        outputs = [output for output in self._witnesses if output.request in requests]
        self._rng.choice(outputs or [*self._witnesses]).future.cancel()

    def _turn(self):
        runner = self._rng.choice(self._runners)
        core = runner._core
        jobs = {"search" if j.targets is None else "load" for j in _jobs(core).values()}
        epoch, capacity = core.epoch, core.scheduler.kv.capacity
        if jobs and runner is self._main and self._witnesses and self._rng.random() < 0.03:
            self._cancel(_jobs(core))
            self._world.mishaps.update(f"cancel in {job}" for job in jobs)
        runner.turn()
        if core.epoch != epoch:
            self._world.mishaps.update(f"failure in {job}" for job in jobs)
        if core.scheduler.kv.capacity != capacity:
            self._world.mishaps["resize"] += 1
        _check_line(core.scheduler)
        self._prefixes.advance()

    def _is_settled(self):
        if self._prefixes.tasks or not all(own.has_ended for own in self._witnesses.values()):
            return False
        router = self._main._router
        return (router is None or router.is_idle) and all(map(is_serving, self._runners))


def _jobs(core):
    return core.scheduler.restorer.jobs


def _prompt(rng, least):
    family = rng.randint(0, 2)  # a family shares a prefix
    return [1 + (family + i) % 7 for i in range(rng.randint(least, 70))]


def _new_request(rng, earlier):
    """A new conversation, the next turn of one, or one under a salt that no other has."""
    prompt, options = _prompt(rng, 2), {}
    if earlier and rng.random() < 0.2:
        prompt = [*rng.choice(earlier)[0].token_ids[:80], 1]
    elif rng.random() < 0.01:
        prompt[rng.randrange(len(prompt))] = POISON
    if rng.random() < 0.2:
        options["cache_salt"] = f"{rng.getrandbits(60)}"
    options |= {"echo": rng.random() < 0.1, "presence_penalty": float(rng.random() < 0.25)}
    options |= {
        "max_tokens": rng.randint(1, rng.choice([8, 8, 40])),
        "priority": rng.choice([0, 0, 0, -1, 5]),
    }
    return prompt, Sampling(logprobs=True, **options)


def _check_line(scheduler):
    """Each waiting request is in the line, follows one that runs or is searched for."""
    waiting, jobs = scheduler._admission.waiting, scheduler.restorer.jobs
    loaders = [request for request in scheduler.running if request.held.missing]
    routed = [request for request in jobs if request.transfer and request not in scheduler]
    assert jobs.keys() == {*loaders, *waiting._aside, *routed}
    followers = [request for own in waiting.followers.values() for request in own]
    line = [*waiting.front(len(waiting.ranks))]
    found = [*line, *followers, *waiting._aside]
    assert len(found) == len(scheduler.waiting) and scheduler.waiting.keys() == {*found}
    assert line == sorted(line, key=waiting.ranks.get)
    assert waiting.followers.keys() <= scheduler.running.keys()


def _check_idle(runner):
    """It soon sends nothing but probes, and by then every stage has sealed every entry."""
    core, world = runner._core, runner.deployment.site
    scheduler, world.fault_rate = core.scheduler, 0
    for _ in range(50):
        runner.turn()  # the first is for the last cancels
        if core.is_settled and not any(core.in_flight.purposes):
            break
    assert core.is_settled and not (any(core.in_flight.purposes) or core.is_storing)
    assert not (scheduler.running or scheduler.waiting or scheduler.restorer.jobs)
    assert not any(stage.store.staging.shelves for stage in world.stages)
    for holder in (stage.store.holder for stage in world.stages):
        for index, pool in enumerate(scheduler.kv.pools):
            entries = pool.final_entries().items() if holder.shelf.columns[index] else ()
            assert all(holder.has_kept(index, page, key, True) for key, page in entries)


def _drain(runner, address):
    try:
        move = plan_move(runner.deployment, {address})
    except DoesNotFitError:
        return
    runner.deployment.move = move and runner.deployment.prepare(move, lambda: None)
    runner.deployment.drained = {address}
    runner.tell(EngineCore.renew)
    runner.deployment.site.mishaps.update(["drain"])


def _check(output, witness, world):
    request, future = output.request, output.future
    prompt = request.token_ids[: request.num_prompt]
    expected = alone(prompt, request.max_length)[len(prompt) :]
    streamed = [token_id for delta in witness.deltas for token_id in delta.token_ids]
    assert future.done() and streamed == expected[: len(streamed)]
    if future.cancelled():
        world.mishaps.update(["cancel"])
    elif future.exception():
        assert len(witness.deaths) >= 4
        assert POISON in prompt or witness.deaths.count("chance") >= 2  # while it ran alone
        assert POISON in prompt or witness.deaths[-1] == "chance"
        world.mishaps.update(["guilty" if POISON in prompt else "innocent"])
    else:
        done = future.result()
        assert POISON not in prompt and done.token_ids == streamed == expected
        positions = [*(done.prompt_logprobs or []), *done.logprobs]  # each once, and in order
        first = 1 if request.scores_prompt else len(prompt)
        assert positions == list(range(first, len(prompt) + len(expected)))
        if request.cache_salt and request.generation == 1 and not world.has_prefill_side:
            assert not request.num_cached
        world.mishaps.update(["finish"])


@contextlib.contextmanager
def _simulating():
    logging.disable(logging.WARNING)
    try:
        with (
            without_real_time(),
            with_short_strides(),
            patch.object(deferral, "_MOST_JOBS"),
            patch.object(restorer, "_MOST_SEALS"),
        ):
            yield
    finally:
        logging.disable(logging.NOTSET)


def run_seeds(seeds):
    totals = Counter()
    with _simulating():
        for seed in seeds:
            try:
                totals.update(_simulate(seed))
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    return totals


def main(first, count):
    """It goes on after a seed that fails."""
    totals, num_failed = Counter(), 0
    gc.freeze()
    gc.set_threshold(50_000)
    with _simulating():
        for done, seed in enumerate(range(first, first + count), 1):
            try:
                totals.update(_simulate(seed))
            except Exception:
                num_failed += 1
                print(f"Seed {seed}: {traceback.format_exc(limit=-2)}", flush=True)
            if done % 1000 == 0 or done == count:
                print(f"{done:,} schedules, of which {num_failed} failed", flush=True)
    print(dict(sorted(totals.items())))
    return num_failed > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
