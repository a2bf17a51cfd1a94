"""Starts the processes in which grammars run, and calls into them."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from typing import Any

from coordinator.text.constraints import worker
from coordinator.text.constraints.vocabulary import Vocabulary
from coordinator.text.constraints.worker import Channel
from stages.errors import first_line

_SILENCE_S = 120  # for a process that is frozen; one that works runs out of processor time
_BAD_PATTERN = re.compile(r"regex parse error:\n +(.{1,120}).*\n.*\nerror: ")


class GrammarError(Exception):
    """Why a grammar cannot be compiled or cannot go on, as part of a sentence."""


class Launcher:
    """Keeps a process that has indexed the vocabulary, which takes seconds, and has it fork."""

    def __init__(self, vocabulary: Vocabulary | None) -> None:
        """With no vocabulary, each byte is a token."""
        self.vocabulary = vocabulary
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._is_closed = False

    def fork(self) -> Channel:
        """A new process, which ends when the channel is hung up."""
        with self._lock:
            if self._is_closed:
                raise GrammarError("the coordinator is closed")
            if self._running is not None:
                with contextlib.suppress(ConnectionError, TimeoutError):  # it has been killed
                    return self._fork()
                self._stop()
            self._start()
            return self._fork()

    def copy(self, channel: Channel) -> Channel:
        """A fork of a grammar's process, which ends when the new channel is hung up."""
        ours, theirs = _socket_pair()
        with contextlib.ExitStack() as cleanup, theirs:
            copy = Channel(cleanup.enter_context(ours))
            self.call(channel, "fork")
            socket.send_fds(channel.socket, [b"f"], [theirs.fileno()], socket.MSG_NOSIGNAL)
            if channel.receive()[0] == "error":
                raise GrammarError("its process cannot fork")
            cleanup.pop_all()
        return copy

    def call(self, channel: Channel, name: str, *arguments: Any) -> Any:
        """Raises OSError if the process has ended."""
        channel.send(name, *arguments)
        while (reply := channel.receive())[0] == "spell":
            assert self.vocabulary is not None
            channel.send(*self.vocabulary.spell(reply[1]))
        if reply[0] == "error":
            reason = _BAD_PATTERN.sub(r"the pattern \1 is invalid: ", reply[1], count=1)
            raise GrammarError(first_line(ValueError(reason)))
        return reply[1]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop()

    def _fork(self) -> Channel:
        assert self._running is not None
        ours, theirs = _socket_pair()
        with contextlib.ExitStack() as cleanup:
            channel = Channel(cleanup.enter_context(ours))
            with theirs:
                socket.send_fds(self._running[1], [b"f"], [theirs.fileno()], socket.MSG_NOSIGNAL)
            channel.receive()
            cleanup.pop_all()
        return channel

    def _start(self) -> None:
        ours, theirs = _socket_pair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", worker.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                start_new_session=True,  # out of the reach of Ctrl-C, after which replies go on
            )
        self._running, own = (process, ours), self.vocabulary
        tokens = (own.tokens, own.special_token_ids, own.ends) if own else (None, (), ())
        try:
            self.call(Channel(ours), "index", *tokens)
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        if self._running is not None:
            (process, control), self._running = self._running, None
            control.close()
            process.kill()
            process.wait()


def hang_up(channel: Channel) -> None:
    """It ends the process, and wakes a thread that waits for it."""
    with contextlib.suppress(OSError):
        channel.socket.shutdown(socket.SHUT_RDWR)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair()
    ours.settimeout(_SILENCE_S)
    theirs.setblocking(True)  # whatever default the program has set
    return ours, theirs
