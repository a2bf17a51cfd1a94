"""The order of work: tests beside the compiling of what will be timed, then each timing alone."""

import contextlib
import hashlib
import logging
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.gpu import ROOT, machine
from benchmarks.gpu.baselines import Peer, copy_bandwidth, product_rate
from benchmarks.gpu.interpreter import hasten
from benchmarks.gpu.jobs import Job, Outcome, run_alone, run_jobs
from benchmarks.gpu.parts import ABOUT, CARD, TESTS, TIMED, Timed
from benchmarks.gpu.report import figure_row, part_row
from benchmarks.gpu.results import Results
from benchmarks.gpu.testing import run_tests
from benchmarks.gpu.timing import Timer
from benchmarks.gpu.workload import DRY, Model, Workload, fitting_model
from stages.errors import StagelineError

_TESTS_S, _TIMED_S = 420, 240
_INTERPRETER_S = 1800  # for either, with no card to keep waiting
_WORKER_BYTES = 1 << 30  # that a process of tests takes of the card
_WARM_LAYERS = 2  # a sliding and a full one, or one for each stage


def check(names: Sequence[str], out: Path | None, is_dry: bool, runtime: str) -> bool:
    """Whether all these parts have passed, now or before. A missed target is no failure."""
    work, wanted = DRY if is_dry else Workload(), {*names, *[CARD] * bool(TIMED.keys() & names)}
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        finding = Job("finding the card", partial(machine.find_card, work.device), _TIMED_S)
        _, card, error, _ = run_alone(finding, Path(scratch, "log"))
        if error:
            raise StagelineError(f"{error} scripts/gpu-check --dry-run needs no GPU.")
        identity = machine.identity(card, runtime)
        own = hashlib.sha256(repr(identity).encode()).hexdigest()[:8]
        results = Results((out or ROOT / "build/gpu-check" / own).absolute())
        results.open(identity, asdict(work))

        def unfinished() -> list[str]:
            return [n for n in ABOUT if n in wanted and results.part(n).get("state") != "passed"]

        names = unfinished()
        print(f"{card.name}. Results go to {results.folder}. To do: {', '.join(names) or 'none'}.")
        run = _Run(results, work, card.free_bytes, runtime, Path(scratch))
        if any(n in TESTS or (n in TIMED and TIMED[n].has_host_experts) for n in names):
            run.build_library()
        run.test_and_compile([n for n in names if n in TESTS], [n for n in names if n in TIMED])
        for name in names:
            if name not in TESTS:
                run.time(name)
    print(f"\n{results.table.read_text()}")
    return not unfinished()


@dataclass(frozen=True)
class _Run:
    results: Results
    work: Workload
    room_bytes: int
    runtime: str
    scratch: Path

    def build_library(self) -> None:
        """Without it, only what runs experts on the CPU fails."""
        if not machine.has_library():
            job = Job("building the C library", machine.build_library, self._limit_s(_TIMED_S))
            _tell(run_alone(job, self.results.log))

    def test_and_compile(self, tests: Sequence[str], timed: Sequence[str]) -> None:
        jobs = [self._compiling(name) for name in timed if not TIMED[name].is_peer]
        if self.work.device == "cpu":
            del jobs[1:]  # the interpreter compiles nothing
        if tests:
            for name in tests:
                self.results.begin(name)
            most = self.room_bytes // 4 // _WORKER_BYTES
            count = max(1, min(len(psutil.Process().cpu_affinity()), most, 16))
            testing = partial(run_tests, ROOT / "tests/cuda", tests, self.results, count)
            jobs.insert(0, Job("tests", testing, self._limit_s(_TESTS_S), count * _WORKER_BYTES))
        with contextlib.closing(run_jobs(jobs, self.results.log, self.room_bytes)) as outcomes:
            for outcome in outcomes:
                if outcome.name != "tests":
                    _tell(outcome)
                    continue
                for name in tests:
                    self._end(name, outcome.error or self._fault_in_tests(name), outcome.seconds)

    def time(self, name: str) -> None:
        self.results.begin(name)
        work = partial(_time_card, self.results, self.work)
        if timed := TIMED.get(name):
            if "stages" in timed.settings:
                timed = replace(timed, settings={**timed.settings, "runtime": self.runtime})
            model = fitting_model(timed, self.work, self.room_bytes, self.scratch)
            work = partial(_time_model, self.results, name, timed, model, self.work)
        outcome = run_alone(Job(name, work, self._limit_s(_TIMED_S)), self.results.log)
        self._end(name, outcome.error, outcome.seconds)

    def _compiling(self, name: str) -> Job:
        """The same work on a few layers, which leaves its kernels in Triton's cache on disk."""
        timed, work = TIMED[name], replace(self.work, repeats=1)
        model = fitting_model(timed, work, self.room_bytes, self.scratch, _WARM_LAYERS)
        modest = {"threads": 2, "kv_tokens": work.kv_tokens(model.checkpoint().spec)}
        timed = replace(timed, settings={**timed.settings, **modest})  # others run beside it
        compiling = partial(_run_once, timed, model, work)
        return Job(f"compiling {name}", compiling, self._limit_s(_TESTS_S), model.num_bytes(work))

    def _fault_in_tests(self, name: str) -> str | None:
        outcomes = {test["outcome"] for test in self.results.part(name)["tests"].values()}
        if "failed" in outcomes:
            return "some tests failed"
        return None if "passed" in outcomes else "no test ran"

    def _end(self, name: str, error: str | None, seconds: float) -> None:
        self.results.end(name, error, seconds)
        rows = [figure_row(each) for each in self.results.read()["figures"] if each["part"] == name]
        print(part_row(name, self.results.part(name)), *rows, sep="\n")

    def _limit_s(self, on_a_card_s: float) -> float:
        return _INTERPRETER_S if self.work.device == "cpu" else on_a_card_s


def _tell(outcome: Outcome) -> None:
    print(f"{outcome.name}: {outcome.error or 'done'} ({outcome.seconds:.0f} s)")


def _time_card(results: Results, work: Workload) -> None:
    with results.editing(CARD) as part:
        part["bytes_per_s"] = copy_bandwidth(work.device, work.side)
        part["operations_per_s"] = product_rate(work.device, work.side)


def _time_model(results: Results, name: str, timed: Timed, model: Model, work: Workload) -> None:
    _prepare(work)
    with results.editing(name) as part:
        part |= {"layers": model.checkpoint().spec.num_layers, "is_cut": model.is_cut}
    timer = Peer(model, work) if timed.is_peer else Timer(timed, model, work)
    for what, rate in timer.rates():
        with results.editing(name) as part:
            part["rates"][what], part["start_s"] = rate, round(timer.start_s, 1)


def _run_once(timed: Timed, model: Model, work: Workload) -> None:
    _prepare(work)
    list(Timer(timed, model, work).rates())


def _prepare(work: Workload) -> None:
    """A job's process. The traceback of a failed kernel is a debug message."""
    logging.basicConfig()
    logging.getLogger("stageline").setLevel(logging.DEBUG)
    if work.device == "cpu":
        hasten()
