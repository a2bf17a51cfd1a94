"""Follows one reply through its grammar."""

from concurrent.futures import CancelledError, Future

from coordinator.text.constraints.launcher import GrammarError
from coordinator.text.constraints.pool import Grammar, Grammars
from coordinator.text.constraints.process import GrammarProcess

_MAX_DIGITS = 24  # in a row, in a number
_QUICK_S = 0.005


class Matcher:
    """From its first token until `close`, it keeps the grammar's process alive."""

    def __init__(self, grammars: Grammars, grammar: Grammar, first_mask: bytes) -> None:
        assert grammar.launcher.vocabulary is not None
        self._grammars, self._grammar = grammars, grammar
        self._vocabulary = grammar.launcher.vocabulary
        self._process: GrammarProcess | None = None
        self._token_ids: list[int] = []
        self._first_mask = self._mask = first_mask
        self._num_digits = 0
        self._next: Future[bytes] | None = None

    @property
    def is_quick(self) -> bool:
        """Whether its next mask is likely to be there in a moment."""
        process = self._process
        return process is not None and process.first_mask.done() and process.latest_s < _QUICK_S

    def advance(self, token_ids: list[int]) -> Future[bytes]:
        """Reads the tokens, and starts on the mask for the next. It does not wait."""
        self._process = self._process or self._grammars.hold(self._grammar)
        self._token_ids += token_ids
        for data in (self._vocabulary.tokens[token_id] for token_id in token_ids):
            self._num_digits = self._num_digits + len(data) if data.isdigit() else 0
        self._next = self._process.advance(id(self), self._token_ids)
        return self._next

    def mask(self) -> bytes:
        """The tokens that may come next. Raises GrammarError if it cannot tell."""
        if self._next is not None:
            try:
                self._mask = self._next.result()
            except CancelledError:
                raise GrammarError("it was cancelled") from None
            self._next = None
        return self._end_number(self._mask) if self._num_digits >= _MAX_DIGITS else self._mask

    def restart(self) -> None:
        """Forget the tokens read."""
        if self._process is not None:
            self._process.forget(id(self))
        self._token_ids, self._num_digits = [], 0
        self._mask, self._next = self._first_mask, None

    def close(self) -> None:
        if self._process is not None:
            if self._next is not None:
                self._next.cancel()
            self._process.forget(id(self))
            self._grammars.release(self._grammar)
            self._process = None

    def _end_number(self, mask: bytes) -> bytes:
        """A model that wants a comma where none may be adds zeros until the context is full."""
        allowed, vocabulary = int.from_bytes(mask, "little"), self._vocabulary
        others = allowed & ~vocabulary.digit_bits
        is_text = allowed & vocabulary.letter_bit
        return others.to_bytes(len(mask), "little") if others and not is_text else mask
