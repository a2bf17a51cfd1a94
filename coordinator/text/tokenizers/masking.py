"""Tokenizes with some markers switched off, except at the places where they are asked for."""

import secrets
from collections.abc import Collection, Mapping

import tokenizers


class MaskedBackend:
    """A twin of a tokenizer in which the masked markers go by names that no text holds.

    Their usual spelling is then plain text, and is cut into tokens together with its neighbours.
    Blanks around a marker are treated as in the original. The two share one vocabulary.
    """

    def __init__(self, original: tokenizers.Tokenizer, masked_ids: Collection[int]) -> None:
        self._model, self._secret = original.model, secrets.token_hex(16)
        self._backend = twin = tokenizers.Tokenizer(original.model)
        if original.normalizer is not None:
            twin.normalizer = original.normalizer
        if original.pre_tokenizer is not None:
            twin.pre_tokenizer = original.pre_tokenizer
        added = original.get_added_tokens_decoder()
        names = {i: self.name(i) if i in masked_ids else t.content for i, t in added.items()}
        twin.add_tokens([_renamed(token, names[i]) for i, token in added.items()])
        # Merges can arrive at a marker that is in the vocabulary too. It is spelt out instead.
        self._ids_for: dict[int, list[int]] = {
            i: self._spell(added[i].content)
            for i in masked_ids
            if self._model.id_to_token(i) == added[i].content and not self._is_unknown(i)
        }
        twin_ids = {token.content: i for i, token in twin.get_added_tokens_decoder().items()}
        self._ids_for |= {twin_ids[name]: [i] for i, name in names.items()}

    def name(self, token_id: int) -> str:
        """What to write in a text, to get this masked marker."""
        return f"{self._secret}{token_id}x"

    def encode(self, text: str) -> list[int]:
        ids_for: Mapping[int, list[int]] = self._ids_for
        return [own for i in encode(self._backend, text) for own in ids_for.get(i, (i,))]

    def _spell(self, piece: str) -> list[int]:
        return [token.id for char in piece for token in self._model.tokenize(char)]

    def _is_unknown(self, token_id: int) -> bool:
        """Whether it stands for characters that the vocabulary lacks."""
        return token_id in self._spell("\U0010fffd")


def encode(backend: tokenizers.Tokenizer, text: str) -> list[int]:
    """Only the call for a batch lets other threads run, such as those that feed streams."""
    if len(text) < 1 << 13:
        return backend.encode(text, add_special_tokens=False).ids
    return backend.encode_batch_fast([text], add_special_tokens=False)[0].ids


def _renamed(token: tokenizers.AddedToken, name: str) -> tokenizers.AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return tokenizers.AddedToken(name, **{flag: getattr(token, flag) for flag in flags})
