"""The tokens that a grammar chooses among."""

from collections.abc import Sequence

from coordinator.text.tokenizer import Tokenizer


class Vocabulary:
    """A tokenizer as llguidance wants it. Markers and unused ids can never pass for text."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, ends: Sequence[int], markers: Sequence[int]
    ) -> None:
        self._tokenizer, self.ends, marker_ids = tokenizer, ends, {*ends, *markers}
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

    def spell(self, data: bytes) -> list[int]:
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
