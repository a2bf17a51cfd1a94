"""The real planner, deployment, engine and scheduler, on machines that exist only here.

One seed fixes a whole history of arrivals, cancels, failures, moves and stale messages. For more
seeds than the tests try: python -m tests.support.simulation MODEL FIRST COUNT
"""

import logging
import random
import sys
from collections import Counter, deque
from dataclasses import replace

from cluster.pipeline import BrokenError, CutError, Health, Host, Node
from coordinator.deployment.deployment import Deployment
from coordinator.deployment.drain import plan_move
from coordinator.deployment.events import Events
from coordinator.deployment.exactness import Exactness
from coordinator.deployment.role import MAIN
from coordinator.deployment.startup import make_core
from coordinator.engine.core import EngineCore, State
from coordinator.engine.runner import Runner
from coordinator.frontend.callbacks import Callbacks
from coordinator.frontend.input_processor import InputProcessor
from coordinator.planning.planner import DoesNotFitError, make_plan
from coordinator.progress import Progress
from coordinator.scheduler.drafters import NgramDrafter
from stageline import Sampling, Settings
from stages.checkpoints.formats import open_model
from stages.stage import Stage
from stages.step import Step, Timing
from tests.support.pretend import STOP, VOCAB, PretendModel, alone, assert_all_free

POISON = VOCAB  # never sampled


class PretendStage(Stage):
    def __init__(self, placement):
        self.placement, self.config, self.is_dead = placement, None, False

    def reload(self, config, on_progress=None):
        if config != self.config:
            self.config, self.index = config, config.index
            self.model = PretendModel.of_stage(config)

    def compute(self, step):
        assert sum(len(span.token_ids) for span in step.spans) <= self.config.max_rows
        samples = self.model.compute(step.spans, step.picks)
        if self.config.layers.stop < self.config.checkpoint.spec.num_layers:
            return step
        return Step(step.epoch, step.sequence, samples=samples, timings=step.timings)


class PretendStandby:
    def __init__(self, world, stages):
        self.world, self.stages = world, stages

    def commit(self):
        self.world.stages = [*self.world.stages, *self.stages]
        self.close()

    def close(self):
        self.world.standbys.discard(self)


