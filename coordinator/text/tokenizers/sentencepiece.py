"""SentencePiece's BPE, rebuilt on `tokenizers` from its pieces and their scores or merges."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers

from coordinator.text.tokenizers.byte_level import usable_merges

_LONGEST_MERGED = 256  # characters; real pieces are far shorter


def build_sentencepiece(
    pieces: Sequence[str], scores: Sequence[float], space: str, adds_space: bool
) -> tokenizers.Tokenizer:
    """`space` is how the pieces write a space. `adds_space` puts one before each run of text."""
    vocab = {piece: index for index, piece in reversed(list(enumerate(pieces)))}
    # SentencePiece joins the pair that makes the best piece, and among equals the leftmost.
    # Preferring a longer left side comes to the same, because the left has grown first.
    ranked = sorted(
        (-scores[index], -cut, cut - len(piece), piece[:cut], piece[cut:])
        for piece, index in vocab.items()
        if len(piece) <= _LONGEST_MERGED
        for cut in range(1, len(piece))
        if piece[:cut] in vocab and piece[cut:] in vocab
    )
    return _assemble(vocab, [pair[3:] for pair in ranked], space, adds_space)


def build_from_merges(
    pieces: Sequence[str], merges: Sequence[str], adds_space: bool
) -> tokenizers.Tokenizer:
    """Gemma 4's files list the merges in order, and their scores mean nothing."""
    vocab = {piece: index for index, piece in enumerate(pieces)}
    return _assemble(vocab, usable_merges(merges, vocab), "▁", adds_space)


def _assemble(
    vocab: dict[str, int], merges: list[tuple[str, str]], space: str, adds_space: bool
) -> tokenizers.Tokenizer:
    unknown = "<unk>" if "<unk>" in vocab else None
    model = models.BPE(vocab, merges, unk_token=unknown, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(" ")] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", space)])
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    backend.decoder = decoders.Sequence(steps)
    return backend
