"""Kimi's tiktoken.model. Each line has a token's bytes in base64, and its rank, which is its id."""

from binascii import a2b_base64
from collections.abc import Mapping
from pathlib import Path

import tokenizers

from coordinator.text.tokenizers.byte_level import BYTE_OF, build_byte_level, merges_by_rank
from coordinator.text.tokenizers.split_rules import SPLIT_RULES
from stages.checkpoints.storage.small_files import read_text
from stages.errors import StagelineError, damaged

_NUM_RESERVED = 256  # ids after the file's own, whether the config names them or not
_CHAR_OF = {byte: char for char, byte in BYTE_OF.items()}


def read_tiktoken(path: Path, named: Mapping[int, tokenizers.AddedToken]) -> tokenizers.Tokenizer:
    """`named` are the added tokens of tokenizer_config.json, which keep their ids across gaps."""
    vocab = _read_vocab(path)
    reserved = range(len(vocab), len(vocab) + _NUM_RESERVED)
    for token_id in (i for i in named if i not in reserved):
        raise StagelineError(
            f"{path} has {len(vocab):,} tokens, so added ones have the ids {reserved[0]} to "
            f"{reserved[-1]}, but tokenizer_config.json gives {named[token_id].content!r:.60} the "
            f"id {token_id}. Download or copy both again."
        )
    backend = build_byte_level(vocab, merges_by_rank(vocab), SPLIT_RULES["kimi-k2"])
    added = {i: tokenizers.AddedToken(f"<|reserved_token_{i}|>", special=True) for i in reserved}
    added |= named
    backend.add_tokens([*added.values()])
    for token in (t for i, t in added.items() if backend.token_to_id(t.content) != i):
        raise damaged(
            path.with_name("tokenizer_config.json"),
            f"the added token {token.content!r:.60} is empty or has two ids",
        )
    return backend


def _read_vocab(path: Path) -> dict[str, int]:
    """Tokens are spelt in the byte-level alphabet."""
    vocab: dict[str, int] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (words := line.split()):
            continue
        try:
            encoded, rank = words
            token = a2b_base64(encoded, strict_mode=True).decode("latin-1").translate(_CHAR_OF)
            vocab[token] = int(rank)
        except ValueError:
            raise damaged(
                path, f"line {number} is {line[:40]!r}, and not a token in base64 with its rank"
            ) from None
    if gaps := set(range(len(vocab))).difference(vocab.values()):
        raise damaged(path, f"no token has the rank {min(gaps)}")
    if missing := [byte for char, byte in BYTE_OF.items() if char not in vocab]:
        raise damaged(path, f"it has no token for the byte {min(missing):#04x}")
    return vocab
