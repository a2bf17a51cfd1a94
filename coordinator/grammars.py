"""Compiles grammars with llguidance, which is imported only once a request needs it."""

import functools
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from coordinator.text.schemas import MAX_SCHEMA_CHARS
from coordinator.text.tokenizer import Tokenizer
from stages.errors import StagelineError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


_MAX_DIGITS = 24  # in a row, in a number


class Matcher:
    """Follows one reply through its grammar."""

    def __init__(self, inner: "LLMatcher", vocabulary: "_Vocabulary") -> None:
        self.error: str | None = None
        self._inner, self._vocabulary = inner, vocabulary
        self._num_digits = 0

    def advance(self, token_ids: list[int]) -> bytes:
        """Reads the tokens, and returns the mask for the next. After an error it allows none."""
        self._inner.consume_tokens(token_ids)
        mask = self._inner.compute_bitmask()
        if self._inner.is_error():
            self.error = _reason(self._inner)
            return bytes(len(mask))
        for data in (self._vocabulary.tokens[token_id] for token_id in token_ids):
            self._num_digits = self._num_digits + len(data) if data.isdigit() else 0
        return self._end_number(mask) if self._num_digits >= _MAX_DIGITS else mask

    def _end_number(self, mask: bytes) -> bytes:
        """A model that wants a comma where none may be adds zeros until the context is full."""
        allowed, vocabulary = int.from_bytes(mask, "little"), self._vocabulary
        others = allowed & ~vocabulary.digit_bits
        is_text = allowed & vocabulary.letter_bit
        return others.to_bytes(len(mask), "little") if others and not is_text else mask


class Grammars:
    """Keeps one model's vocabulary, which takes seconds to index, and its latest grammars."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._index = functools.cache(_index)
        self._compile = functools.lru_cache(maxsize=16)(_compile)

    def matcher(
        self,
        source: str,
        tokenizer: Tokenizer,
        vocab_size: int,
        stop_ids: frozenset[int],
        marker_ids: tuple[int, ...],
    ) -> Matcher:
        """A fresh matcher. Where the grammar is complete, it allows the stop tokens."""
        ends = tuple(sorted(i for i in stop_ids if 0 <= i < vocab_size))
        if not ends:
            raise StagelineError(
                "This model names no stop token, so a reply under a grammar could not end. "
                "Give it an eos_token_id in generation_config.json."
            )
        with self._lock:
            vocabulary, index = self._index(tokenizer, vocab_size, ends, marker_ids)
        return Matcher(self._compile(index, source).deep_copy(), vocabulary)


def compile_check(definition: str, is_regex: bool) -> Callable[[str], bool]:
    """Whether a whole text fits a grammar in Lark, or a regular expression. It needs no model."""
    from llguidance import LLMatcher, LLTokenizer

    if len(definition) > MAX_SCHEMA_CHARS:
        raise StagelineError(f"A grammar is over {MAX_SCHEMA_CHARS:,} characters. Shorten it.")
    read = LLMatcher.grammar_from_regex if is_regex else LLMatcher.grammar_from_lark
    source = read(definition.encode(errors="replace").decode())
    compiled = _compile(LLTokenizer("byte"), source, "grammar")

    def fits(text: str) -> bool:
        matcher = compiled.deep_copy()
        return matcher.consume_tokens([*text.encode(errors="replace")]) and matcher.is_accepting()

    return fits


def _compile(index: "LLTokenizer", source: str, what: str = "schema") -> "LLMatcher":
    from llguidance import LLMatcher, LLParserLimits

    matcher = LLMatcher(index, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()  # some faults show only now
    if matcher.is_error():
        reason = _reason(matcher).rpartition("failed to compile JSON schema: ")[2]
        raise StagelineError(f"The {what} cannot be enforced: {reason}. Simplify or correct it.")
    return matcher


def _reason(matcher: "LLMatcher") -> str:
    return first_line(ValueError(matcher.get_error()))


def _index(
    tokenizer: Tokenizer, vocab_size: int, ends: tuple[int, ...], marker_ids: tuple[int, ...]
) -> tuple["_Vocabulary", "LLTokenizer"]:
    from llguidance import LLTokenizer, TokenizerWrapper

    vocabulary = _Vocabulary(tokenizer, vocab_size, ends[0], {*ends, *marker_ids})
    return vocabulary, LLTokenizer(TokenizerWrapper(vocabulary), eos_token=[*ends])


class _Vocabulary:
    """A tokenizer as llguidance wants it. Markers and unused ids can never pass for text."""

    bos_token_id = None

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_id: int, marker_ids: Collection[int]
    ) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, eos_id
        self.tokens = [tokenizer.token_bytes(i) for i in range(vocab_size)]
        self.special_token_ids = [
            i
            for i, data in enumerate(self.tokens)
            if i in tokenizer.special_ids or i in marker_ids or not data or b"\xff" in data
        ]
        for i in self.special_token_ids:
            self.tokens[i] = b"\xff<%d>" % i
        self._id_of = {data: i for i, data in enumerate(self.tokens)}
        self.digit_bits = sum(1 << i for i, data in enumerate(self.tokens) if data.isdigit())
        self.letter_bit = sum(1 << i for i, data in enumerate(self.tokens) if data == b"z")
        self._longest = max(map(len, self.tokens))

    def __call__(self, data: bytes) -> list[int]:
        """Tokens that spell exactly these bytes, in the middle of a text."""
        text = data.decode(errors="replace")
        for lead in ("", "\x02"):  # the lead takes the space that SentencePiece puts first
            encode = self._tokenizer.encode
            token_ids = encode(lead + text)[len(encode(lead)) :]
            if b"".join(b"".join(self.tokens[i : i + 1]) for i in token_ids) == data:
                return token_ids
        token_ids, start = [], 0
        while start < len(data):
            pieces = (data[start : start + size] for size in range(self._longest, 0, -1))
            piece = next((piece for piece in pieces if piece in self._id_of), None)
            if piece is None:
                break
            token_ids.append(self._id_of[piece])
            start += len(piece)
        return token_ids
