"""The program of the child processes. It runs as a script, and imports nothing of Stageline.

llguidance can overflow its stack, or take any time and memory, both while it compiles and in
mid-reply. So the first process only indexes the vocabulary, and forks one for each grammar. That
may fork a scout. Each process ends when the other end of its socket closes.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import msgpack


class Channel:
    """Both ends speak in turn."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._unpacker = msgpack.Unpacker()

    def send(self, *message: Any) -> None:
        self.socket.sendall(msgpack.packb(message), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        while (message := next(self._unpacker, None)) is None:
            if not (data := self.socket.recv(1 << 16)):
                raise ConnectionResetError("the other process has ended")
            self._unpacker.feed(data)
        return message


class _Worker:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._index: Any = None
        self._grammars: list[Any] = []
        self._matchers: dict[int, Any] = {}  # by the number of the reply

    def index(self, tokens: list[bytes] | None, special_ids: list[int], ends: list[int]) -> None:
        """With no tokens, each byte is one."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if tokens is None:
            self._index = LLTokenizer("byte")
            return
        spell = _Speller(tokens=tokens, special_token_ids=special_ids, spell=self._spell)
        spell.eos_token_id, spell.bos_token_id = ends[0], None
        self._index = LLTokenizer(TokenizerWrapper(spell), eos_token=ends)

    def compile(self, sources: list[tuple[str, str]]) -> bytes:
        """Each source comes with its syntax. Returns the first mask of the last one.

        That is "lark", "gbnf", "regex" or "outer": Lark that calls the source before it @given.
        """
        from llguidance import LLMatcher, LLParserLimits

        limits, lark = LLParserLimits(verbose_errors=False), ""
        for syntax, text in sources:
            given = [{"name": "given", "lark_grammar": lark}] if syntax == "outer" else []
            lark = _as_lark(syntax, text)
            definition = json.dumps({"grammars": [{"lark_grammar": lark}, *given]})
            grammar = LLMatcher(self._index, definition, log_level=0, limits=limits)
            mask = _mask(grammar)  # some faults show only now
            self._grammars.append(grammar)
        return mask

    def advance(self, number: int, token_ids: list[int]) -> bytes:
        if number not in self._matchers:
            self._matchers[number] = self._grammars[-1].deep_copy()
        self._matchers[number].consume_tokens(token_ids)
        return _mask(self._matchers[number])

    def explore(
        self,
        number: int,
        token_ids: list[int],
        lead: list[int],
        guesses: list[int],
        most: int,
        limit_s: float,
    ) -> list[tuple[int, bool, bytes]]:
        """The moves along a `Way`. They are made on a copy, since an error cannot be undone."""
        until_s, moves = time.monotonic() + limit_s, list[tuple[int, bool, bytes]]()
        self.advance(number, token_ids)  # its mask fills caches that every copy then has
        matcher = self._matchers[number].deep_copy()
        matcher.consume_tokens(lead)
        while len(moves) < most and not (moves and time.monotonic() > until_s):
            forced, first = matcher.compute_ff_tokens()[:1], guesses[:1]
            if not (first == forced if forced else first and matcher.validate_tokens(first)):
                guesses = forced or self._end_of_key(matcher)
            if not guesses:
                break
            matcher.consume_token(token_id := guesses[0])
            guesses, mask = guesses[1:], matcher.compute_bitmask()
            if matcher.is_error():
                break
            moves.append((token_id, bool(forced), mask))
        return moves

    def fork(self) -> None:
        """It answers twice: when it is ready for the new process's socket, and when it is done."""
        self._channel.send("result", None)
        (descriptor,) = socket.recv_fds(self._channel.socket, 1, 1)[1]
        with socket.socket(fileno=descriptor) as connection:
            if os.fork() == 0:
                self._matchers = {}
                self.serve(connection)

    def forget(self, number: int) -> None:
        del self._matchers[number]

    def fits(self, index: int, data: bytes) -> bool:
        matcher = self._grammars[index].deep_copy()
        return matcher.consume_tokens([*data]) and matcher.is_accepting()

    def answer(self, cpu_s: float = 0) -> None:
        """One call. Past its processor time, the timer's signal ends this process."""
        name, *arguments = self._channel.receive()
        signal.setitimer(signal.ITIMER_PROF, cpu_s)
        try:
            reply = "result", getattr(self, name)(*arguments)
        except MemoryError:
            raise
        except BaseException as error:  # a panic is not an Exception
            reply = "error", str(error)[:4096]
        signal.setitimer(signal.ITIMER_PROF, 0)
        self._channel.send(*reply)

    def serve(self, connection: socket.socket) -> NoReturn:
        """In the process of one grammar."""
        try:
            self._channel.socket.close()
            self._channel = Channel(connection)
            threading.Thread(target=_end_on_hang_up, args=(connection,), daemon=True).start()
            self._channel.send("forked")
            cpu_s, num_bytes = self._channel.receive()
            with open("/proc/self/statm") as sizes:
                num_bytes += int(sizes.read().split()[0]) * resource.getpagesize()
            if resource.getrlimit(resource.RLIMIT_AS)[0] not in range(num_bytes):
                resource.setrlimit(resource.RLIMIT_AS, (num_bytes, num_bytes))
            while True:
                self.answer(cpu_s)
        finally:
            os._exit(0)

    def _end_of_key(self, matcher: Any) -> list[int]:
        """A key's quote is not forced as a token, since most models write it with the colon."""
        if not (forced := matcher.compute_ff_bytes()).endswith(b'"'):
            return []
        token_ids = self._spell(forced + b":")
        return token_ids if matcher.validate_tokens(token_ids) == len(token_ids) else []

    def _spell(self, data: bytes) -> list[int]:
        """The tokenizer stays in the coordinator."""
        self._channel.send("spell", data)
        return self._channel.receive()


class _Speller(SimpleNamespace):
    spell: Callable[[bytes], list[int]]

    def __call__(self, data: bytes) -> list[int]:
        return self.spell(data)


def _as_lark(syntax: str, text: str) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark

    if syntax == "regex":
        return f"start: /{regex_to_lark(text, 'dw')}/"  # \d and \w as ASCII, as in schemas
    return gbnf_to_lark.gbnf_to_lark(text) if syntax == "gbnf" else text


def _mask(matcher: Any) -> bytes:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return mask


def _end_on_hang_up(connection: socket.socket) -> None:
    """Even in the middle of a call, during which llguidance lets other threads run."""
    watcher = select.poll()
    watcher.register(connection, select.POLLHUP)
    watcher.poll()
    os._exit(0)


def _main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no child is left a zombie
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # a profiler may have had it ignored
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    control = socket.socket(fileno=sys.stdin.fileno())
    worker = _Worker(Channel(control))
    worker.answer()
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                worker.serve(connection)


if __name__ == "__main__":
    _main()
