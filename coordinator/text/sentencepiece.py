"""SentencePiece's BPE, rebuilt on `tokenizers` from its pieces and their scores."""

from collections.abc import Sequence

import tokenizers
from tokenizers import decoders, models, normalizers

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
    unknown = "<unk>" if "<unk>" in vocab else None
    model = models.BPE(vocab, [pair[3:] for pair in ranked], unk_token=unknown, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefix = [normalizers.Prepend(" ")] if adds_space else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", space)])
    strip = [decoders.Strip(" ", left=1)] if adds_space else []
    steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    backend.decoder = decoders.Sequence(steps)
    return backend
