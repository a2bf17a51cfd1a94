"""Follows one reply through its grammar."""

from concurrent.futures import CancelledError, Future
from itertools import takewhile

from coordinator.text.constraints.launcher import GrammarError
from coordinator.text.constraints.pool import Grammar, Grammars
from coordinator.text.constraints.process import GrammarProcess
from coordinator.text.constraints.scout import Move, Way

_MAX_DIGITS = 24  # in a row, in a number
_QUICK_S = 0.005


class Matcher:
    """From its first token until `close`, it keeps the grammar's process alive."""

    def __init__(self, grammars: Grammars, grammar: Grammar, first_mask: bytes) -> None:
        assert grammar.launcher.vocabulary is not None
        self._grammars, self._grammar = grammars, grammar
        self._vocabulary = grammar.launcher.vocabulary
        self._process: GrammarProcess | None = None
        self._mask = first_mask
        self._next: Future[bytes] | None = None

    @property
    def is_quick(self) -> bool:
        """Whether its next mask is likely to be there in a moment."""
        process = self._process
        return process is not None and process.first_mask.done() and process.latest_s < _QUICK_S

    @property
    def explore_s(self) -> float:
        return self._process.scout.latest_s if self._process else 0.0

    def advance(self, reply: list[int]) -> Future[bytes]:
        """Starts on the mask after the reply's tokens. It does not wait."""
        self._next = self._held().advance(id(self), reply)
        return self._next

    def mask(self) -> bytes:
        """The tokens that the grammar allows next. Raises GrammarError if it cannot tell."""
        if self._next is not None:
            try:
                self._mask = self._next.result()
            except CancelledError:
                raise GrammarError("it was cancelled") from None
            self._next = None
        return self._mask

    def explore(self, reply: list[int], way: Way) -> Future[list[Move] | None]:
        """Starts on a way past the reply's tokens. It has no effect on `mask`."""
        return self._held().scout.explore(id(self), reply, way)

    def end_number(self, mask: bytes, reply: list[int]) -> bytes:
        """A model that wants a comma where none may be adds zeros until the context is full."""
        vocabulary = self._vocabulary
        latest = (vocabulary.tokens[token_id] for token_id in reversed(reply[-_MAX_DIGITS:]))
        if sum(map(len, takewhile(bytes.isdigit, latest))) < _MAX_DIGITS:
            return mask
        allowed = int.from_bytes(mask, "little")
        others = allowed & ~vocabulary.digit_bits
        is_text = allowed & vocabulary.letter_bit
        return others.to_bytes(len(mask), "little") if others and not is_text else mask

    def close(self) -> None:
        if self._process is not None:
            if self._next is not None:
                self._next.cancel()
            self._process.forget(id(self))
            self._grammars.release(self._grammar)
            self._process = None

    def _held(self) -> GrammarProcess:
        self._process = self._process or self._grammars.hold(self._grammar)
        return self._process