class World:
    """A Site and its Pipeline. Each `receive` moves one Step one hop, or breaks something."""

    runtime, is_shared, can_break = "ray", True, True

    def __init__(self, rng, num_nodes):
        self.rng, self.now_s, self.fault_rate = rng, 0.0, 0.0
        self.nodes = [self._new_node(i) for i in range(num_nodes)]
        self.silent_until, self.gone, self.stages, self.stale = {}, set(), [], []
        self.mishaps, self.deaths, self.joining_rate = Counter(), [], 0.2
        self.standbys = set()

    @property
    def hosts(self):
        return [Host(id(stage), "cpu", "cpu", True) for stage in self.stages]

    @property
    def num_parallel(self):
        return len(self.stages)

    def sleep(self, seconds):
        self.now_s += max(seconds, 0.5)

    def spares(self, is_wanted):
        if self.rng.random() < self.joining_rate:
            self.nodes.append(self._new_node(len(self.nodes)))
        return [n for n in self.nodes if self._health(n) == Health.WELL and is_wanted(n)]

    def examine(self, on_wait):
        health = [self._health(stage.placement.node) for stage in self.stages]
        lost = [h == Health.WELL and stage.is_dead for stage, h in zip(self.stages, health)]
        return [Health.STAGE_LOST if is_lost else h for is_lost, h in zip(lost, health)]

    def prepare(self, placements, configs, make_stage):
        new = [(PretendStage(p), c) for p, c in zip(placements, configs) if self._index(p) is None]
        for stage, config in new:
            stage.reload(config)
        self.standbys.add(standby := PretendStandby(self, [stage for stage, _ in new]))
        return standby

    def place(self, placements, origins):
        origins = [self._index(p) if i is None else i for p, i in zip(placements, origins)]
        kept = [None if i is None or self.stages[i].is_dead else self.stages[i] for i in origins]
        self.stages = [
            stage or PretendStage(placement) for placement, stage in zip(placements, kept)
        ]
        self._maybe_fail_again()
        if self._is_unlucky(5, "cut"):
            raise CutError("No way through", [placements[0].node])
        return True

    def load(self, configs, make_stage, progress):
        for stage, config in zip(self.stages, configs):
            self._maybe_fail_again()
            stage.reload(config)

    def begin_epoch(self, epoch):
        self.queues = [deque() for _ in range(len(self.stages) + 1)]
        for stage in self.stages:
            stage.begin_epoch(epoch)

    def send(self, step):
        self.epoch = step.epoch
        self.queues[0].append(step)

    def receive(self, timeout_s):
        rng = self.rng
        while True:
            self.now_s += 0.002
            self._maybe_fail()
            old = [step for step in self.stale if step.epoch < self.epoch]
            if old and self._is_unlucky(3, "stale"):
                return rng.choice(old)
            if not (busy := [i for i, queue in enumerate(self.queues) if queue]):
                self.now_s += timeout_s
                return None
            hop = rng.choice(busy)
            queue = self.queues[hop]
            if self._is_unlucky(1, "swap"):
                queue.rotate()
            step = queue[0] if self._is_unlucky(1, "double") else queue.popleft()
            if self._is_unlucky(1, "drop"):
                continue
            if hop == len(self.stages):
                self.stale = [*self.stale[-3:], step]
                return step
            if any(POISON in span.token_ids for span in step.spans):
                self.stages[hop].is_dead = True
                self.deaths.append("poison")
                raise BrokenError("A stage died of poison")
            step = self._timed(self.stages[hop].process(step))
            assert step.fault is None or step.fault.is_gap, step.fault
            self.queues[hop + 1].append(step)

    def wake(self):
        pass

    def close(self):
        pass

    def crash_log(self):
        return ""

    def _timed(self, step):
        """Timings size the chunks and the drafts, so the seed must fix them too."""
        if step.fault:
            return step
        timing = Timing(self.now_s - self.rng.uniform(0.0002, 0.002), self.now_s)
        return replace(step, timings=(*step.timings[:-1], timing))

    def _index(self, placement):
        return next((i for i, s in enumerate(self.stages) if s.placement is placement), None)

    def _new_node(self, index):
        return Node(f"id{index}", f"node{index}", 1, self.rng.choice([107 << 20, 1 << 30]))

    def _health(self, node):
        if node.id in self.gone:
            return Health.NODE_GONE
        return Health.NODE_SILENT if self.silent_until.get(node.id, 0) > self.now_s else Health.WELL

    def _is_unlucky(self, weight, name):
        is_unlucky = self.rng.random() < weight * self.fault_rate
        self.mishaps[name] += is_unlucky
        return is_unlucky

    def _maybe_fail_again(self):
        for _ in range(5):
            self._maybe_fail()

    def _maybe_fail(self):
        stage = self.rng.choice(self.stages)
        if self._is_unlucky(1, "death"):
            stage.is_dead = True
            self.deaths.append("chance")
            raise BrokenError("A stage died")
        if self._is_unlucky(0.3, "silence"):
            self.silent_until[stage.placement.node.id] = self.now_s + self.rng.uniform(1, 40)
            raise BrokenError("A stage is silent", is_crash=False)
        if self._is_unlucky(0.3, "node lost"):
            self.gone.add(stage.placement.node.id)
            raise BrokenError("A node is gone", is_crash=False)


class _Witness:
    """A job's deltas, and the causes of the deaths between its last one and its end."""

    def __init__(self, job, world):
        self.deltas, self.deaths = [], []
        self._world, self._num_before = world, len(world.deaths)
        job.on_delta = self._hear
        job.future.add_done_callback(self._end)

    def _hear(self, delta):
        self.deltas.append(delta)
        self._num_before = len(self._world.deaths)

    def _end(self, future):
        self.deaths = self._world.deaths[self._num_before :]


def guessing(rng):
    def guesses(request):
        known = request.token_ids + request.drafts
        right = alone(known, len(known) + 8)[len(known) :]
        return [(t if rng.random() < 0.8 else rng.randrange(VOCAB), 3) for t in right]

    return guesses


