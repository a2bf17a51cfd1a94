"""The grammars that are in use, and the latest of those that are not."""

import contextlib
import functools
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from typing import NamedTuple

from coordinator.text.constraints.launcher import GrammarError, Launcher
from coordinator.text.constraints.process import GrammarProcess, Sources
from coordinator.text.constraints.schemas import refusal
from coordinator.text.constraints.vocabulary import Vocabulary
from coordinator.text.tokenizer import Tokenizer
from stages.errors import StagelineError

_NUM_IDLE = 8  # processes that are kept, of which one may have the large budget
_REFUSAL_S = 60  # for so long, the rows of a batch with one bad schema are refused at once
_POLL_S = 0.05
_SCHEMA_FAULT = re.compile(r"at (\d+)\(\d+\): failed to compile JSON schema: ")


class GrammarText(NamedTuple):
    """All that it takes to compile a grammar, in any process that has the tokenizer."""

    sources: Sources
    marker_ids: tuple[int, ...]


class Grammar(NamedTuple):
    launcher: Launcher
    sources: Sources
    salt: str  # a quick compile would tell one client what another has sent


class Grammars:
    """It starts no process until a request needs one. Any thread may call it."""

    def __init__(self) -> None:
        self._lock, self._indexing, self._turn = (threading.Lock() for _ in range(3))
        self._launchers = [Launcher(None)]
        self._launcher = functools.cache(functools.partial(_add_launcher, self._launchers))
        self._processes: dict[Grammar, GrammarProcess] = {}  # the last to be used comes last
        self._num_users: Counter[Grammar] = Counter()

    def for_tokens(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: frozenset[int],
        marker_ids: tuple[int, ...],
    ) -> Launcher:
        """Where one of its grammars is complete, it allows the stop tokens."""
        ends = tuple(sorted(i for i in stop_ids if 0 <= i < vocab_size))
        if not ends:
            raise StagelineError(
                "This model names no stop token, so a reply under a grammar could not end. "
                "Give it an eos_token_id in generation_config.json."
            )
        with self._indexing:
            return self._launcher(tokenizer, vocab_size, ends, marker_ids)

    def for_bytes(self) -> Launcher:
        return self._launchers[0]

    def compile(
        self,
        grammar: Grammar,
        what: str,
        abandoned: threading.Event | None,
        labels: Mapping[int, str] | None = None,
    ) -> bytes:
        """Returns its first mask. The work ends once every caller has abandoned it.

        A refusal calls it `what`, or names the schema at fault by the label of its line.
        """
        with self.held(grammar) as process:
            try:
                while not wait([process.first_mask], _POLL_S).done:
                    check_wanted(abandoned)
                return process.first_mask.result()
            except GrammarError as error:
                reason = str(error)
                error.__traceback__ = None  # the process keeps the error, and would keep the caller
        if fault := _SCHEMA_FAULT.match(reason):
            what, reason = (labels or {}).get(int(fault[1]), what), reason[fault.end() :]
        raise refusal(what, reason)

    @contextlib.contextmanager
    def held(self, grammar: Grammar) -> Iterator[GrammarProcess]:
        process = self.hold(grammar)
        try:
            yield process
        finally:
            self.release(grammar)

    def hold(self, grammar: Grammar) -> GrammarProcess:
        """It does not wait. The process stays until `release`."""
        with self._lock:
            if (process := self._processes.get(grammar)) is None or self._is_stale(grammar):
                if process is not None:
                    process.close()
                process = GrammarProcess(grammar.launcher, grammar.sources, self._turn)
                self._processes[grammar] = process
            self._num_users[grammar] += 1
            return process

    def release(self, grammar: Grammar) -> None:
        with self._lock:
            self._num_users[grammar] -= 1
            if self._num_users[grammar]:
                return
            del self._num_users[grammar]
            process = self._processes.pop(grammar)
            if not process.first_mask.done():
                process.close()
                return
            self._processes[grammar] = process
            idle = [key for key in self._processes if key not in self._num_users]
            large = [key for key in idle if self._processes[key].is_large]
            large = [key for key in large if self._processes[key].refused_s is None]
            for key in {*idle[:-_NUM_IDLE], *large[:-1]}:
                self._processes.pop(key).close()

    def close(self) -> None:
        for launcher in self._launchers:
            launcher.close()
        with self._lock:
            for process in self._processes.values():
                process.close()

    def _is_stale(self, grammar: Grammar) -> bool:
        """The machine, and not the grammar, may have been the cause of a refusal."""
        refused_s = self._processes[grammar].refused_s
        is_old = refused_s is not None and time.monotonic() > refused_s + _REFUSAL_S
        return is_old and grammar not in self._num_users


def check_wanted(abandoned: threading.Event | None) -> None:
    if abandoned is not None and abandoned.is_set():
        raise StagelineError("The request was cancelled while it was being prepared.")


def _add_launcher(
    launchers: list[Launcher],
    tokenizer: Tokenizer,
    vocab_size: int,
    ends: tuple[int, ...],
    marker_ids: tuple[int, ...],
) -> Launcher:
    launchers.append(launcher := Launcher(Vocabulary(tokenizer, vocab_size, ends, marker_ids)))
    return launcher