def start_in(world, checkpoint, settings, side=MAIN, beside=None):
    """`beside` is the other side's deployment."""
    plan = make_plan(checkpoint, settings, world.nodes, "ray", shares_gpus=False)
    world.epoch = 0
    world.place([slot.placement for slot in plan.slots], [None] * settings.stages)
    events = beside.events if beside else Events()
    exactness = beside.exactness if beside else Exactness(events)
    deployment = Deployment(world, checkpoint, settings, plan, world, None, events, exactness, side)
    deployment.clock = lambda: world.now_s
    deployment.load(Progress())
    drafter = world.rng.choice([None, NgramDrafter(), guessing(world.rng)])
    core = make_core(deployment, None if checkpoint.spec.has_slots else drafter)
    deployment.begin_epoch(0)
    return Runner(deployment, core, Callbacks(), sleep=lambda seconds: world.sleep(seconds))


def is_serving(engine):
    return engine.snapshot.state is State.SERVING


def simulate(checkpoint, seed):
    """Raises AssertionError if anything is wrong. Returns how often each thing happened."""
    rng = random.Random(seed)
    settings = Settings(
        stages=rng.randint(1, 4),
        kv_tokens=16 * rng.randint(6, 20),
        chunk=rng.choice([3, 16, 50, None]),
        max_running=rng.choice([1, 3, 256]),
        prefix_cache=rng.random() < 0.8,
        max_recoveries=1000,
        recovery_wait_s=1e6,
    )
    world = World(rng, settings.stages + rng.randint(0, 1))
    engine = start_in(world, checkpoint, settings)
    deployment, plan = engine.deployment, engine.deployment.plan
    world.fault_rate = rng.choice([0, 0.001, 0.004])
    plan = replace(plan, context=96)
    input_processor = InputProcessor(
        None, VOCAB + 1, frozenset([STOP]), plan, rng.choice([None, 40])
    )

    jobs = {}
    for _ in range(rng.randint(10, 40)):
        action = rng.choices(["arrive", "cancel", "run", "drain"], [8, 2, 10, 0.5])[0]
        if action == "arrive":
            job = _make_job(input_processor, rng)
            jobs[job] = _Witness(job, world)
            engine.submit([job])
        elif action == "cancel" and jobs:
            rng.choice([*jobs]).future.cancel()
        elif action == "drain" and is_serving(engine):
            _drain(engine, rng.choice(deployment.plan.split)[0].placement.node.address, world)
        for _ in range(rng.randint(0, 15) if action == "run" else 0):
            engine.turn()
    for turn in range(20_000):
        if is_serving(engine) and all(job.future.done() for job in jobs):
            break
        world.fault_rate *= turn < 300
        engine.turn()
    assert engine.error is None, engine.error
    for job, witness in jobs.items():
        _check(job, witness, world)
    world.fault_rate = 0
    engine.turn()
    assert not (engine._core.scheduler.running or engine._core.scheduler.waiting)
    assert_all_free(engine._core.scheduler.kv)
    world.mishaps.update(event.kind for event in deployment.events.latest)
    world.mishaps.update(preemption=engine._core.scheduler.num_preemptions)
    world.mishaps.update(draft=engine._core.scheduler.num_drafted, step=engine.snapshot.steps)
    return world.mishaps


def _make_job(input_processor, rng):
    family, is_scored = rng.randint(0, 2), rng.random() < 0.2
    prompt = [1 + (family + i) % 7 for i in range(rng.randint(2, 60))]  # a family shares a prefix
    if rng.random() < 0.01:
        prompt[rng.randrange(len(prompt))] = POISON
    sampling = Sampling(max_tokens=rng.randint(1, 50), echo=is_scored, logprobs=True)
    return input_processor.process(prompt, sampling)


def _drain(engine, address, world):
    try:
        move = plan_move(engine.deployment, {address})
    except DoesNotFitError:
        return
    engine.deployment.move = move and engine.deployment.prepare(move)
    engine.deployment.drained = {address}
    engine.tell(EngineCore.renew)
    world.mishaps.update(["drain"])


def _check(job, witness, world):
    request, future = job.request, job.future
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
        world.mishaps.update(["finish"])


def run_seeds(model, seeds):
    checkpoint, totals = open_model(str(model)).checkpoint, Counter()
    logging.disable(logging.WARNING)
    try:
        for seed in seeds:
            try:
                totals.update(simulate(checkpoint, seed))
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    finally:
        logging.disable(logging.NOTSET)
    return totals


if __name__ == "__main__":
    first, count = map(int, sys.argv[2:])
    print(dict(run_seeds(sys.argv[1], range(first, first + count))))
